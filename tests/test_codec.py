import numpy as np
import pytest
import torch
from matrices import normal
from sentence_transformers.util import quantize_embeddings

import hfquant
from hfquant.codec import PRECISIONS, fit_ranges

VECTORS = normal(200, 44).numpy()
CODEC = hfquant.EmbeddingCodec(fit_ranges(torch.from_numpy(VECTORS), 95))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_codes_are_those_of_sentence_transformers_whatever_the_batch(precision):
    codes, expected = CODEC.encode(VECTORS, precision), quantize_embeddings(VECTORS, precision, ranges=CODEC.ranges)
    assert codes.dtype == expected.dtype and np.array_equal(codes, expected)
    assert torch.equal(CODEC.encode(torch.from_numpy(VECTORS[7]), precision), torch.from_numpy(codes[7]))
    decoded = CODEC.decode(codes, precision)
    if "binary" in precision:
        assert np.array_equal(decoded, np.sign(VECTORS))
    else:
        assert np.allclose(decoded, VECTORS if precision == "float32" else VECTORS.clip(*CODEC.ranges), atol=0.02)


def test_large_values_saturate_and_mistakes_are_named():
    assert CODEC.encode(np.array([[1e38] * 44, [-np.inf] * 44]), "int8")[:, 0].tolist() == [127, -128]
    for call, message in (
        (lambda: CODEC.encode(VECTORS, "int4"), "Unknown precision"),
        (lambda: CODEC.encode(VECTORS.T, "int8"), "44 long"),
        (lambda: CODEC.encode(VECTORS * np.nan, "int8"), "NaN"),
        (lambda: CODEC.decode(CODEC.encode(VECTORS, "uint8"), "int8"), "not int8 codes"),
    ):
        with pytest.raises(hfquant.InputError, match=message):
            call()


def test_ranges_ship_with_embedding_models(converted, tmp_path):
    hfquant.from_pretrained(converted("bert", benchmark=True)).save_pretrained(tmp_path)
    for folder in (tmp_path, converted("vit")):  # the second had calibration data, and no benchmark
        assert hfquant.EmbeddingCodec.from_pretrained(folder).ranges.shape == (2, 64)
    with pytest.raises(hfquant.InputError, match="no embedding ranges"):
        hfquant.EmbeddingCodec.from_pretrained(converted("bert"))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_truncated_vector_has_the_first_values_of_the_whole_one(precision):
    whole = CODEC.decode(CODEC.encode(VECTORS, precision), precision)
    assert np.array_equal(CODEC.decode(CODEC.encode(VECTORS[:, :16], precision), precision), whole[:, :16])
    for width in (6, 13):  # as long as the binary codes, and no multiple of 8
        short = CODEC.truncated(width, normalized=False)
        assert np.array_equal(short.decode(short.encode(VECTORS[:, :width], precision), precision), whole[:, :width])


@pytest.mark.parametrize("offset", [0, 3])
def test_vectors_normalised_after_the_cut_are_refused_or_get_ranges_that_fit(offset):
    whole = torch.nn.functional.normalize(normal(500, 256) + offset * torch.linspace(-1, 1, 256))
    codec, short = hfquant.EmbeddingCodec(fit_ranges(whole, 100)), torch.nn.functional.normalize(whole[:, :64])
    for vectors in (short, short.bfloat16(), short[0]):
        with pytest.raises(hfquant.InputError, match=r"truncated\(64, normalized=True\)"):
            codec.encode(vectors, "int8")
    assert torch.equal(codec.encode(short, "binary"), codec.encode(whole[:, :64], "binary"))
    fitted = codec.truncated(64, normalized=True)
    codes = fitted.encode(short, "uint8")
    assert ((codes == 0) | (codes == 255)).float().mean() < 1e-3
    assert (fitted.decode(codes, "uint8") - short).norm(dim=1).mean() < 0.015


def test_mistakes_in_truncation_are_named():
    for call, message in (
        (lambda: CODEC.truncated(45, normalized=False), "1 to 44"),
        (lambda: CODEC.encode(VECTORS[:, :0], "int8"), "44 long"),
        (lambda: CODEC.decode(CODEC.encode(VECTORS, "binary"), "int8"), "binary ones"),
        (lambda: CODEC.decode(CODEC.encode(VECTORS, "int8"), "binary"), "6 long"),
    ):
        with pytest.raises(hfquant.InputError, match=message):
            call()
