import copy

import pytest
import torch
from engine_checks import assert_same, lively, ran_natively, with_engine
from transformers import T5Config, T5EncoderModel, T5ForConditionalGeneration, T5Model

VOCABULARY = 90
VARIANTS = {
    "original": {},
    "flan": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "eager": {"attn_implementation": "eager", "feed_forward_proj": "gated-silu", "layer_norm_epsilon": 0.1},
    "deep decoder": {
        "num_decoder_layers": 3,
        "relative_attention_num_buckets": 8,
        "relative_attention_max_distance": 20,
    },
    "shallow decoder": {"num_decoder_layers": 1, "num_heads": 1},
}

pytestmark = pytest.mark.usefixtures("no_gradients")


def t5(cls=T5ForConditionalGeneration, **options):
    torch.manual_seed(0)
    sizes = {"d_model": 64, "d_kv": 24, "d_ff": 80, "num_layers": 2, "num_heads": 3, "vocab_size": VOCABULARY}
    model = lively(cls(T5Config(**sizes | options, decoder_start_token_id=0)))
    for name, parameter in model.named_parameters():
        if name.endswith(".q.weight"):  # T5 does not scale its scores, and a sharp softmax magnifies float's last bits
            parameter.data *= 0.2
    return model


def ids(batch, length, seed=0):
    return torch.randint(2, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed + length))


def masks(length):
    """Rows with right padding, left padding, holes, and nothing shown."""
    place = torch.arange(length)
    return torch.stack([place < length - 2, place >= 2, place % 3 != 1, place < 0])


@pytest.mark.parametrize("variant", VARIANTS)
def test_float_weights_give_what_transformers_gives(variant):
    native, plain = with_engine(t5(**VARIANTS[variant]))
    calls = [
        {"input_ids": ids(1, 1), "decoder_input_ids": ids(1, 1)},
        {"input_ids": ids(2, 300), "decoder_input_ids": ids(2, 150)},
        {"input_ids": ids(2, 5), "decoder_input_ids": ids(2, 32), "use_cache": False},
        {"input_ids": ids(2, 5), "decoder_input_ids": ids(2, 3), "output_hidden_states": True},
    ]
    for kind in (torch.bool, torch.int64, torch.float32):
        shown = {"attention_mask": masks(19).to(kind), "decoder_attention_mask": masks(7).to(kind)}
        calls.append({"input_ids": ids(4, 19), "decoder_input_ids": ids(4, 7), **shown})
    for call in calls:
        assert_same(native(**call), plain(**call))
        assert ran_natively(native) and ran_natively(native.encoder)


@pytest.mark.parametrize("variant", ["flan", "shallow decoder"])  # transformers cannot generate with a deep one
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"use_cache": False}])
def test_generate_gives_the_same_logits(variant, options):
    native, plain = with_engine(t5(**VARIANTS[variant]))
    options = options | {
        "min_new_tokens": 20,
        "max_new_tokens": 20,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    found, expected = (model.generate(ids(3, 11), attention_mask=masks(11)[:3], **options) for model in (native, plain))
    assert ran_natively(native) and ran_natively(native.encoder)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, rtol=0, atol=1e-3)


def test_a_cache_passes_between_the_engine_and_the_plain_layers():
    native, plain = with_engine(t5())
    source, target = {"input_ids": ids(3, 21), "attention_mask": masks(21)[:3]}, ids(3, 40)
    expected, cache, start = plain(**source, decoder_input_ids=target).logits, None, 0
    for model, end in [(native, 3), (native, 4), (plain, 6), (native, 23), (native, 24), (plain, 25), (native, 40)]:
        output = model(**source, decoder_input_ids=target[:, start:end], cache=cache)
        torch.testing.assert_close(output.logits, expected[:, start:end], rtol=0, atol=1e-3)
        cache, start = output[1], end
        assert ran_natively(native) and cache.is_updated == {0: True, 1: True} and cache.get_seq_length() == end

    cache.reset()  # so the next source gives new cross-attention keys
    other = {"input_ids": ids(3, 21, seed=1), "decoder_input_ids": target}
    assert_same(native(**other, cache=cache), plain(**other))
    assert ran_natively(native)


