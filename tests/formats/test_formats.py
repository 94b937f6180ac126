"""Every format, crossed with every property and with the kernel that serves it."""

import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from matrices import RECIPES, encode, normal
from scipy.linalg import hadamard
from tiny import error

from hfquant import kernels
from hfquant.checkpoint.manifest import Manifest
from hfquant.errors import CheckpointError
from hfquant.formats.base import split_columns
from hfquant.formats.bits import pack_bits, unpack_bits
from hfquant.formats.rotated import RotatedFormat, rotate
from hfquant.kernels.base import Kernel
from hfquant.methods.gptq import Gptq
from hfquant.methods.kmeans import kmeans, nearest

every_format = pytest.mark.parametrize("name", RECIPES)


def error_bounds(name, weight):
    """The least and the greatest RMS error that theory allows a format on standard normal weights."""

    def near(squared_error):  # 10% for what the formulas leave out: bfloat16 scales, column scales, the scale search
        return 0.9 * squared_error**0.5, 1.1 * squared_error**0.5

    def uniform(steps):  # the error of rounding is uniform over a step, so its variance is step^2 / 12
        return near(float(steps.square().mean()) / 12)

    def vector_quantizer(centroids):
        # For pairs of weights. No code of R bits a weight beats Shannon's 2^-2R. Zador's formula, which a good codebook
        # approaches from below, is 8 pi G / centroids, with G = 5 / (36 sqrt(3)) for hexagonal cells.
        return (1 / centroids) ** 0.5, (8 * math.pi * 5 / (36 * 3**0.5) / centroids) ** 0.5

    peaks, runs = weight.abs().amax(1), split_columns(weight, 32)
    pair_sums = split_columns(weight, 2).sum(2).abs().amax(1)
    return {
        "row-int8": uniform(peaks / 127),
        # A rotated normal row is still normal. Each run's norm must also stay within 256, less 3 for rounding.
        "int8": uniform(torch.maximum(peaks / 127, runs.norm(dim=2).amax(1) / 253)),
        "int8-static": uniform(torch.maximum(peaks, pair_sums) / 127),
        # Shannon's bound at 4 + 16/32 bits, and the grid that clips nothing, which a search among 16 must beat.
        "int4-uniform": (
            2**-4.5,
            float(torch.maximum(runs.amax(2) / 7, runs.amin(2) / -8).square().mean() / 12) ** 0.5,
        ),
        # e4m3 has a step of 1/8 for a mantissa m in [1, 2), and E[1 / m^2] = 3 / (8 ln 2) if log m is uniform.
        # The best of 24 scales is 1.95 deviations below the mean, and a row's squared error varies by 1.65 / sqrt(n).
        "fp8": near((1 / 8) ** 2 / 12 * 3 / (8 * math.log(2)) * (1 - 3.2 / weight.shape[1] ** 0.5)),
        # Shannon's bound at 4 + 4/32 bits, and the best single grid of 16 levels (Max, 1960), which 16 grids must beat.
        "int4": (2**-4.125, 0.009497**0.5),
        "pq": vector_quantizer(64),
        "pq-additive": vector_quantizer(256),
        "pq-plain": vector_quantizer(61),
        "trellis": vector_quantizer(64),  # test_trellis.py holds it to more, on longer rows
    }[name]


def activation_noise(matrix, x):
    """[tokens, rows]: the standard deviation that a kernel adds by rounding inputs that the reference leaves float.

    Only rotated formats' kernels do that. Each group of 64 rotated inputs takes the finest step that keeps its codes
    within 63 and the norm of each run within 125, and adds a variance of step^2 / 12 * |the group's weights|^2.
    """
    if not isinstance(matrix.format, RotatedFormat):
        return torch.zeros(len(x), matrix.rows)
    groups = split_columns(rotate(x * matrix.parts["column_scale"]), 64)
    steps = torch.maximum(groups.abs().amax(2) / 63, split_columns(groups, 32).norm(dim=3).amax(2) / 125)
    weights = matrix.format.integers(matrix.parts, matrix.columns) * matrix.parts["scale"][:, None]
    return (steps.square() / 12 @ split_columns(weights, 64).square().sum(2).T).sqrt()


def float32_error(matrix, x, bias):
    """[tokens, rows]: a float32 sum of n terms is off by at most n * eps / 2 * sum |term|, and two are compared.

    Cauchy-Schwarz bounds that sum in any basis. 16 more operations cover the rotation and the scales.
    """
    terms = x.norm(dim=1, keepdim=True) * matrix.decode().norm(dim=1) + bias.abs()
    return (matrix.columns + 16) * torch.finfo(torch.float32).eps * terms


