"""A patch embedding reads its pixels unrounded, in every built-in recipe that rounds activations."""

import pytest
import torch
import transformers as tf

import hfquant
from hfquant.loader.float_weights import FloatWeights
from hfquant.recipes.plan import make_plan
from hfquant.targets.recipes import load_recipe

SIZES = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
MODELS = {
    "siglip": (tf.SiglipVisionModel, tf.SiglipVisionConfig),
    "siglip2": (tf.Siglip2VisionModel, tf.Siglip2VisionConfig),  # a linear layer, where the others have convolutions
    "clip": (tf.CLIPVisionModel, tf.CLIPVisionConfig),
    "dinov2": (tf.Dinov2Model, tf.Dinov2Config),
}


def build(kind):
    torch.manual_seed(0)
    model, config = MODELS[kind]
    return model(config(**SIZES, image_size=16)).eval()


@pytest.mark.parametrize("recipe", ["int8-dynamic", "int8-static", "int4", "pq-2bit", "cuda-int8", "cuda-fp8"])
@pytest.mark.parametrize("kind", MODELS)
def test_only_the_patch_embedding_has_float_inputs(kind, recipe):
    plan = make_plan(FloatWeights.in_memory(build(kind)), load_recipe(recipe))
    weight_only = [job.weight.name for job in plan.jobs if getattr(job.encoding.format, "weight_only", False)]
    skipped = [name for name, why in plan.kept_float.items() if "skipped" in why and "position" not in name]
    (name,) = weight_only + skipped
    assert "patch_embedding" in name


@pytest.mark.parametrize("kind", MODELS)
def test_faint_texture_on_a_bright_patch_survives(kind):
    """The texture is one level of an 8-bit image, which 7-bit activations cannot hold beside the brightness."""
    layers = []
    for model in (build(kind), hfquant.quantize(build(kind))):
        named = [module for name, module in model.named_modules() if "patch_embedding" in name]
        layers.append(named[-1])
    shape = (64, 192) if kind == "siglip2" else (16, 3, 16, 16)
    plain, texture = torch.full(shape, 0.9), torch.randint(-1, 2, shape) / 127.5
    with torch.no_grad():
        expected, found = (layer(plain + texture) - layer(plain) for layer in layers)
    assert torch.dist(found, expected) < 0.02 * expected.norm()  # the weights' own error is under 1%
