"""ResNet in the engine, against transformers' own code."""

import pytest
import torch
from engine_checks import assert_same, lively, ran_natively, with_engine
from matrices import normal
from transformers import ResNetConfig, ResNetForImageClassification, ResNetModel

from hfquant.engine.families import resnet as family

VARIANTS = {
    "bottleneck": {},
    "basic": {"layer_type": "basic", "hidden_sizes": [24, 70]},  # whose first shortcut is an identity
    "early strides": {"downsample_in_first_stage": True, "downsample_in_bottleneck": True},
    "odd": {"num_channels": 1, "embedding_size": 7, "hidden_sizes": [21, 21], "hidden_act": "silu"},
}
STATIC = {"method": "int8-static"}
RECIPES = {
    "static": STATIC,
    "unfolded": STATIC | {"options": {"fold_batch_norm": False}},
    "int8": {"method": "int8"},
    "pq": {"method": "pq", "options": {"block": 2, "centroids": 16}},
    "mixed": STATIC | {"rules": [{"name": "*shortcut*", "method": "int8"}, {"name": "*layer.1*", "skip": True}]},
}

pytestmark = pytest.mark.usefixtures("no_gradients")


def pair(cls=ResNetModel, recipe=None, **options):
    torch.manual_seed(0)
    config = ResNetConfig(**{"embedding_size": 24, "hidden_sizes": [72, 136], "depths": [2, 2]} | options)
    model = lively(cls(config))
    for name, buffer in model.named_buffers():
        if "running" in name:
            buffer += torch.rand(buffer.shape) * (2 if "var" in name else 0.3)
    calibration = {"calibration": [{"pixel_values": normal(4, config.num_channels, 32, 32)}]}
    return with_engine(model, recipe, **calibration)


@pytest.mark.parametrize("variant", VARIANTS)
def test_float_weights_give_transformers_outputs(variant):
    native, plain = pair(**VARIANTS[variant])
    for size in (1, 1), (32, 32), (45, 19):
        x = normal(2, native.config.num_channels, *size)
        found = native(x)
        assert_same(found, plain(x))
        assert ran_natively(native) and found.last_hidden_state.is_contiguous()


@pytest.mark.parametrize("labels", [0, 5])
def test_the_classifier(labels):
    native, plain = pair(ResNetForImageClassification, num_labels=labels)
    x = normal(3, 3, 30, 30).contiguous(memory_format=torch.channels_last)
    assert_same(native(x), plain(x))
    assert ran_natively(native)


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "odd"] + ["odd relu"])
def test_bytes_between_convolutions_lose_nothing(variant):
    """The same integers go through the same float operations as in the plain layers, so even the last bits agree."""
    native, plain = pair(recipe=STATIC, **VARIANTS[variant.removesuffix(" relu")] | {"hidden_act": "relu"})
    for size in (1, 1), (32, 32), (75, 19):
        x = normal(2, native.config.num_channels, *size)
        assert torch.equal(native(x).last_hidden_state, plain(x).last_hidden_state) and ran_natively(native)
    kinds = [node.kind for node in native.forward.verdict.runner.network.graph.nodes]
    assert kinds.count("round_static") == 1 and "patches" not in kinds


@pytest.mark.parametrize("recipe", [None, STATIC])
@pytest.mark.parametrize("cls", [ResNetModel, ResNetForImageClassification])
def test_hidden_states_are_the_stems_and_each_stages(cls, recipe, monkeypatch):
    native, plain = pair(cls, recipe)
    monkeypatch.setattr(family, "PIXELS_PER_THREAD", 1)  # so that the batch runs in parts
    x = normal(3, 3, 45, 19)
    found, expected = (model(x, output_hidden_states=True) for model in (native, plain))
    assert ran_natively(native) and len(found.hidden_states) == 3
    assert_same(found, expected)
    assert torch.equal(native(x)[0], found[0]) and native(x).hidden_states is None


@pytest.mark.parametrize("layer_type", ["basic", "bottleneck"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_an_image_has_the_same_bits_in_any_batch_and_on_any_threads(recipe, layer_type, monkeypatch):
    native, plain = pair(ResNetForImageClassification, RECIPES[recipe], layer_type=layer_type, num_labels=40)
    x, before = normal(5, 3, 37, 41), torch.get_num_threads()
    alone = torch.cat([native(image[None]).logits for image in x])
    expected = plain(x).logits
    assert (alone - expected).norm() < 0.02 * expected.norm()  # a norm's last bit can tip a later rounding
    try:
        for threads, images_per_thread in (1, 5), (2, 1), (3, 5):
            torch.set_num_threads(threads)
            monkeypatch.setattr(family, "PIXELS_PER_THREAD", images_per_thread * 37 * 41)
            assert torch.equal(native(x).logits, alone) and ran_natively(native)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("recipe", [None, STATIC])
def test_a_nan_spoils_only_its_image(recipe):
    native, _ = pair(ResNetForImageClassification, recipe)
    x = normal(2, 3, 32, 32)
    clean = native(x).logits
    x[1, 2, 9, 9] = torch.nan
    logits = native(x).logits
    assert logits[1].isnan().all()
    torch.testing.assert_close(logits[0], clean[0])


def test_edits_in_place_take_effect():
    native, plain = pair(recipe=STATIC)
    x = normal(1, 3, 32, 32)
    native(x)
    for value in 0.5, torch.nan:
        for model in native, plain:
            model.encoder.stages[0].layers[1].layer[0].convolution.bias[3] = value
        torch.testing.assert_close(native(x).last_hidden_state, plain(x).last_hidden_state, equal_nan=True)


def test_other_calls_run_the_models_own_code():
    native, plain = pair(ResNetForImageClassification)
    x, labels = normal(2, 3, 32, 32), torch.tensor([0, 1])
    torch.testing.assert_close(native(x, labels=labels).loss, plain(x, labels=labels).loss)
    with pytest.raises(ValueError, match="channel dimension"):
        native(normal(2, 4, 32, 32))
