"""The writer, the reader and the decoder, against the `gguf` package's own reader and encoders."""

import gguf
import gguf_models
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValue, GGUFValueType

from hfquant.checkpoint.reader import Stored
from hfquant.errors import HfquantError, InputError
from hfquant.source.client import Client
from hfquant.targets.gguf.file import decode
from hfquant.targets.gguf.file.describe import describe
from hfquant.targets.gguf.file.reader import read_gguf
from hfquant.targets.gguf.file.writer import GgufWriter, data_bytes, header_bytes

METADATA = {
    "general.architecture": GGUFValue("llama", GGUFValueType.STRING),
    "count": GGUFValue(7, GGUFValueType.UINT16),
    "flag": GGUFValue(True, GGUFValueType.BOOL),
    "words": GGUFValue(["é", "你好", ""], GGUFValueType.ARRAY),
    "scores": GGUFValue([0.5, -2.0], GGUFValueType.ARRAY),
    "wide": GGUFValue([1, 2**40], GGUFValueType.ARRAY, GGUFValueType.UINT64),
    "table": GGUFValue(b"\x00\xff\x07", GGUFValueType.ARRAY),
}
SLOTS = {"vector": ((5,), Type.F32), "codes": ((3, 64), Type.Q4_0), "halves": ((3, 7), Type.BF16)}


def data():
    return {
        "vector": torch.randn(5),
        "codes": torch.randint(256, (3, 36), dtype=torch.uint8),
        "halves": torch.randn(7, 3).bfloat16().T,
    }


@pytest.mark.parametrize("order", [("vector", "codes", "halves"), ("halves", "vector", "codes")])
def test_tensors_may_come_in_any_order(order, tmp_path):
    path, tensors = tmp_path / "file.gguf", data()
    writer = GgufWriter(path, METADATA, SLOTS)
    for name in order:
        writer.write(name, tensors[name])
    writer.finish()

    assert path.stat().st_size == header_bytes(METADATA, SLOTS) + data_bytes(SLOTS)
    reference = gguf.GGUFReader(path)
    assert {t.name: (tuple(t.shape[::-1]), t.tensor_type) for t in reference.tensors} == SLOTS
    for tensor in reference.tensors:
        assert tensor.data.tobytes() == tensors[tensor.name].contiguous().view(torch.uint8).numpy().tobytes()
    for key, entry in read_gguf(path).metadata.items():
        given = METADATA[key].value
        assert entry.value == reference.fields[key].contents() == (list(given) if isinstance(given, bytes) else given)


def test_misuse_of_the_writer_is_an_error(tmp_path):
    writer = GgufWriter(tmp_path / "file.gguf", METADATA, SLOTS)
    with pytest.raises(HfquantError, match=r"10 bytes.*20"):
        writer.write("vector", torch.zeros(5).half())
    writer.write("vector", torch.zeros(5))
    for name in ("vector", "stranger"):
        with pytest.raises(HfquantError, match="twice, or has no place"):
            writer.write(name, torch.zeros(5))
    with pytest.raises(HfquantError, match="lacks codes, halves"):
        writer.finish()


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "xlm-roberta"])
def test_decoding_undoes_every_move(family, tmp_path, monkeypatch):
    """The file is made from other weights, as after folding scales, so nothing may come from the source by mistake."""
    monkeypatch.setattr(decode, "VALUES_AT_ONCE", 1000)
    gguf_models.save(tmp_path, family, attention_bias=family == "llama")
    source, changed = gguf_models.float_weights(tmp_path), gguf_models.float_weights(tmp_path)
    changed.tensors = {key: Stored.of(2 * stored.load()) for key, stored in source.tensors.items()}
    layout = describe(source, Client(tmp_path), "tiny")
    decoded = decode.decoded_weights(gguf_models.write_float(tmp_path / "file.gguf", layout, changed), layout, source)

    assert decoded.keys() == source.tensors.keys()
    for key, stored in decoded.items():
        expected = (source if key.startswith("pooler.") else changed).tensors[key].load().clone()
        if family == "xlm-roberta" and "position" in key:
            expected[:2] = source.tensors[key].load()[:2]
        assert stored.shape == expected.shape
        # Adding Gemma's 1 and taking it off again costs one float32 rounding of a value below 4.
        torch.testing.assert_close(stored.load(), expected, rtol=0, atol=2**-23)
        assert torch.equal(stored.read(slice(3, 40)), stored.load()[3:40])


def test_quantized_tensors_are_decoded(tmp_path):
    gguf_models.save(tmp_path, "llama")
    source = gguf_models.float_weights(tmp_path)
    layout = describe(source, Client(tmp_path), "tiny")
    slots = {tensor.name: (tensor.shape, Type.F32 if tensor.float32 else Type.Q4_0) for tensor in layout.tensors}
    writer = GgufWriter(tmp_path / "file.gguf", layout.metadata, slots)
    for tensor in layout.tensors:
        raw = gguf.quantize(tensor.read(source.tensors).numpy(), slots[tensor.name][1])
        writer.write(tensor.name, torch.from_numpy(raw))
    writer.finish()

    for key, stored in decode.decoded_weights(tmp_path / "file.gguf", layout, source).items():
        kind = Type.Q4_0 if len(stored.shape) == 2 else Type.F32
        expected = gguf.dequantize(gguf.quantize(source.tensors[key].load().numpy(), kind), kind)
        np.testing.assert_array_equal(stored.load(), expected)


def test_decoding_another_model_s_file_is_an_error(tmp_path):
    gguf_models.save(tmp_path, "llama")
    source = gguf_models.float_weights(tmp_path)
    GgufWriter(tmp_path / "other.gguf", METADATA, SLOTS)
    with pytest.raises(InputError, match="does not hold token_embd"):
        decode.decoded_weights(tmp_path / "other.gguf", describe(source, Client(tmp_path), "tiny"), source)