@every_format
def test_decodes_as_close_to_the_weights_as_theory_says(name):
    weight = normal(96, 192)
    matrix = encode(name, weight)
    assert matrix.format.name == name
    least, greatest = error_bounds(name, weight)
    assert least < error(matrix.decode(), weight) < greatest


@pytest.mark.parametrize("name", ["int8", "int4", "pq", "pq-additive", "trellis"])
def test_rounding_the_activations_adds_no_more_noise_than_theory_says(name):
    matrix, x = encode(name, normal(96, 192)), normal(64, 192, seed=1)
    deviations = (kernels.bind(matrix).linear(x) - Kernel(matrix, None).linear(x)) / activation_noise(matrix, x)
    assert deviations.square().mean().sqrt() < 1.05  # the RMS of 6,144 unit deviations is 1 to within about 1%


@every_format
@settings(max_examples=12)
@given(rows=st.integers(1, 40), columns=st.integers(1, 200), tokens=st.integers(0, 40))
def test_any_shape_keeps_its_layout_and_its_kernel_follows_the_reference(name, rows, columns, tokens):
    matrix, bias, x = encode(name, normal(rows, columns)), normal(rows), normal(tokens, columns, seed=1)
    assert {key: (part.shape, part.dtype) for key, part in matrix.parts.items()} == {
        key: (slot.shape, slot.dtype) for key, slot in matrix.format.layout(rows, columns).items()
    }
    assert matrix.fault() is None
    kernel, reference, ids = kernels.bind(matrix, bias), Kernel(matrix, bias), torch.tensor([[rows - 1, 0]])
    assert torch.allclose(kernel.lookup(ids), matrix.decode()[ids], atol=1e-5)
    # A sum of uniform errors is sub-Gaussian, so it passes six standard deviations less than once in 3e7.
    tolerance = 6 * activation_noise(matrix, x) + float32_error(matrix, x, bias)
    assert ((kernel.linear(x) - reference.linear(x)).abs() <= tolerance).all()


@every_format
@settings(max_examples=12)
@given(rows=st.slices(50) | st.lists(st.integers(-50, 49), max_size=40))
def test_any_rows_decode_as_they_do_in_the_whole_matrix(name, rows):
    matrix = encode(name, normal(50, 70))
    rows = torch.tensor(rows, dtype=torch.int64) if isinstance(rows, list) else rows
    assume(not isinstance(rows, slice) or (rows.step or 1) > 0)
    assume(len(expected := matrix.decode()[rows]))
    assert torch.allclose(matrix.take(rows).decode(), expected, atol=1e-6)


@every_format
@pytest.mark.parametrize(
    "weight", [torch.zeros(9, 70), torch.full((9, 70), 0.3), normal(9, 70) * 1e25, normal(9, 70) * 1e-20]
)
def test_zeros_constants_and_extremes_stay_finite(name, weight):
    matrix = encode(name, weight)
    assert matrix.fault() is None
    assert (matrix.decode().double() - weight).norm() <= 0.3 * weight.double().norm() + 1e-20


@every_format
@pytest.mark.parametrize("tokens", [2, 3, 40])
def test_a_row_depends_on_no_other(name, tokens):
    kernel, x = kernels.bind(encode(name, normal(20, 130))), normal(tokens, 130)
    clean = kernel.linear(x)
    for value in (torch.nan, 1e30, 0.0):
        changed = x.clone()
        changed[1, 5 if value else slice(None)] = value
        y = kernel.linear(changed)
        assert torch.equal(y[0], clean[0]) and torch.equal(y[2:], clean[2:])
        assert y[1].isnan().all() if value != value else y[1].isfinite().all()
    assert not y[1].any()


@pytest.mark.parametrize("name", ["int4", "pq", "pq-additive", "trellis", "int4-uniform"])
def test_gptq_beats_plain_rounding_on_correlated_inputs(name):
    weight, mixing = normal(64, 128), normal(128, 128, seed=1) * torch.logspace(0, -2, 128)[:, None]
    seen, unseen = (normal(1000, 128, seed=seed) @ mixing for seed in (2, 3))
    plain, with_gptq = (error(unseen @ encode(name, weight, x).decode().T, unseen @ weight.T) for x in (None, seen))
    assert with_gptq < 0.7 * plain


