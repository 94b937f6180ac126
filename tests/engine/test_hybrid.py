"""The states of Qwen 3.5's and LFM2's recurrent layers. test_decoder.py holds both to transformers as any family."""

import copy
import logging
import pickle

import pytest
import torch
from engine_checks import assert_same, ran_natively
from tiny_decoders import HYBRIDS, VOCABULARY, agree, cache_of, decoder, falls_back, ids, pair
from transformers import DynamicCache

import hfquant

each_hybrid = pytest.mark.parametrize("family", HYBRIDS)
each_mixer = pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])


@each_hybrid
@pytest.mark.parametrize("first", [0, 1], ids=["the engine first", "the plain layers first"])
def test_a_cache_passes_between_the_engine_and_the_plain_layers(family, first):
    models, x, cache = pair(family), ids(2, 16), None
    expected, sizes = models[1](x).logits, [2, 1, 1, 5, 3, 1, 2, 1]
    for turn, (piece, logits) in enumerate(zip(x.split(sizes, 1), expected.split(sizes, 1), strict=True)):
        with torch.inference_mode(first == 0 and turn % 4 == 0):
            cache = cache_of(output := models[(first + turn) % 2](piece, cache=cache))
        torch.testing.assert_close(output.logits, logits, rtol=0, atol=1e-4)
    assert ran_natively(models[0]) and cache.get_seq_length() == 16


@each_mixer
def test_a_cache_holds_what_transformers_would_have_put_in_it(family):
    found, expected = (vars(cache_of(output).layers[0]) for output in agree(*pair(family), ids(2, 7)))
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        if name.endswith("_states") and name != "number_of_states" and value[0] is not None:
            torch.testing.assert_close(found[name], value, rtol=0, atol=1e-5)
        else:
            assert found[name] == value


@each_mixer
def test_copies_of_a_cache_go_their_own_ways_and_a_reset_one_starts_anew(family):
    (native, _), x = pair(family), ids(2, 12)
    expected, cache = native(x).logits, cache_of(native(x[:, :8]))
    native(x[:, 8:9], cache=cache)
    for own in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache):
        for t in range(9, 12):
            assert torch.equal(native(x[:, t : t + 1], cache=own).logits, expected[:, t : t + 1])
    cache.reset()
    assert torch.equal(native(x[:1], cache=cache).logits, expected[:1]) and ran_natively(native)


@each_mixer
def test_a_failed_call_leaves_the_states_as_they_were(family):
    (native, _), x = pair(family), ids(2, 12)
    cache = cache_of(native(x[:, :8]))
    native(x[:, 8:9], cache=cache)
    with pytest.raises(IndexError):
        native(x[:, 9:] + VOCABULARY, cache=cache)
    assert torch.equal(native(x[:, 9:], cache=cache).logits, native(x).logits[:, 9:]) and ran_natively(native)


@each_mixer
def test_a_lone_masked_token_is_not_zeroed(family):
    x, mask = ids(2, 6), torch.tensor([[1] * 6, [1] * 5 + [0]])
    assert_same(*(model(x[:, 5:], mask, cache=cache_of(model(x[:, :5]))) for model in pair(family)))


@each_mixer
def test_assisted_decoding_takes_the_plain_layers(family):
    (native, plain), x = pair(family), ids(1, 5).repeat(1, 2)
    options = {"max_new_tokens": 6, "prompt_lookup_num_tokens": 3}
    assert torch.equal(native.generate(x, **options), plain.generate(x, **options))
    assert "assisted decoding" in native.forward.last_refusal


@each_mixer
def test_a_cache_without_room_for_states_raises_what_transformers_raises(family):
    for model in pair(family):
        with pytest.raises(IndexError):
            model(ids(1, 3), cache=DynamicCache())


def test_heads_of_several_bands_and_other_lengths_of_convolution():
    settings = {"linear_key_head_dim": 70, "linear_value_head_dim": 136, "linear_conv_kernel_dim": 2}
    agree(*pair("qwen3_5_text", **settings), ids(2, 70))
    agree(*pair("lfm2", conv_L_cache=6), ids(2, 70))
    falls_back(*pair("lfm2", conv_L_cache=7), "7 taps", ids(2, 9))


@pytest.mark.parametrize("family", [*HYBRIDS, "gemma4_text", "gemma4_moe"])
@pytest.mark.parametrize(("recipe", "dtype"), [("int8-dynamic", torch.float32), ("int4-rounded", torch.bfloat16)])
def test_a_converted_model_runs_in_the_engine(family, recipe, dtype, tmp_path):
    decoder(family).to(dtype).save_pretrained(tmp_path / "source")
    folder = hfquant.convert(tmp_path / "source", recipe, tmp_path / "out", benchmark=False).folder
    assert "runs in the engine" in hfquant.explain(hfquant.from_pretrained(folder)).splitlines()[0]


def test_the_probe_does_not_warn_of_slow_code_that_no_call_runs(caplog, monkeypatch):
    monkeypatch.setattr(logging.Logger, "warning_once", logging.Logger.warning)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.set_level(logging.WARNING, "transformers")
    native, plain = pair("qwen3_5_text")
    native(ids(1, 3))
    assert ran_natively(native) and "much slower" not in caplog.text
    plain(ids(1, 3))
    assert "much slower" in caplog.text


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
def test_the_short_filters_stay_float(family):
    model = hfquant.quantize(decoder(family))
    filters = [module for module in model.modules() if isinstance(module, torch.nn.Conv1d)]
    assert filters and all(type(module) is torch.nn.Conv1d for module in filters)
