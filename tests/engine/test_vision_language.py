"""The language model inside a vision-language model runs in the engine, and the whole equals transformers."""

from unittest import mock

import pytest
import torch
from engine_checks import assert_same, ran_natively
from tiny_decoders import WINDOW, agree, agree_throughout, cache_of, falls_back, ids, pair
from tiny_vision_language import IMAGE, VISION_LANGUAGE, prompts, vision_language, vision_pair

import hfquant
from hfquant.engine import generate
from hfquant.engine.families import language_model_of
from hfquant.engine.program import Program


def generated(model, prompt, **options):
    """The tokens, and how many programs the engine ran for them."""
    torch.manual_seed(1)
    with mock.patch.object(Program, "_run", autospec=True, side_effect=Program._run) as run:
        return model.generate(**prompt, max_new_tokens=8, suppress_tokens=[IMAGE], **options), run.call_count


@pytest.mark.parametrize("family", VISION_LANGUAGE)
def test_text_and_images_equal_transformers(family):
    (native, plain), prompt = vision_pair(family), prompts(family)
    agree_throughout(native, plain)
    agree(native, plain, ids(2, 9), output_hidden_states=True, logits_to_keep=1)
    assert_same(*(model(**prompt, output_hidden_states=True) for model in (native, plain)))
    prefills_natively = family != "gemma3"  # whose image tokens attend both ways
    assert ("latest call" not in hfquant.explain(native)) == prefills_natively
    assert f"{type(native).__name__} runs in the engine" in hfquant.explain(native)
    verdict = native.forward.verdict
    for options in ({}, {"do_sample": True}, {"num_beams": 2}):
        (found, programs), (expected, _) = (generated(model, prompt, **options) for model in (native, plain))
        assert torch.equal(found, expected) and programs >= 7 + prefills_natively
    with mock.patch.object(generate, "_step", wraps=generate._step) as lean_step:
        generated(native, prompt)
    assert lean_step.call_count == 7 and native.forward.verdict is verdict


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("batch", [1, 2])
def test_gemmas_masks_for_each_layer_type_are_read_as_padding(family, attention, batch):
    models, x = vision_pair(family, attention=attention), ids(batch, 3 * WINDOW)
    mask = torch.ones_like(x)
    mask[1:, :2] = 0
    caches = [None, None]
    for first, end in ((0, 4), (4, 5), (5, 2 * WINDOW), (2 * WINDOW, 2 * WINDOW + 1), (2 * WINDOW + 1, 3 * WINDOW)):
        pairs = zip(models, caches, strict=True)
        outputs = [model.model(x[:, first:end], attention_mask=mask[:, :end], cache=cache) for model, cache in pairs]
        assert_same(*outputs)
        assert ran_natively(models[0].model.language_model)
        caches = list(map(cache_of, outputs))


def test_masks_that_hide_more_than_padding_take_the_plain_layers():
    causal = torch.ones(1, 1, 5, 5, dtype=torch.bool).tril()
    masks = {"full_attention": causal, "sliding_attention": causal.triu(-1)}
    falls_back(*pair("gemma3_text"), "more than padding", ids(1, 5), attention_mask=masks)


def test_the_larger_gemma_4_prefills_an_image_layer_by_layer_and_decodes_in_the_engine():
    (native, plain), prompt = vision_pair("gemma4", use_bidirectional_attention="vision"), prompts("gemma4")
    (found, programs), (expected, _) = (generated(model, prompt) for model in (native, plain))
    assert torch.equal(found, expected) and programs >= 7 and "both ways" in hfquant.explain(native)


@pytest.mark.parametrize(("family", "types"), [("gemma3", "token_type_ids"), ("gemma4", "mm_token_type_ids")])
def test_tokens_of_an_image_without_its_pixels_go_to_the_models_own_code(family, types):
    (native, plain), prompt = vision_pair(family), prompts(family)
    assert_same(*(model(prompt["input_ids"]) for model in (native, plain)))
    falls_back(native, plain, "an image's", prompt["input_ids"], **{types: prompt[types]})


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5"])
def test_a_step_without_positions_goes_on_from_those_of_the_image(family):
    models, prompt, x = vision_pair(family), prompts(family, batch=1), ids(1, 1)
    assert_same(*(model(x, cache=cache_of(model(**prompt))) for model in models))
    assert ran_natively(language_model_of(models[0]))


@pytest.mark.parametrize("rope", [{}, {"rope_type": "dynamic", "factor": 2.0}])
def test_positions_on_three_axes(rope):
    rope = {"rope_type": "default", "mrope_section": [4, 3, 2]} | rope
    native, plain = (model.model.language_model for model in vision_pair("qwen3_vl", rope_parameters=rope))
    for shape in ((3, 2, 9), (4, 2, 9), (1, 2, 9), (3, 1, 9)):
        agree(native, plain, ids(2, 9), position_ids=torch.randint(50, shape))
    falls_back(native, plain, "packed", ids(2, 9), position_ids=torch.randint(50, (4, 2, 9)), use_cache=False)


def test_a_change_to_the_language_models_config_is_noticed():
    (native, plain), x = vision_pair("llava"), ids(1, 5)
    agree(native, plain, x)
    native.config.text_config.num_hidden_layers = plain.config.text_config.num_hidden_layers = 1
    falls_back(native, plain, "num_hidden_layers changed", x)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_a_converted_model_runs_in_the_engine(family, tmp_path):
    vision_language(family).bfloat16().save_pretrained(tmp_path / "source")
    model = hfquant.from_pretrained(
        hfquant.convert(tmp_path / "source", output=tmp_path / "out", benchmark=False).folder
    )
    assert generated(model, prompts(family))[1] >= 8
    assert hfquant.explain(model).startswith(f"{type(model).__name__} runs in the engine")
