"""The promise in docs/models.md: an output error under 5% and at most 1% left in float, with its exceptions."""

import pytest
from architectures import ARCHITECTURES, float_share, output, round_trip
from tiny import error

# One for each way that a model can be unusual. The slow suite has the rest.
QUICK = {
    "albert",
    "bart",
    "bit",
    "deberta-v2",
    "gemma3_text",
    "gpt_oss",
    "granite",
    "mamba",
    "olmo2",
    "qwen2_moe",
    "rwkv",
    "siglip_vision_model",
    "swin",
    "wavlm",
    "whisper",
}
MOST_ERROR, MOST_FLOAT = 0.05, 0.01
# The errors of layers in series add in squares. The 5% is for two Transformer blocks, with eight matrices in series.
DEEPER = {
    **dict.fromkeys(("hubert", "wav2vec2", "wavlm"), 8 + 8),  # seven convolutions and a projection come first
    "wav2vec2-conformer": 8 + 2 * 9,  # a block has a second MLP and three convolutions too
}
# These tensors stay float by design. The 1% holds for all the others.
STAY_FLOAT = {
    "deit": "position_embeddings",  # a bare parameter, and not a layer's weight
    "gpt_oss": r"experts\.\w+_bias",  # stacked, the experts' biases form a matrix
    "mamba": "A_log|conv1d",  # the state matrix is a bare parameter, and the short filters are faster in float
    "mobilenet_v2": r"conv_stem|layer\.[0-2]\.|conv_3x3",  # the recipe skips its smallest convolutions
    # The positional convolution's weight is computed from two parameters, by weight normalization.
    **dict.fromkeys(("hubert", "wav2vec2", "wav2vec2-conformer", "wavlm"), r"pos_conv_embed\.conv"),
}


def route_as_in(source, loaded):
    """Makes each router of `loaded` choose the expert that it last chose in `source`.

    A Switch layer sends a token to one expert. At a near tie any error picks another, which changes the token's output
    by up to half. The sweep's 24 tokens meet such a tie in about every second random model.
    """
    chosen = {}

    def swap_in_choice(name, logits):
        theirs, own = chosen[name], logits.argmax(-1, keepdim=True)
        return logits.scatter(-1, own, logits.gather(-1, theirs)).scatter(-1, theirs, logits.gather(-1, own))

    for name, router in source.named_modules():
        if name.endswith("router.classifier"):
            router.register_forward_hook(lambda _, __, y, name=name: chosen.update({name: y.argmax(-1, keepdim=True)}))
            loaded.get_submodule(name).register_forward_hook(lambda _, __, y, name=name: swap_in_choice(name, y))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in ARCHITECTURES]
)
def test_converts_reloads_and_agrees_with_float(name, tmp_path):
    loaded, source, report = round_trip(name, tmp_path)
    if name == "switch_transformers":
        route_as_in(source, loaded)
    expected = output(source)
    assert 0 < error(output(loaded), expected) < MOST_ERROR * (DEEPER.get(name, 8) / 8) ** 0.5
    assert float_share(report, excused=STAY_FLOAT.get(name)) <= MOST_FLOAT
    assert name not in STAY_FLOAT or float_share(report) > MOST_FLOAT, "it is no longer an exception"
