"""Sweeps over the blocks that GPTQ has rounded: passes of block coordinate descent.

GPTQ rounds a block as if the later ones could take any value. Once they are rounded too, the block's best value given
all the others is

    target = q[b] + ((w - q) @ H[:, b]) @ inverse(H[b, b])

So each block is rounded again towards that, and a row keeps the new values only if they cost less.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from hfquant.methods.gptq import LAZY_COLUMNS, Gptq, RoundBlock

SWEEPS = 2  # the first takes 2% to 5% off a layer's error, the second 1%, and a third would take half that


class _Batch(NamedTuple):
    """A lazy batch of GPTQ's blocks."""

    first: int  # block, in GPTQ's order
    hessian: Tensor  # [its columns, its columns], damped
    factors: Tensor  # [its blocks, width, width]: each U, where U^T U = inverse(H[b, b])


@dataclass(frozen=True)
class SweptGptq:
    """GPTQ, and then `sweeps` passes. Like `Gptq`, it is prepared once for any number of rows."""

    gptq: Gptq
    sweeps: int = 0

    @property
    def order(self) -> Tensor:
        return self.gptq.order

    def round(self, rows: Tensor, round_block: RoundBlock, records: Sequence[Tensor]) -> None:
        """`records` are the tensors of [rows, blocks, ...] that `round_block` writes to. A sweep may restore them."""
        gptq, width = self.gptq, self.gptq.width
        if not self.sweeps:
            return gptq.round(rows, round_block)
        numbers = (self.order[::width] // width).tolist()
        places = {number: place for place, number in enumerate(numbers)}
        # q and (w - q) @ R, as [blocks, width, rows] in GPTQ's order
        rounded, residual = gptq.feedback.new_empty(2, len(numbers), width, len(rows))

        def round_first(number: int, values: Tensor, factor: Tensor) -> Tensor:
            rounded[place := places[number]] = (found := round_block(number, values, factor)).T
            residual[place] = self._roots[place].T @ (values.T - rounded[place])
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
            rounded[place] += move.mul_(gains)
            return move

        gptq.round(rows, round_first)
        for first, hessian, factors in self._batches * self.sweeps:
            band, later = self._band(first), residual[first:].flatten(0, 1)
            gradients = band @ later
            moves = torch.empty_like(gradients)
            for i, factor in enumerate(factors):
                block, earlier = slice(i * width, (i + 1) * width), slice(i * width)
                gradient = gradients[block] - hessian[block, earlier] @ moves[earlier]
                moves[block] = round_again(first + i, gradient, hessian[block, block], factor)
            later.addmm_(band.T, moves, alpha=-1)

    @cached_property
    def _roots(self) -> Tensor:
        """Each R[b, b]."""
        return _inverse(self.gptq.inverses)

    @cached_property
    def _batches(self) -> list[_Batch]:
        width, batches = self.gptq.width, []
        for first in range(0, len(self._roots), max(1, LAZY_COLUMNS // width)):
            hessian = (band := self._band(first)) @ band.T
            corners = hessian.view(-1, width, len(band) // width, width).diagonal(0, 0, 2).permute(2, 0, 1)
            roots = torch.linalg.cholesky(corners.double().flip(1, 2)).flip(1, 2)  # upper triangular
            batches.append(_Batch(first, hessian, _inverse(roots).to(band)))
        return batches

    def _band(self, first: int) -> Tensor:
        """Returns a lazy batch's rows of R, from the diagonal on. All of them would be another copy of the Hessian."""
        width = self.gptq.width
        band = self.gptq.feedback[first * width :, first * width :][: max(1, LAZY_COLUMNS // width) * width]
        return (band.unflatten(1, (-1, width)).transpose(0, 1) @ self._roots[first:]).transpose(0, 1).flatten(1)


def _inverse(upper: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(upper, torch.eye(upper.shape[-1]).to(upper), upper=True)
