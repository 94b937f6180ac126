"""What Gemma 4 adds to the checks of test_decoder.py."""

import pytest
from engine_checks import ran_natively
from tiny_decoders import agree, cache_of, embeddings, falls_back, ids, masks, pair

from hfquant.engine import understanding
from hfquant.engine.families.gemma4 import Gemma4


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_blocks_that_share_keys_run_only_the_tokens_whose_logits_are_kept(attention):
    (native, plain), x = pair("gemma4_text", attn_implementation=attention), ids(3, 22)
    for mask in masks(21):
        for kept in (1, 4):
            found, _ = agree(native, plain, x[:, :21], attention_mask=mask, logits_to_keep=kept)
            assert found.logits.equal(native(x[:, :21], attention_mask=mask).logits[:, -kept:])
    agree(native.model, plain.model, x, logits_to_keep=1)
    agree(native, plain, **embeddings(plain, 2, 9), logits_to_keep=1)
    cache = cache_of(native(x[:, :21], logits_to_keep=1))
    assert native(x[:, 21:], cache=cache).logits.equal(native(x).logits[:, 21:]) and ran_natively(native)


def test_the_base_model_keeps_as_many_tokens_as_transformers_does():
    falls_back(*pair("gemma4_text", ""), "logits_to_keep", ids(1, 5), logits_to_keep=2)


def test_embeddings_alone_are_looked_up_backwards_by_the_plain_layers():
    native, plain = pair("gemma4_text")
    falls_back(native, plain, "per_layer_inputs", inputs_embeds=plain.model.embed_tokens(ids(1, 5)))


def test_attention_both_ways():
    agree(*pair("gemma4_text", "", use_bidirectional_attention="all"), ids(3, 21), attention_mask=masks(21)[1])


def test_an_edited_scalar_takes_effect():
    (native, plain), x = pair("gemma4_moe"), ids(1, 5)
    before = native(x).logits
    for model in (native, plain):
        model.model.layers[0].layer_scalar.neg_()
    found, _ = agree(native, plain, x)
    assert not found.logits.equal(before)


@pytest.mark.parametrize("is_right", [True, False])
def test_the_probe_tells_the_noise_of_many_blocks_from_a_wrong_op(is_right, monkeypatch):
    monkeypatch.setattr(understanding, "TOLERANCE", 0)  # which the noise of some thirty blocks exceeds as it is
    if not is_right:
        monkeypatch.setattr(Gemma4, "rotate", lambda self, graph, attention, x: x)
    native, _ = pair("gemma4_text", recipe="int8-dynamic")
    native(ids(1, 9))
    assert ran_natively(native) if is_right else "disagreed" in native.forward.last_refusal