@pytest.mark.parametrize("order", [[1, 0, 2], [0, 0, 2], [2, 0, 1], [0, 2]])
def test_reordering_follows_each_rows_source(order):
    native, plain = with_engine(t5())
    source, target, order = ids(2, 21)[[0, 0, 1]], ids(3, 6), torch.tensor(order)
    cache = native(source, decoder_input_ids=target[:, :5])[1]
    cache.reorder_cache(order)
    found = native(source[order], decoder_input_ids=target[order, 5:], cache=cache).logits
    assert ran_natively(native)
    torch.testing.assert_close(found, plain(source, decoder_input_ids=target).logits[order, 5:], rtol=0, atol=1e-3)


def test_a_cache_whose_flags_were_cleared_takes_the_plain_layers():
    native, plain = with_engine(t5())
    call = {"input_ids": ids(1, 6), "decoder_input_ids": ids(1, 2)}
    cache = native(**call)[1]
    cache.is_updated[1] = False
    untouched = copy.deepcopy(cache)
    with pytest.raises(RuntimeError):  # transformers appends the keys a second time, and they no longer fit its bias
        plain(**call, cache=untouched)
    with pytest.raises(RuntimeError):
        native(**call, cache=cache)


def test_models_without_a_runner_run_their_stacks_natively():
    native, plain = with_engine(t5(T5EncoderModel))
    assert_same(native(ids(4, 9), masks(9)), plain(ids(4, 9), masks(9)))
    assert ran_natively(native.encoder)

    for cls, extra in [(T5Model, {}), (T5ForConditionalGeneration, {"labels": ids(4, 5)})]:
        native, plain = with_engine(t5(cls))
        call = {"input_ids": ids(4, 9), "attention_mask": masks(9), "decoder_input_ids": ids(4, 5), **extra}
        assert_same(native(**call), plain(**call))
        assert ran_natively(native.encoder) and ran_natively(native.decoder)


def test_a_hook_in_the_encoder_runs_once_and_leaves_the_decoder_native():
    native, plain = with_engine(t5())
    calls = []
    for model in (native, plain):
        model.encoder.final_layer_norm.register_forward_hook(lambda module, x, y: calls.append(module) or 2 * y)
    call = {"input_ids": ids(1, 6), "decoder_input_ids": ids(1, 2)}
    assert_same(native(**call), plain(**call))
    assert ran_natively(native.decoder) and len(calls) == 2


def test_an_edit_to_the_position_bias_takes_effect():
    native, plain = with_engine(t5())
    call = {"input_ids": ids(1, 6), "decoder_input_ids": ids(1, 4)}
    native(**call)
    for stack in (native.encoder, native.decoder, plain.encoder, plain.decoder):
        stack.block[0].layer[0].SelfAttention.relative_attention_bias.weight.mul_(-3)
    assert_same(native(**call), plain(**call))
    assert ran_natively(native)


@pytest.mark.parametrize("name", ["input_ids", "decoder_input_ids"])
def test_a_bad_id_raises_as_usual(name):
    native, _ = with_engine(t5())
    with pytest.raises(IndexError):
        native(**{"input_ids": ids(1, 6), "decoder_input_ids": ids(1, 2), name: torch.tensor([[3, VOCABULARY]])})


@pytest.mark.parametrize("recipe", ["int8-dynamic", "int4"])
def test_a_quantized_text_has_the_same_bits_in_any_batch(recipe):
    native, plain = with_engine(
        t5(**VARIANTS["flan"]), recipe, calibration=[{"input_ids": ids(8, 30), "decoder_input_ids": ids(8, 30)}]
    )
    source, target, lengths = ids(3, 37), ids(3, 18), torch.tensor([[37], [9], [20]])
    call = {"input_ids": source, "attention_mask": torch.arange(37) < lengths, "decoder_input_ids": target}
    together = native(**call)
    # A last bit can tip a rounding, so the paths differ, but by less than quantizing has changed the model.
    expected, exact = plain(**call).logits, t5(**VARIANTS["flan"])(**call).logits
    assert (together.logits - expected).norm() < (expected - exact).norm()
    before = torch.get_num_threads()
    try:
        for row, threads in enumerate((1, 2, 3)):
            torch.set_num_threads(threads)
            alone = native(source[row, None, : lengths[row]], decoder_input_ids=target[row, None, :5])
            assert torch.equal(alone.logits[0], together.logits[row, :5])
            assert ran_natively(native) and ran_natively(native.encoder)
    finally:
        torch.set_num_threads(before)
