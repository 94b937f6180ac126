"""The ggml formats, their packers and their method, against the gguf package."""

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hfquant.formats import Matrix
from hfquant.formats.ggml import GGML_FORMATS
from hfquant.methods.ggml import round_matrix
from hfquant.targets.gguf.file.blocks import pack

each_type = pytest.mark.parametrize("name", GGML_FORMATS)


def as_gguf_reads(matrix):
    return torch.from_numpy(gguf.dequantize(pack(matrix).numpy(), gguf.GGMLQuantizationType[matrix.format.name]))


@each_type
def test_any_parts_unpack_to_the_same_weights(name):
    format, parts = GGML_FORMATS[name], {}
    integers = format.block_scales or range(1, 2)
    for part, slot in format.layout(9, 768).items():
        if slot.dtype == torch.float32:
            parts[part] = torch.randn(slot.shape).half().float()
        else:
            allowed = range(len(format.levels)) if part == "codes" else integers
            parts[part] = torch.randint(allowed.start, allowed.stop, slot.shape).to(slot.dtype)
    matrix = Matrix(format, 9, 768, parts)
    assert pack(matrix).nbytes == format.nbytes(9, 768)
    assert (format.super_block, format.packed_bytes) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    assert torch.equal(as_gguf_reads(matrix), matrix.decode())


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_the_search_beats_ggmls_reference_encoder(name):
    weights, type = torch.randn(64, 256), gguf.GGMLQuantizationType[name]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weights.numpy(), type), type))
    assert (as_gguf_reads(round_matrix(name, weights)) - weights).norm() < (theirs - weights).norm()


@each_type
def test_gptq_lowers_the_output_error(name):
    """Inputs near a subspace of a quarter of the columns leave the other columns free to cancel most of each error."""
    inputs = torch.randn(2048, 128) @ torch.randn(128, 512) + torch.randn(2048, 512)
    weights = torch.randn(16, 512) / 50
    nearest, by_gptq = (as_gguf_reads(round_matrix(name, weights, h)) for h in (None, inputs.T @ inputs / len(inputs)))
    assert (inputs @ (by_gptq - weights).T).norm() < 0.8 * (inputs @ (nearest - weights).T).norm()


@given(
    name=st.sampled_from(list(GGML_FORMATS)),
    size=st.sampled_from([0.0, 1e-12, 1e-4, 1.0, 3e3]),
    shape=st.sampled_from(["normal", "positive", "negative", "constant", "spike", "zero block"]),
    calibrates=st.booleans(),
    seed=st.integers(0, 99),
)
def test_unusual_rows_stay_close(name, size, shape, calibrates, seed):
    """No value is further off than one step of a grid that spans the row, or than float16's smallest scale allows."""
    normal = torch.randn(3, 256, generator=torch.Generator().manual_seed(seed))
    rows = {"positive": normal.abs() + 5, "negative": -normal.abs() - 5, "constant": torch.ones(3, 256)}
    rows |= {"spike": normal.index_fill(1, torch.tensor(seed), 90), "zero block": normal * (torch.arange(256) >= 32)}
    weights, format = rows.get(shape, normal) * size, GGML_FORMATS[name]
    matrix = round_matrix(name, weights, torch.eye(256) if calibrates else None)
    assert torch.equal(as_gguf_reads(matrix), matrix.decode())
    levels = torch.tensor(format.levels)
    step = 2 * weights.abs().max() * levels.diff().max() / (levels[-1] - levels[0])
    assert (matrix.decode() - weights).abs().max() <= step + 2**-24 * levels.abs().max()
