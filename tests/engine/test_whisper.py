import pytest
import torch
from engine_checks import assert_same, lively, ran_natively, with_engine
from transformers import WhisperConfig, WhisperForAudioClassification, WhisperForConditionalGeneration, WhisperModel

from hfquant.engine.families.whisper import WhisperEncoder
from hfquant.engine.understanding import require_agreement

VOCABULARY, BINS, POSITIONS = 90, 20, 50
VARIANTS = {
    "original": {},
    "eager": {"attn_implementation": "eager", "activation_function": "relu", "scale_embedding": True},
    "distilled": {"encoder_layers": 3, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 40},
}

pytestmark = pytest.mark.usefixtures("no_gradients")


def whisper(cls=WhisperForConditionalGeneration, **options):
    torch.manual_seed(0)
    sizes = {"d_model": 72, "vocab_size": VOCABULARY, "num_mel_bins": BINS, "max_source_positions": POSITIONS}
    for stack in ("encoder", "decoder"):
        sizes |= {f"{stack}_layers": 2, f"{stack}_attention_heads": 3, f"{stack}_ffn_dim": 96}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 2}
    return lively(cls(WhisperConfig(**sizes | options, **tokens, begin_suppress_tokens=None, max_target_positions=160)))


def clips(batch):
    return torch.randn(batch, BINS, 2 * POSITIONS, generator=torch.Generator().manual_seed(batch))


def ids(batch, length):
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(length))


@pytest.mark.parametrize("variant", VARIANTS)
def test_float_weights_give_what_transformers_gives(variant):
    native, plain = with_engine(whisper(**VARIANTS[variant]))
    place = torch.arange(9)
    shown = torch.stack([place < 7, place >= 2, place % 3 != 1])
    masked = {"input_features": clips(3), "decoder_input_ids": ids(3, 9)}
    for call in [
        {"input_features": clips(1), "decoder_input_ids": ids(1, 1)},
        {"input_features": clips(2), "decoder_input_ids": ids(2, 160), "use_cache": False},
        {"encoder_outputs": (torch.randn(2, 5, 72),), "decoder_input_ids": ids(2, 17)},
        masked | {"decoder_attention_mask": shown, "attention_mask": torch.zeros(3, 2 * POSITIONS)},
        masked | {"decoder_attention_mask": shown.long(), "decoder_position_ids": shown.cumsum(1)},
        masked | {"decoder_position_ids": place[None] + 5},
        masked | {"output_hidden_states": True},
    ]:
        assert_same(native(**call), plain(**call))
        assert ran_natively(native) and ran_natively(native.model.encoder)


@pytest.mark.parametrize("variant", ["original", "distilled"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"use_cache": False}])
def test_generate_gives_the_same_logits(variant, options):
    native, plain = with_engine(whisper(**VARIANTS[variant]))
    options = options | {
        "min_new_tokens": 20,
        "max_new_tokens": 20,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    found, expected = (model.generate(clips(2), **options) for model in (native, plain))
    assert ran_natively(native) and ran_natively(native.model.encoder)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, rtol=0, atol=1e-4)


def test_models_without_a_runner_run_their_stacks_natively():
    native, plain = with_engine(whisper(WhisperModel))
    call = {"input_features": clips(2), "decoder_input_ids": ids(2, 5)}
    assert_same(native(**call), plain(**call))
    assert ran_natively(native.encoder) and ran_natively(native.decoder)

    native, plain = with_engine(whisper(WhisperForAudioClassification))
    assert_same(native(clips(2)), plain(clips(2)))
    assert ran_natively(native.encoder)


def test_packed_sequences_and_a_shared_clip_take_the_plain_layers():
    native, plain = with_engine(whisper())
    packed = {"decoder_position_ids": torch.tensor([[0, 1, 2, 0, 1]]), "use_cache": False}
    call = {"input_features": clips(1), "decoder_input_ids": ids(1, 5), **packed}
    assert_same(native(**call), plain(**call))
    assert "packed" in native.forward.last_refusal

    call = {"input_features": clips(1), "decoder_input_ids": ids(2, 5)}  # transformers deals the frames out
    assert_same(native(**call), plain(**call))
    assert "a clip for each" in native.forward.last_refusal


def test_bad_inputs_raise_as_usual():
    native, _ = with_engine(whisper())
    with pytest.raises(ValueError, match="length"):
        native(clips(1)[..., :60], decoder_input_ids=ids(1, 2))
    with pytest.raises(IndexError):
        native(clips(1), decoder_input_ids=ids(1, 161))


def test_the_miniature_shares_the_layers_and_leaves_the_encoder_alone():
    native, _ = with_engine(whisper(), "int8-dynamic")
    encoder = native.model.encoder
    before = encoder(clips(1)).last_hidden_state
    short = encoder.forward.current_verdict().runner.miniature()
    assert short.layers is encoder.layers
    require_agreement(WhisperEncoder(short), short.forward)
    assert short(clips(1)[..., :18]).last_hidden_state.shape == (1, 9, 72)
    assert torch.equal(encoder(clips(1)).last_hidden_state, before)
    assert ran_natively(encoder)


@pytest.mark.parametrize("recipe", ["int8-dynamic", "int8-static", "int4"])
def test_a_quantized_clip_has_the_same_bits_in_any_batch(recipe):
    native, plain = with_engine(
        whisper(), recipe, calibration=[{"input_features": clips(4), "decoder_input_ids": ids(4, 30)}]
    )
    features, target = clips(3), ids(3, 18)
    together = native(features, decoder_input_ids=target)
    # A last bit can tip a rounding, so the paths differ, but by less than quantizing has changed the model.
    expected, exact = (model(features, decoder_input_ids=target).logits for model in (plain, whisper()))
    assert (together.logits - expected).norm() < (expected - exact).norm()
    before = torch.get_num_threads()
    try:
        for row, threads in enumerate((1, 2, 3)):
            torch.set_num_threads(threads)
            alone = native(features[row, None], decoder_input_ids=target[row, None, :5])
            assert torch.equal(alone.logits[0], together.logits[row, :5])
            assert ran_natively(native) and ran_natively(native.model.encoder)
    finally:
        torch.set_num_threads(before)
