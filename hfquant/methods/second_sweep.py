"""A second sweep over the blocks that GPTQ has rounded: one pass of block coordinate descent.

GPTQ rounds a block as if the later ones could take any value. Once they are rounded too, the block's best value given
all the others is

    target = q[b] + ((w - q) @ H[:, b]) @ inverse(H[b, b])

So each block is rounded again towards that, and a row keeps the new values only if they cost less.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hfquant.methods.gptq import LAZY_COLUMNS, Gptq, RoundBlock


def round_twice(gptq: Gptq, rows: Tensor, round_block: RoundBlock, records: Sequence[Tensor]) -> None:
    """Does `gptq.round` and then the second sweep.

    `records` are the tensors of [rows, blocks, ...] that `round_block` writes to. A row that gains nothing is restored.
    """
    width, roots = gptq.width, _inverse(gptq.inverses)  # each R[b, b]
    numbers = (gptq.order[::width] // width).tolist()
    places = {number: place for place, number in enumerate(numbers)}
    # q and (w - q) @ R, as [blocks, width, rows] in GPTQ's order
    rounded, residual = gptq.feedback.new_empty(2, len(numbers), width, len(rows))

    def round_first(number: int, values: Tensor, factor: Tensor) -> Tensor:
        rounded[place := places[number]] = (found := round_block(number, values, factor)).T
        residual[place] = roots[place].T @ (values.T - rounded[place])
        return found

    def round_again(place: int, gradient: Tensor, hessian: Tensor, factor: Tensor) -> Tensor:
        """Returns how far the block's values have moved, as [width, rows]."""
        number, target = numbers[place], rounded[place] + factor.T @ (factor @ gradient)
        before = [record[:, number].clone() for record in records]
        move = round_block(number, target.T, factor).T.to(target) - rounded[place]
        gains = (move * (2 * gradient - hessian @ move)).sum(0) > 0
        for record, old in zip(records, before, strict=True):
            by_row = gains.to(old.device).view(-1, *[1] * (old.ndim - 1))
            record[:, number] = torch.where(by_row, record[:, number], old)
        return move * gains

    gptq.round(rows, round_first)
    step = max(1, LAZY_COLUMNS // width)
    for first in range(0, len(numbers), step):
        # This lazy batch's rows of R, from the diagonal on
        band = gptq.feedback[first * width : (first + step) * width, first * width :].unflatten(1, (-1, width))
        band = (band.transpose(0, 1) @ roots[first:]).transpose(0, 1).flatten(1)
        later = residual[first:].flatten(0, 1)
        hessian, gradients = band @ band.T, band @ later
        moves = torch.empty_like(gradients)
        for start in range(0, len(band), width):
            block = slice(start, start + width)
            gradient = gradients[block] - hessian[block, :start] @ moves[:start]
            root = torch.linalg.cholesky(hessian[block, block].double().flip(0, 1)).flip(0, 1)  # upper triangular
            moves[block] = round_again(first + start // width, gradient, hessian[block, block], _inverse(root).to(band))
        later.addmm_(band.T, moves, alpha=-1)


def _inverse(upper: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(upper, torch.eye(upper.shape[-1]).to(upper), upper=True)
