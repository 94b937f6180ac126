"""Factors a damped Hessian as R R^T, with R upper triangular, in one more copy's memory."""

import torch
from torch import Tensor

PANEL = 256  # columns that are factored at a time. Nearly all of the work is then one matrix product for each panel
# float32 loses about 1e-7 of the largest eigenvalue, which can be the whole trace. The damping must be well above that.
LEAST_FLOAT32_DAMPING = 1e-6  # for each column


def damped_factor(
    hessian: Tensor, damping: float | Tensor, order: Tensor | None = None, excess: Tensor | None = None
) -> Tensor:
    """Returns R, where R R^T = ((hessian + diag(excess)) / hessian's mean diagonal + diag(damping))[order][:, order].

    A Hessian from integer products is noisy. If that leaves the sum indefinite, the damping is doubled until it is not.
    """
    damping = torch.as_tensor(damping, dtype=torch.float64, device=hessian.device).expand(len(hessian))
    damping = damping if order is None else damping[order]
    dtype = torch.float32 if damping.min() >= LEAST_FLOAT32_DAMPING * len(hessian) else torch.float64
    size = hessian.diagonal().double().mean().clamp(min=1e-300)
    factor = torch.empty_like(hessian, dtype=dtype, memory_format=torch.contiguous_format)
    while True:
        for first in range(0, len(hessian), PANEL):
            rows = slice(first, first + PANEL)
            band = hessian[rows, first:] if order is None else hessian[order[rows]].index_select(1, order[first:])
            factor[rows, first:] = band.double() / size
        factor.diagonal().add_(damping)
        if excess is not None:
            factor.diagonal().add_((excess if order is None else excess[order]).double() / size)
        if _factor_in_place(factor):
            return factor.triu_()
        if not 0 < damping.min() < len(hessian):
            raise ArithmeticError("The Hessian is not a mean of squares.")
        damping = 2 * damping


def _factor_in_place(a: Tensor) -> bool:
    """Overwrites the upper triangle with R, from the last columns back. Returns whether `a` is positive definite."""
    for end in range(len(a), 0, -PANEL):
        first = max(0, end - PANEL)
        panel = torch.addmm(a[:end, first:end], a[:end, end:], a[first:end, end:].T, alpha=-1)
        corner = panel[first:].triu()
        # The Cholesky factor of the flipped matrix, flipped back, is upper triangular.
        lower, failure = torch.linalg.cholesky_ex((corner + corner.triu(1).T).flip(0, 1))
        if failure:
            return False
        a[first:end, first:end] = upper = lower.flip(0, 1)
        a[:first, first:end] = torch.linalg.solve_triangular(upper.T, panel[:first], upper=False, left=False)
    return True
