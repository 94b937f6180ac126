import pytest
import torch
import transformers
from encoder_checks import RECIPES, SIZES, assert_agree, masks
from engine_checks import lively, ran_natively, with_engine


def vit(head="Model", **settings):
    config = transformers.ViTConfig(**(SIZES | {"image_size": 32, "patch_size": 8} | settings))
    return lively(getattr(transformers, f"ViT{head}")(config))


@pytest.mark.parametrize(
    ("head", "settings"),
    [
        ("Model", {}),
        ("Model", {"attn_implementation": "eager", "qkv_bias": False, "hidden_act": "relu", "layer_norm_eps": 0.1}),
        ("Model", {"image_size": (26, 40), "patch_size": (8, 4), "num_channels": 1, "head_dim": 20}),
        ("Model", {"pooler_act": "silu", "pooler_output_size": 10, "image_size": 112}),
        ("ForImageClassification", {"num_labels": 5}),
        ("ForImageClassification", {"num_labels": 0}),
    ],
)
def test_each_class_equals_transformers(head, settings):
    native, plain = with_engine(vit(head, **settings))
    embeddings = plain.base_model.embeddings
    for batch in (1, 3):
        pixels = torch.randn(batch, plain.config.num_channels, *embeddings.image_size)
        for mask in masks(batch, embeddings.position_embeddings.shape[1]):
            assert_agree(native, plain, pixels, attention_mask=mask)
        assert_agree(native, plain, pixels, output_hidden_states=True)


def test_other_sizes_layouts_and_dtypes():
    models, pixels = with_engine(vit()), torch.randn(2, 3, 32, 32)
    assert_agree(*models, torch.randn(2, 3, 50, 24), interpolate_pos_encoding=True)
    assert_agree(*models, pixels.to(memory_format=torch.channels_last))
    assert_agree(*models, pixels.double())


def test_an_edit_to_the_projection_takes_effect():
    models, pixels = with_engine(vit()), torch.randn(1, 3, 32, 32)
    assert_agree(*models, pixels)
    for model in models:
        model.embeddings.patch_embeddings.projection.weight.data[:, 1] *= -2
    assert_agree(*models, pixels)


@pytest.mark.parametrize(("shape", "message"), [((1, 3, 40, 40), "image size"), ((1, 1, 32, 32), "channel")])
@torch.no_grad()
def test_bad_images_get_the_models_own_errors(shape, message):
    with pytest.raises(ValueError, match=message):
        with_engine(vit())[0](torch.randn(shape))


@pytest.mark.parametrize("recipe", RECIPES)
@torch.no_grad()
def test_quantized(recipe):
    """A last bit can tip a rounding, so the paths may differ: by less than quantizing changed the model."""
    native, plain = with_engine(model := vit(), recipe)
    pixels = torch.randn(4, 3, 32, 32)
    found, expected, exact = (each(pixels)[0] for each in (native, plain, model))
    assert ran_natively(native)
    assert (found - expected).norm() < (expected - exact).norm()


@pytest.mark.parametrize("recipe", [None, *RECIPES])
@torch.no_grad()
def test_an_image_has_the_same_bits_in_any_batch(recipe):
    native, _ = with_engine(vit("ForImageClassification"), recipe)
    pixels, threads = torch.randn(5, 3, 32, 32), torch.get_num_threads()
    alone = torch.cat([native(image[None]).logits for image in pixels])
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert torch.equal(native(pixels).logits, alone) and ran_natively(native)
    finally:
        torch.set_num_threads(threads)
