"""The engine's KV cache must behave as transformers' own in everything that users do with one."""

import copy
import pickle

import pytest
import torch
from engine_checks import assert_same, ran_natively
from tiny_decoders import cache_of, ids, pair
from transformers import DynamicCache, StaticCache

from hfquant.engine.cache import HELD

pytestmark = pytest.mark.parametrize("family", ["llama", "gemma3_text"])  # the second has a sliding layer


class Twins:
    """The same calls on the engine and on the plain layers, each with a cache of its own."""

    def __init__(self, family, make_cache=lambda config: DynamicCache(config=config)):
        self.native, self.plain = pair(family)
        self.caches = [make_cache(self.native.config), make_cache(self.plain.config)]

    def feed(self, batch, length, model=None):
        x = ids(batch, length)
        found = (model or self.native)(x, past_key_values=self.caches[0])
        assert model or ran_natively(self.native)
        assert_same(found, self.plain(x, past_key_values=self.caches[1]))
        assert cache_of(found) is self.caches[0]
        assert self.caches[0].get_seq_length() == self.caches[1].get_seq_length()

    def change(self, function):
        for cache in self.caches:
            function(cache)


def test_a_cache_holds_the_tensors_of_transformers(family):
    twins = Twins(family)
    for length in (3, 1, 20, 1):
        twins.feed(2, length)
        for found, expected in zip(*(cache.layers for cache in twins.caches), strict=True):
            assert isinstance(found, type(expected)) and found.get_mask_sizes(2) == expected.get_mask_sizes(2)
            torch.testing.assert_close((found.keys, found.values), (expected.keys, expected.values), atol=1e-4, rtol=0)


def test_decoding_appends_in_place(family):
    twins = Twins(family)
    twins.feed(1, 9)
    before = [layer.store.data for layer in twins.caches[0].layers]
    twins.feed(1, 1)
    assert all(layer.store.data is data for layer, data in zip(twins.caches[0].layers, before, strict=True))


def test_a_cache_that_has_grown_gives_the_bits_of_one_prefill(family):
    native, plain = pair(family)
    x, cache, pieces = ids(1, 2000), None, []
    for piece in x.split([5, *[1] * 150, 700, 1143, 1, 1], 1):
        cache = cache_of(output := native(piece, past_key_values=cache))
        assert ran_natively(native)
        pieces.append(output.logits)
    whole = native(x)
    assert torch.equal(torch.cat(pieces, 1), whole.logits)
    assert_same(whole, plain(x))


def test_a_cache_goes_between_the_engine_and_the_plain_layers(family):
    twins = Twins(family)
    for length in (2, 17, 1, 1):
        twins.feed(2, length, twins.plain)
        twins.feed(2, length)


def test_a_cache_made_without_a_config(family):
    twins = Twins(family, lambda config: DynamicCache())
    twins.feed(2, 20)
    twins.change(lambda cache: cache.crop(-9))
    twins.feed(2, 1)


def test_cropping(family):
    twins = Twins(family)
    twins.change(lambda cache: cache.activate_past_recording())
    for length, removed in ((4, 4), (4, 1), (20, 5), (3, 0), (3, 2)):
        twins.feed(1, length)
        twins.change(lambda cache, removed=removed: cache.crop(-removed))
    twins.feed(1, 1)


def test_changes_of_batch_edits_and_a_reset(family):
    twins = Twins(family)
    twins.feed(2, 18)
    for change, batch in (
        (lambda cache: cache.reorder_cache(torch.tensor([1, 1])), 2),
        (lambda cache: cache.batch_repeat_interleave(2), 4),
        (lambda cache: cache.batch_select_indices(torch.tensor([3, 0, 1])), 3),
        (lambda cache: cache.layers[1].values.mul_(2), 3),
        (lambda cache: cache.reset(), 1),
    ):
        twins.change(change)
        twins.feed(batch, 2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_copy_goes_its_own_way(family, duplicate):
    native, _ = pair(family)
    x = ids(1, 24)
    cache = cache_of(native(x[:, :20]))
    other = duplicate(cache)
    assert all(type(layer) in HELD for layer in other.layers)  # so it loads without hfquant
    native(ids(1, 3), past_key_values=cache)
    assert torch.equal(native(x[:, 20:], past_key_values=other).logits, native(x).logits[:, 20:])
    assert (cache.get_seq_length(), other.get_seq_length()) == (23, 24)


def test_a_failed_call_leaves_the_cache_as_it_was(family):
    twins = Twins(family)
    twins.feed(1, 14)
    with pytest.raises(IndexError):
        twins.native(ids(1, 200) + 1000, past_key_values=twins.caches[0])
    twins.feed(1, 3)


def test_a_cache_from_inference_mode_goes_on_outside_it(family):
    twins = Twins(family)
    with torch.inference_mode():
        twins.feed(1, 9)
    twins.feed(1, 1)
    twins.feed(1, 200)


def test_a_static_cache_takes_the_plain_layers(family):
    twins = Twins(family, lambda config: StaticCache(config=config, max_cache_len=32))
    for length in (9, 1):
        twins.feed(1, length, twins.native)
        assert "StaticCache" in twins.native.forward.last_refusal
