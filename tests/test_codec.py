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
