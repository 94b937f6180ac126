"""What holds for every family of decoders."""

from itertools import product

import pytest
import torch
from engine_checks import assert_same, ran_natively, with_engine
from tiny_decoders import (
    FAMILIES,
    WINDOW,
    agree,
    agree_throughout,
    cache_of,
    decoder,
    embeddings,
    falls_back,
    ids,
    masks,
    pair,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSIFIERS

each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.mark.parametrize(
    ("family", "attention"),  # transformers runs some only with eager attention
    [
        case
        for case in product(FAMILIES, ("sdpa", "eager"))
        if FAMILIES[case[0]].get("attn_implementation", case[1]) == case[1]
    ],
)
def test_a_language_model_equals_transformers(family, attention):
    native, plain = pair(family, attn_implementation=attention)
    agree_throughout(native, plain)
    for batch, length, kept in ((1, 1, 0), (2, 16, 1), (1, 70, 3), (2, 2, 5)):
        agree(native, plain, ids(batch, length), logits_to_keep=kept)
    agree(native, plain, ids(2, 9), position_ids=torch.randint(50, (2, 9)), token_type_ids=ids(2, 9))
    agree(native, plain, ids(2, 9).int(), position_ids=torch.arange(5, 14)[None], use_cache=False)
    agree(native, plain, **embeddings(plain, 3, 9), attention_mask=masks(9)[2])
    agree(native, plain, ids(2, 9), output_hidden_states=True, logits_to_keep=1)
    agree(native, plain, **embeddings(plain, 1, 4), output_hidden_states=[0, -1])


@each_family
def test_an_embedder_equals_transformers_both_ways(family):
    native, plain = pair(family, "")
    both_ways = pair(family, "", is_causal=False)
    for mask in masks(21):
        agree(native, plain, ids(3, 21), attention_mask=mask)
        agree(native, plain, ids(3, 21), attention_mask=mask, is_causal=False)
        agree(*both_ways, ids(3, 21), attention_mask=mask)
        agree(*both_ways, ids(3, 21), attention_mask=mask, is_causal=True, use_cache=False)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family in CLASSIFIERS])
@pytest.mark.parametrize("labels", [1, 3])
def test_a_reranker_scores_the_last_token_that_is_not_padding(family, labels):
    native, plain = pair(family, "ForSequenceClassification", num_labels=labels)
    for mask in masks(12):
        agree(native, plain, ids(3, 12) * (1 if mask is None else mask), attention_mask=mask)
    agree(native, plain, ids(3, 12), output_hidden_states=True)
    native.config.pad_token_id = plain.config.pad_token_id = None
    agree(native, plain, ids(1, 12) * (torch.arange(12) < 7))
    with pytest.raises(ValueError, match="padding token"):
        native(ids(2, 12))


@each_family
@pytest.mark.parametrize("recipe", ["int8-dynamic", "int4"])
def test_a_quantized_model_differs_from_its_plain_layers_by_less_than_quantizing_did(family, recipe):
    model, x = decoder(family), ids(3, 21)
    native, plain = with_engine(model, recipe, calibration=[{"input_ids": ids(8, 32)}])
    with torch.no_grad():
        found, expected, exact = (each(x).logits for each in (native, plain, model))
    assert ran_natively(native)
    assert (found - expected).norm() < (expected - exact).norm()


@each_family
@pytest.mark.parametrize("recipe", [None, "int8-dynamic"])
def test_a_text_has_the_same_bits_in_any_batch_on_any_threads_and_token_by_token(family, recipe):
    native, _ = pair(family, recipe=recipe)
    x, mask, threads = ids(3, 40), masks(40)[1], torch.get_num_threads()
    whole = native(x, attention_mask=mask).logits
    assert torch.equal(native(x[1:2, :20], use_cache=False).logits, whole[1:2, :20])
    try:
        torch.set_num_threads(3)
        assert torch.equal(native(x, attention_mask=mask).logits, whole)
    finally:
        torch.set_num_threads(threads)
    cache = None
    for piece, expected in zip(*(y[:1].split([14, 1, 1, 1, 22, 1], 1) for y in (x, whole)), strict=True):
        cache = cache_of(output := native(piece, past_key_values=cache))
        assert ran_natively(native) and torch.equal(output.logits, expected)


def test_a_reranker_gives_the_same_bits_in_any_batch():
    native, _ = pair("qwen3", "ForSequenceClassification", "int8-dynamic", num_labels=1)
    x = ids(3, 20) * (mask := masks(20)[1])
    assert torch.equal(native(x, attention_mask=mask).logits[1], native(x[1:2, :10]).logits[0])
    assert ran_natively(native)


def test_calls_that_the_engine_does_not_follow_take_the_plain_layers():
    native, plain = pair("llama")
    x = ids(2, 6)
    falls_back(native, plain, "packed", x, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]]), use_cache=False)
    falls_back(native, plain, "mask", x, attention_mask=torch.zeros(2, 1, 6, 6))
    falls_back(native, plain, "logits_to_keep", x, logits_to_keep=torch.tensor([0, 3]))
    falls_back(native, plain, "labels", x, labels=x)
    assert ran_natively(native.model)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_bad_inputs_raise_what_transformers_raises(family):
    native, plain = pair(family)
    for arguments in (
        {},
        {"input_ids": ids(1, 3), "inputs_embeds": torch.randn(1, 3, 72)},
        {"input_ids": ids(1, 3) + 1000},
        {"input_ids": ids(1, 3).float()},
        {"input_ids": ids(2, 3), "position_ids": ids(2, 4)},
        {"inputs_embeds": torch.randn(1, 3, 70)},
    ):
        with pytest.raises((ValueError, IndexError, RuntimeError)) as expected:
            plain(**arguments)
        with pytest.raises(expected.type):
            native(**arguments)


@pytest.mark.parametrize(
    ("settings", "reason"), [({"attn_implementation": "eager"}, "masked token"), ({"is_causal": False}, "both ways")]
)
def test_keys_that_a_sliding_cache_has_dropped_stay_unseen(settings, reason):
    native, plain = pair("mistral", **settings)
    x, mask = ids(1, 3 * WINDOW), (torch.arange(3 * WINDOW) >= 3 * WINDOW - 2).long()[None]
    outputs = []
    for model in (native, plain):
        cache = cache_of(model(x[:, : 2 * WINDOW], attention_mask=mask[:, : 2 * WINDOW]))
        outputs.append(model(x[:, 2 * WINDOW :], attention_mask=mask, past_key_values=cache))
    assert_same(*outputs)
    assert reason in native.forward.last_refusal