def test_gptq_by_columns_equals_gptq_by_blocks_of_one():
    rows, inputs = normal(20, 300) * 4, normal(400, 300, seed=1) @ normal(300, 300, seed=2)
    gptq, by_block, by_column = Gptq.prepare(inputs.T @ inputs, 1, 0.1), {}, {}
    gptq.round(rows, lambda i, values, factor: by_block.setdefault(i, values.round()))
    gptq.round_columns(rows, lambda i, values: by_column.setdefault(i, values.round()))
    assert list(by_block) == list(by_column) and all(torch.equal(by_block[i][:, 0], by_column[i]) for i in by_block)


def test_activation_outliers_cost_little():
    weight, x = normal(64, 512), normal(40, 512)
    x[:, 7], weight[:, 7] = 100, 0
    naive = (x / (100 / 127)).round() * (100 / 127)
    assert (
        error(kernels.bind(encode("int8", weight)).linear(x), x @ weight.T) < error(naive @ weight.T, x @ weight.T) / 3
    )


@pytest.mark.parametrize("kind", ["e4m3", "e5m2"])
def test_the_cpu_kernel_reads_every_finite_fp8_code_as_torch_does(kind):
    matrix = encode("fp8", torch.ones(256, 1), kind=kind)
    matrix.parts["codes"][:, 0], matrix.parts["scale"][:] = torch.arange(256), 1
    expected, kernel = matrix.decode()[:, 0] * 448, kernels.bind(matrix)
    finite = expected.isfinite()
    assert kernel.name != "torch" and torch.equal(kernel.linear(torch.tensor([448.0]))[finite], expected[finite])


def test_wrong_inputs_never_reach_c():
    matrix = encode("int8", normal(8, 64))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        kernels.bind(matrix).linear(normal(2, 63))
    for bad in (-1, 8):
        with pytest.raises(IndexError):
            kernels.bind(matrix).lookup(torch.tensor([bad]))
    matrix.parts["scale"] = matrix.parts["scale"][:4]
    with pytest.raises(RuntimeError, match="scale"):
        kernels.bind(matrix)


def test_codes_out_of_range_are_faults():
    matrix = encode("pq", normal(8, 64), centroids=40)
    matrix.parts["outlier_columns"][0] = 64
    assert "outside its row" in matrix.fault()
    matrix.parts["outlier_columns"][0], matrix.parts["codes"][0] = 0, 255
    assert "beyond its 40 centroids" in matrix.fault()


def test_the_rotation_is_sylvesters():
    x = (normal(3, 70) * 1000).round()  # sums of whole eighths are exact in float32, in whatever order BLAS adds them
    assert torch.equal(rotate(x), torch.cat([x[:, :64] @ torch.tensor(hadamard(64) / 8).float(), x[:, 64:]], 1))


@given(bits=st.integers(1, 16), data=st.data())
def test_bits_are_packed_low_first(bits, data):
    values = data.draw(st.lists(st.integers(0, 2**bits - 1), min_size=1, max_size=20))
    packed = pack_bits(torch.tensor([values]), bits)
    assert int.from_bytes(bytes(packed[0].tolist()), "little") == sum(v << i * bits for i, v in enumerate(values))
    assert unpack_bits(packed, bits, len(values)).tolist() == [values]


@given(points=st.integers(1, 60), distinct=st.integers(1, 8), count=st.integers(8, 40))
def test_kmeans_with_more_centroids_than_distinct_points_is_exact(points, distinct, count):
    x = normal(distinct, 3)[torch.arange(points) % distinct]
    centroids = kmeans(x, count, 10, seed=0)
    assert centroids.shape == (count, 3) and torch.allclose(centroids[nearest(x, centroids)], x)


def test_kmeans_reaches_the_known_optimum_for_a_normal_distribution():
    x = normal(20_000, 1)
    centroids = kmeans(x, 8, 100, seed=0)
    assert float((centroids[nearest(x, centroids)] - x).square().mean()) == pytest.approx(
        0.03454, rel=0.12
    )  # Max, 1960


JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


@given(
    name=st.sampled_from(list(RECIPES)),
    key=st.sampled_from(["shape", "axes", "block", "centroids", "taps", "group", "bits"]),
    value=JSON,
)
@settings(max_examples=300)
def test_a_manifest_either_raises_or_has_a_sound_layout(name, key, value):
    entry = {"shape": [8, 64], "axes": "out_in", "format": {"name": name}}
    (entry if key in entry else entry["format"])[key] = value
    try:
        manifest = Manifest.parse(
            {"quant_method": "hfquant", "format_version": 1, "weights": {"w": entry}, "tensors": []}
        )
    except CheckpointError as refusal:
        assert "weights.w" in str(refusal)
    else:
        assert all(slot.nbytes > 0 for slot in manifest.slots().values())
        assert Manifest.parse(manifest.dump()) == manifest
