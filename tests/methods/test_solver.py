"""The arithmetic under GPTQ, against plain float64: the factor, the solver, the search among grids, and int8 sums."""

import pytest
import tiny
import torch
from matrices import normal

from hfquant.formats.ggml import GGML_FORMATS
from hfquant.formats.rotated import RUN, RUN_NORM, rotate
from hfquant.methods import cholesky, grid_search
from hfquant.methods.calibration import products
from hfquant.methods.calibration.stand_in import rows_in_int8
from hfquant.methods.gptq import Gptq
from hfquant.methods.grid_search import GridSearch


def hessian_of(columns, seed=0):
    x = normal(2 * columns, columns, seed=seed) @ normal(columns, columns, seed=seed + 1)
    return x.T @ x


@pytest.mark.parametrize("columns", [1, 255, 600])
def test_the_factor_is_upper_triangular_and_gives_the_sorted_damped_hessian(columns):
    hessian, order = hessian_of(columns), torch.randperm(columns)
    factor = cholesky.damped_factor(hessian, 0.1, order).double()
    expected = hessian.double()[order][:, order] / hessian.diagonal().mean() + 0.1 * torch.eye(columns)
    assert torch.equal(factor, factor.triu()) and tiny.error(factor @ factor.T, expected) < 1e-5


def test_noise_that_makes_a_hessian_indefinite_is_damped_away():
    factor = cholesky.damped_factor(hessian := torch.tensor([[1, 1.3], [1.3, 1]]), 0.1)
    assert torch.allclose(factor @ factor.T, hessian + 0.4 * torch.eye(2))


@pytest.mark.parametrize("width", [1, 4, 32])
def test_the_solver_gives_the_targets_of_the_papers_algorithm(width):
    """The reference is Frantar et al.'s: it inverts the Hessian, and moves all later columns after each block."""
    hessian, rows, seen = hessian_of(320), normal(7, 320), []
    gptq = Gptq.prepare(hessian, width, 0.1)
    gptq.round(rows, lambda _, values, factor: seen.append(values.clone()) or values.round())
    damped = hessian.double()[gptq.order][:, gptq.order] / hessian.diagonal().mean() + 0.1 * torch.eye(320)
    upper, pending = torch.linalg.cholesky(damped.inverse(), upper=True), rows.double()[:, gptq.order]
    for start, values in zip(range(0, 320, width), seen, strict=True):
        block, later = slice(start, start + width), slice(start + width, None)
        assert torch.allclose(values.double(), pending[:, block], atol=1e-3)
        pending[:, later] -= (pending[:, block] - values.round()) @ upper[block, block].inverse() @ upper[block, later]


@pytest.mark.parametrize("with_feedback", [False, True])
@pytest.mark.parametrize("kind", ["Q2_K", "Q8_0", "IQ4_NL", "learned"])
def test_the_search_in_c_finds_what_torch_finds(kind, with_feedback, monkeypatch):
    if kind == "learned":
        levels, grids = (12 * normal(16, 16)).round().sort().values, {}
        values = 10 * normal(203, 32, seed=1)
    else:
        levels, values = torch.tensor([GGML_FORMATS[kind].levels]), normal(203, GGML_FORMATS[kind].block, seed=1)
        grids = {"scale": (3 + normal(203, 16, seed=2) / 4) / levels.max(), "offset": normal(203, 16, seed=3) / 10}
        grids["scale"][:, 5] = 0
    factor = Gptq.prepare(hessian_of(values.shape[1]), values.shape[1], 0.1).inverses[0] if with_feedback else None
    found = GridSearch(levels)(values, factor, **grids)
    monkeypatch.setattr(grid_search, "backend", lambda: None)
    expected = GridSearch(levels)(values, factor, **grids)
    # float32's rounding tips a code about once in 10^4 values at 8 bits, and with it the rest of that row.
    assert ((found.codes == expected.codes).all(1) & (found.best == expected.best)).float().mean() > 0.97
    chosen = {name: grid.gather(1, found.best[:, None]) for name, grid in grids.items()}
    decoded = levels[found.best % len(levels)].gather(1, found.codes.long()) * chosen.get("scale", 1) + chosen.get(
        "offset", 0
    )
    assert torch.allclose(found.rounded, decoded.float(), atol=1e-5)


@pytest.mark.parametrize("columns", [1, 63, 64, 200])
@pytest.mark.parametrize("size", [0, 1e-20, 1, 1e25])
def test_a_stand_in_is_within_half_a_step_and_within_the_kernels_limits(columns, size):
    rows = normal(9, columns) * normal(9, columns, seed=1) ** 3 * size
    parts = rows_in_int8(rows).parts
    assert ((rotate(rows.double()) / parts["scale"][:, None] - parts["codes"]).abs() <= 0.501).all()
    assert all(run.float().norm(dim=1).max() <= RUN_NORM for run in parts["codes"].split(RUN, 1))


@pytest.mark.parametrize(("may_round", "bound"), [(False, 1e-5), (True, 0.04)])
def test_sums_of_products_equal_float64s(may_round, bound, monkeypatch):
    """In int8, an entry's noise is about 0.02 / sqrt(tokens) times its channels' norms."""
    monkeypatch.setattr(products, "GATHERED_TOKENS", 256)
    sizes, gains = normal(1, 600, seed=1).exp(), normal(700, 1, seed=2).abs()
    x, y = normal(700, 600) * sizes, normal(700, 300, seed=3)
    total = products.Products(may_round)
    for rows in (slice(100), slice(100, 650)):
        total.add(x[rows], y[rows], gains[rows])
    total.add(x[650:], None, gains[650:])
    total.finish()
    x, y = (x * gains).double(), (y * gains).double()
    y[650:] = 0
    assert torch.equal(total.square, total.square.T)
    for found, other in ((total.square, x), (total.cross, y)):
        noise = (found - other.T @ x) / other.norm(dim=0)[:, None] / x.norm(dim=0)
        assert noise.square().mean().sqrt() * 700**0.5 < bound
