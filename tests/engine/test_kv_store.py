"""The KV cache's precision, its bound under a sliding window, and reordering and cropping it in place."""

import copy

import pytest
import torch
from engine_checks import ran_natively
from hypothesis import given, settings
from hypothesis import strategies as st
from matrices import normal
from tiny import error
from tiny_decoders import WINDOW, cache_of, ids, pair
from transformers import DynamicCache

import hfquant
from hfquant.engine.cache import HeldLayer
from hfquant.engine.graph import KVShape
from hfquant.engine.kv_store import SPARE_BLOCKS, KVStore, Span


def stored(keys, values, bits):
    batch, heads, tokens, head_dim = keys.shape
    store = KVStore(KVShape(heads, head_dim, bits), 1, batch, Span(0, tokens))
    store.write([(keys, values)])
    return store.read(0, store.span)


@given(
    shape=st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 40), st.integers(2, 70)),
    bits=st.sampled_from([8, 16, 32]),
)
def test_each_head_is_within_half_a_step_at_any_size_and_is_stored_again_unchanged(shape, bits):
    pairs = normal(2, *shape) * 10 ** (6 * normal(2, *shape[:3], 1, seed=1).clamp(-4, 4))
    found = stored(*pairs, bits)
    half_step = 0 if bits == 32 else 0.51 * pairs.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
    assert ((torch.stack(found) - pairs).abs() <= half_step).all()
    assert all(map(torch.equal, stored(*found, bits), found))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_head_only(bad):
    keys, values = normal(2, 1, 2, 20, 24)
    keys[0, 1, 7, 3] = bad
    spoiled = stored(keys, values, 16)[0].isnan()
    assert spoiled[0, 1, 7].all() and spoiled.sum() == 24


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("bits", [8, 16])
def test_a_rounded_cache_is_near_a_float_one_and_gives_the_bits_of_one_prefill(family, bits):
    (native, plain), x = pair(family, kv_bits=bits), ids(2, 200)
    whole, cache, pieces = native(x).logits, None, []
    assert (
        0 < error(whole, plain(x).logits) < 10 * 2.0 ** (1 - bits)
    )  # four roundings in series, of a step each at most
    for number, piece in enumerate(x.split([5, 1, 1, 30, 1, 160, 1, 1], 1)):
        cache = cache_of(output := native(piece, cache=copy.deepcopy(cache) if number % 3 == 2 else cache))
        pieces.append(output.logits)
    assert ran_natively(native) and torch.equal(torch.cat(pieces, 1), whole)
    assert torch.equal(native(x, use_cache=False).logits, whole)


def test_the_default_has_16_bits_and_takes_values_beyond_float16():
    (native, _), x = pair("llama", recipe="int8-dynamic"), ids(1, 40)
    before = native(x)
    assert cache_of(before).layers[0].store.shape.bits == 16
    for attention in (layer.self_attn for layer in native.model.layers):
        for large, small in ((attention.k_proj, attention.q_proj), (attention.v_proj, attention.o_proj)):
            large.weight.mul_(2**24), small.weight.div_(2**24)
    after = native(x)
    assert ran_natively(native) and error(after.logits, before.logits) < 1e-6
    assert cache_of(after).layers[0].values.abs().max() > 65504


def test_the_precision_can_change_while_a_cache_is_in_use():
    (native, plain), x = pair("llama"), ids(1, 30)
    cache = cache_of(native(x[:, :20]))
    hfquant.set_kv_cache_bits(native, 16)
    assert error(native(x[:, 20:], cache=cache).logits, plain(x).logits[:, 20:]) < 1e-3
    assert cache.layers[0].store.shape.bits == 16
    with pytest.raises(hfquant.InputError, match="8, 16 or 32 bits, and not 4"):
        hfquant.set_kv_cache_bits(native, 4)


def test_a_sliding_layer_keeps_its_window_and_little_more():
    (native, _), cache = pair("gemma3_text", kv_bits=16), None
    for length in (1000, *[1] * 300, *[32] * 20):
        cache = cache_of(native(ids(1, length), cache=cache))
        sliding, full = (layer.store.data.shape[4] for layer in cache.layers)
        assert sliding <= 2 * (1 + SPARE_BLOCKS) and 16 * full >= cache.get_seq_length()
    assert cache.layers[0].keys.shape[2] == WINDOW - 1


@pytest.fixture(scope="module")
def gemma():
    return pair("gemma3_text", kv_bits=16)[0]


ROWS = st.lists(st.integers(0, 2), min_size=3, max_size=3)


@settings(max_examples=25)
@given(
    steps=st.lists(
        st.tuples(st.integers(1, 40), st.lists(ROWS, max_size=2), st.floats(0, 0.99)), min_size=2, max_size=8
    )
)
def test_reordering_and_cropping_stay_in_the_store_and_give_the_bits_of_one_prefill(gemma, steps):
    cache, texts = DynamicCache(config=gemma.config), ids(3, 0)
    cache.activate_past_recording()
    for length, orders, removed in steps:
        texts = torch.cat([texts, ids(3, length)], 1)
        assert torch.equal(gemma(texts[:, -length:], cache=cache).logits, gemma(texts).logits[:, -length:])
        for rows in orders:
            cache.reorder_cache(torch.tensor(rows))
            texts = texts[rows]
        cache.crop(-int(removed * length))
        texts = texts[:, : texts.shape[1] - int(removed * length)]
        assert all(isinstance(layer, HeldLayer) for layer in cache.layers)
    assert torch.equal(cache.layers[1].keys, cache_of(gemma(texts)).layers[1].keys)


@pytest.mark.parametrize("search", ["beams", "prompt lookup", "assistant"])
def test_generate_never_takes_the_keys_out_of_the_store(gemma, search, monkeypatch):
    options = {
        "beams": {"num_beams": 3},
        "prompt lookup": {"prompt_lookup_num_tokens": 3},
        "assistant": {"assistant_model": pair("gemma3_text", recipe="int8-dynamic")[0]},
    }
    monkeypatch.setattr(KVStore, "read", lambda *_: pytest.fail("the cache was decoded"))
    assert gemma.generate(ids(1, 5).repeat(1, 2), max_new_tokens=14, **options[search]).shape == (1, 24)


def test_beams_copy_only_what_they_do_not_share():
    store = KVStore(KVShape(1, 16), 1, 2, Span(0, 64))
    store.write([tuple(normal(2, 2, 1, 64, 16))])
    store.settle(Span(0, 64, (0, 0)))
    store.settle(Span(0, 80))
    store.data[:, :, 1, :, :5] = 7
    store.settle(Span(0, 80, (1, 1)))
    assert [bool((block == 7).all()) for block in store.data[0, 0, 0, 0, :5]] == [False] * 4 + [True]
