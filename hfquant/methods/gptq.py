"""GPTQ (Frantar et al., 2022, arXiv:2210.17323), generalised to round a block of columns at a time.

Rounding a row w to q costs (w - q) H (w - q)^T in squared output error, where H = E[x^T x] is the Hessian of the
layer's inputs. GPTQ rounds the columns in turn, and moves those not yet rounded to cancel each error as far as H
allows. With U the upper Cholesky factor of H's inverse (U^T U = H^-1), rounding block b does:

    error = (w[b] - q[b]) @ inverse(U[b, b])
    w[later] -= error @ U[b, later]

and adds |error|^2 to the cost. The caller chooses q[b], so one solver serves uniform grids, learned grids and product
quantization.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from hfquant.layers.find import Weight
from hfquant.methods.base import Method

TIED_DAMPING = 1.0  # a tied head's rows are also looked up, and there GPTQ's compensation is only more error
LAZY_COLUMNS = 128  # GPTQ's lazy batch: the columns beyond it are updated once a batch, in one matrix product

# Takes a block's index b, its values [rows, width] and U[b, b] of [width, width], and returns the rounded values.
# It should minimise |(values - rounded) @ inverse(U[b, b])|^2.
RoundBlock = Callable[[int, Tensor, Tensor], Tensor]


class GptqMethod(Method[Tensor | None]):
    """The options of every method that rounds by GPTQ."""

    feedback: bool = True  # GPTQ's error feedback; False rounds to nearest, and needs no data
    damping: Annotated[float, Field(ge=1e-4, le=100)] = 0.1  # relative to the Hessian's mean diagonal
    correct_drift: bool = True  # see calibration/hessian.py; it costs a second forward pass, in float

    @property
    def observes(self) -> Literal["hessian"] | None:
        return "hessian" if self.feedback else None

    @property
    def corrects_drift(self) -> bool:
        return self.correct_drift

    def for_weight(self, weight: Weight) -> Method:
        if "embedding" not in weight.kinds:
            return self
        return self.model_copy(update={"damping": max(self.damping, TIED_DAMPING), "correct_drift": False})


@dataclass(frozen=True)
class Gptq:
    """A factored Hessian, ready to round any number of rows.

    It works in float64. A matrix product's last bits depend on its shape, and in float32 that is enough to flip a code,
    and with it the rest of the row. The codes would then depend on how many rows are rounded at once.
    """

    width: int  # columns in a block
    blocks: list[int]  # in act-order: the largest inputs first, while the most columns remain to absorb their errors
    factor: Tensor  # U, of [columns, columns], with its rows and columns in that order

    @classmethod
    def prepare(cls, hessian: Tensor, width: int, damping: float, act_order: bool = True) -> "Gptq":
        """Pads the Hessian to whole blocks, damps it, sorts it into act-order if asked, and factors it."""
        short = -len(hessian) % width
        hessian = torch.nn.functional.pad(hessian.double(), (0, short, 0, short))
        hessian /= hessian.diagonal().mean().clamp(min=1e-300)
        hessian.diagonal().add_(damping)
        blocks = hessian.diagonal().view(-1, width).sum(1).argsort(descending=True, stable=True).tolist()
        blocks = blocks if act_order else sorted(blocks)
        order = _columns(blocks, width, hessian.device)
        # Cholesky of the flipped H, flipped back, is an upper R with H = R R^T. Then U = R^-1, without inverting H.
        reverse = torch.linalg.cholesky(hessian[order][:, order].flip(0, 1)).flip(0, 1)
        identity = torch.eye(len(order), dtype=torch.float64, device=hessian.device)
        return cls(width, blocks, torch.linalg.solve_triangular(reverse, identity, upper=True))

    def round(self, rows: Tensor, round_block: RoundBlock) -> None:
        """Calls `round_block` on each block of [rows, columns] in turn. The callback records the codes."""
        width, factor = self.width, self.factor
        pending = rows.to(factor)[:, _columns(self.blocks, width, factor.device)]
        lazy = max(1, LAZY_COLUMNS // width) * width
        for first in range(0, len(factor), lazy):
            last = min(first + lazy, len(factor))
            batch = pending[:, first:last].contiguous()  # each block is overwritten by its `error` once rounded
            for start in range(first, last, width):
                block, diagonal = batch[:, start - first :][:, :width], factor[start:, start:][:width, :width]
                rounded = round_block(self.blocks[start // width], block, diagonal)
                block.copy_(torch.linalg.solve_triangular(diagonal, block - rounded, upper=True, left=False))
                batch[:, start - first + width :] -= block @ factor[start : start + width, start + width : last]
            pending[:, last:] -= batch @ factor[first:last, last:]

    def round_columns(self, rows: Tensor, round_column: Callable[[int, Tensor], Tensor]) -> None:
        """Does what `round` does for blocks of one column, but faster. The callback takes a column of [rows]."""
        factor, diagonal = self.factor, self.factor.diagonal().tolist()
        pending = rows.to(factor)[:, self.blocks].T.contiguous()  # each column is overwritten by its `error`
        for first in range(0, len(factor), LAZY_COLUMNS):
            last = min(first + LAZY_COLUMNS, len(factor))
            for i in range(first, last):
                column = torch.addmv(pending[i], pending[first:i].T, factor[first:i, i], alpha=-1)
                torch.div(column - round_column(self.blocks[i], column), diagonal[i], out=pending[i])
            pending[last:].addmm_(factor[first:last, last:].T, pending[first:last], alpha=-1)


def _columns(blocks: list[int], width: int, device: torch.device) -> Tensor:
    return (torch.tensor(blocks, device=device)[:, None] * width + torch.arange(width, device=device)).flatten()


def best_scale(target: Tensor, integers: Tensor, hessian: Tensor | None) -> Tensor:
    """Returns each row's least-squares s in target = s * integers, with errors weighted by any Hessian."""
    weighted = integers if hessian is None else integers @ hessian
    return (weighted * target).sum(1) / (weighted * integers).sum(1).clamp(min=1e-30)
