"""The ggml formats, their packers and their method, against the gguf package."""

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hfquant.formats import Matrix
from hfquant.formats.ggml import GGML_FORMATS, CodebookFormat
from hfquant.methods import ggml_codebooks
from hfquant.methods.ggml import round_matrix
from hfquant.targets.gguf.file.blocks import pack

each_type = pytest.mark.parametrize("name", GGML_FORMATS)
CODEBOOKS = [name for name, format in GGML_FORMATS.items() if isinstance(format, CodebookFormat)]


def as_gguf_reads(matrix):
    return torch.from_numpy(gguf.dequantize(pack(matrix).numpy(), gguf.GGMLQuantizationType[matrix.format.name]))


def random_points(format, rows, columns):
    """Codes whose magnitudes are points of the codebook, with signs that the type can hold."""
    points, count = format.points, len(format.levels) // 2
    magnitudes = points[torch.randint(len(points), (rows * columns // points.shape[1],))].view(-1, 8)
    is_negative = torch.rand(magnitudes.shape) < 0.5
    if format.even_signs:
        is_negative[:, 7] = is_negative[:, :7].sum(1) % 2 == 1
    return torch.where(is_negative, count - 1 - magnitudes, count + magnitudes).view(rows, columns).to(torch.uint8)


@each_type
def test_any_parts_unpack_to_the_same_weights(name):
    format, parts = GGML_FORMATS[name], {}
    integers = format.block_scales or range(1, 2)
    for part, slot in format.layout(9, 768).items():
        if slot.dtype == torch.float32:
            parts[part] = torch.randn(slot.shape).half().float()
        else:
            allowed = torch.tensor(range(len(format.levels)) if part == "codes" else integers)
            parts[part] = allowed[torch.randint(len(allowed), slot.shape)].to(slot.dtype)
    if isinstance(format, CodebookFormat):
        parts |= {"codes": random_points(format, 9, 768), "scale": parts["scale"] / format.stored_scale}
    elif name == "MXFP4":
        parts["scale"] = torch.randint(-30, 30, parts["scale"].shape).exp2()
    matrix = Matrix(format, 9, 768, parts)
    assert pack(matrix).nbytes == format.nbytes(9, 768)
    assert (format.super_block, format.packed_bytes) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    assert torch.equal(as_gguf_reads(matrix), matrix.decode())


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"])
def test_the_search_beats_ggmls_reference_encoder(name):
    weights, type = torch.randn(64, 256), gguf.GGMLQuantizationType[name]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weights.numpy(), type), type))
    assert (as_gguf_reads(round_matrix(name, weights)) - weights).norm() < (theirs - weights).norm()


def test_two_rounds_of_candidates_come_close_to_an_exhaustive_search():
    """The reference tries 1,600 ranges for each block, from two steps too narrow to one too wide."""
    weights = torch.randn(512, 32)
    low, high = (end[:, None] for end in weights.aminmax(dim=1, keepdim=True))
    cuts = torch.cartesian_prod(*[torch.linspace(-0.5, 1, 40) / 15] * 2)
    start, step = low + (high - low) * cuts[:, :1], (high - low) * (1 - cuts.sum(1, keepdim=True)) / 15
    errors = ((weights[:, None] - start) / step).round().clamp(0, 15) * step + start - weights[:, None]
    found = (as_gguf_reads(round_matrix("Q4_1", weights)) - weights).square().sum()
    assert found < 1.03 * errors.square().sum(2).amin(1).sum()


@each_type
def test_gptq_lowers_the_output_error(name):
    """Inputs near a subspace of a quarter of the columns leave the other columns free to cancel most of each error."""
    inputs = torch.randn(2048, 128) @ torch.randn(128, 512) + torch.randn(2048, 512)
    weights = torch.randn(16, 512) / 50
    nearest, by_gptq = (as_gguf_reads(round_matrix(name, weights, h)) for h in (None, inputs.T @ inputs / len(inputs)))
    assert (inputs @ (by_gptq - weights).T).norm() < 0.8 * (inputs @ (nearest - weights).T).norm()


@given(
    name=st.sampled_from([name for name in GGML_FORMATS if name not in CODEBOOKS]),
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


@pytest.mark.parametrize("name", CODEBOOKS)
@pytest.mark.parametrize("size", [0.0, 1e-12, 1e-4, 1.0, 3e3])
def test_no_group_is_further_off_than_zero_would_be(name, size):
    """A codebook has no grid to bound one value by. Beside a spike, the others get the smallest point."""
    normal = torch.randn(2, 256, generator=torch.Generator().manual_seed(0))
    for rows in (normal, normal.abs() + 5, torch.ones(2, 256), normal.index_fill(1, torch.tensor(3), 90)):
        matrix = round_matrix(name, size * rows, torch.eye(256))
        assert torch.equal(as_gguf_reads(matrix), matrix.decode())
        assert (matrix.decode() - size * rows).norm() <= size * rows.norm() + 2**-24 * 62 * 512**0.5


@pytest.mark.parametrize("name", CODEBOOKS)
def test_the_codebook_search_in_c_finds_what_an_exhaustive_one_in_torch_does(name, monkeypatch):
    format, generator = GGML_FORMATS[name], torch.Generator().manual_seed(0)
    values, root = (torch.randn(rows, format.block, generator=generator) for rows in (300, format.block))
    scales = torch.linspace(0.7, 1.3, 8).expand(300, 8) / ggml_codebooks.SUITED_RMS[name]
    root = 0.2 * root.triu(1) + torch.eye(format.block)
    in_c = ggml_codebooks.search(format, values, scales, root)
    monkeypatch.setattr(ggml_codebooks, "backend", lambda: None)
    in_torch = ggml_codebooks.search(format, values, scales, root)
    # The C code keeps 13 bits of a cost, so one choice in some thousands may go to a point that is as good.
    assert (in_c[0] == in_torch[0]).all(1).float().mean() > 0.97 and (in_c[1] == in_torch[1]).float().mean() > 0.97
