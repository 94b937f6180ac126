"""GPTQ (Frantar et al., 2022, arXiv:2210.17323), generalised to round a block of columns at a time.

Rounding a row w to q costs (w - q) H (w - q)^T in squared output error, where H = E[x^T x] is the Hessian of the
layer's inputs. GPTQ rounds the columns in turn, and moves those not yet rounded to cancel each error as far as H
allows. With H = R R^T and R upper triangular, the cost is |(w - q) R|^2. So block b should come as close as it can to

    target = w[b] + (w - q)[earlier] @ R[earlier, b] @ inverse(R[b, b])

and adds |(target - q[b]) @ R[b, b]|^2 to the cost. This is LDLQ's form (Chee et al., 2023), which inverts only the
small blocks. The caller chooses q[b], so one solver serves uniform grids, learned grids and product quantization.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from hfquant.layers.find import Weight
from hfquant.methods.base import Method
from hfquant.methods.cholesky import damped_factor

DAMPING = 0.1
TIED_DAMPING = 1.0  # a tied head's rows are also looked up, and there GPTQ's compensation is only more error
# A Hessian from few tokens shows unused directions that other text uses, and GPTQ would move the errors into them.
# So the damping grows by this times columns / tokens.
DAMPING_PER_COLUMN = 2.0
LEAST_TYPICAL = 1 / 16  # of the mean diagonal. Where most channels are dead, the median says nothing of the others
LAZY_COLUMNS = 128  # GPTQ's lazy batch: one matrix product brings it the errors of all earlier batches

# Takes a block's index b, its values [rows, width] and U = inverse(R[b, b]), and returns the rounded values.
# It should minimise |(values - rounded) @ inverse(U)|^2.
RoundBlock = Callable[[int, Tensor, Tensor], Tensor]
# Act-order takes the largest inputs first, while the most columns remain to absorb their errors. It can sort whole
# blocks, or the columns inside each as well.
ActOrder = Literal["blocks", "columns"] | None


class GptqMethod(Method[Tensor | None]):
    """The options of every method that rounds by GPTQ."""

    feedback: bool = True  # GPTQ's error feedback; False rounds to nearest, and needs no data
    damping: Annotated[float, Field(ge=1e-4, le=100)] = DAMPING  # a share of the Hessian's diagonal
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

    def for_sample(self, columns_per_token: float) -> Method:
        return self.model_copy(update={"damping": self.damping + damping_for_sample(columns_per_token)})


def damping_for_sample(columns_per_token: float) -> float:
    """Returns the further damping that a Hessian from so few tokens needs."""
    return DAMPING_PER_COLUMN * min(columns_per_token, 1)


def damping_units(diagonal: Tensor) -> Tensor:
    """Returns what each column's damping is a share of, for a Hessian of inputs that have not been rotated.

    A few channels can hold most of such a Hessian's trace, and a share of its mean would then drown all the others. So
    a column's unit follows its own size, up to the median. Twice the median is about the mean of an ordinary layer.
    """
    typical = diagonal.median().maximum(LEAST_TYPICAL * diagonal.mean())
    return 2 * diagonal.clamp(typical / 4, typical)


@dataclass(frozen=True)
class Gptq:
    """A factored Hessian, ready to round any number of rows. The large products run on the Hessian's device."""

    width: int  # columns in a block
    order: Tensor  # [columns], as they are rounded. A block's columns stay together
    feedback: Tensor  # [columns, columns] in that order: R, with each block of columns times inverse(R[b, b])
    inverses: Tensor  # [blocks, width, width]: each inverse(R[b, b])

    @classmethod
    def prepare(
        cls,
        hessian: Tensor,
        width: int,
        damping: float | Tensor,
        act_order: ActOrder = "blocks",
        excess: Tensor | None = None,
    ) -> "Gptq":
        """Pads the Hessian to whole blocks, damps it, sorts it, and factors it.

        `damping` is a share of the mean diagonal: one number, or [columns]. `excess` of [columns] is added to the
        diagonal, but not to that mean.
        """
        if short := -len(hessian) % width:
            hessian = torch.nn.functional.pad(hessian, (0, short, 0, short))
            damping = torch.nn.functional.pad(damping, (0, short), value=1) if isinstance(damping, Tensor) else damping
        excess = hessian.new_zeros(len(hessian)) if excess is None else torch.nn.functional.pad(excess, (0, short))
        sizes = (hessian.diagonal() + excess).view(-1, width)
        order = torch.arange(len(hessian), device=hessian.device).view_as(sizes)
        if act_order == "columns":
            order = order.gather(1, sizes.argsort(descending=True, stable=True))
        if act_order:
            order = order[sizes.sum(1).argsort(descending=True, stable=True)]
        factor = damped_factor(hessian, damping, order := order.flatten(), excess)
        by_block = factor.view(len(sizes), width, len(sizes), width)
        corners, identity = by_block.diagonal(0, 0, 2).permute(2, 0, 1), torch.eye(width).to(factor)
        inverses = torch.linalg.solve_triangular(corners, identity, upper=True)
        step = max(1, LAZY_COLUMNS // width)
        for first in range(0, len(sizes), step):
            band = by_block[first : first + step, :, first:].flatten(0, 1).transpose(0, 1)  # [block, row, width]
            band.copy_(band @ inverses[first:])
        return cls(width, order, factor, inverses)

    def round(self, rows: Tensor, round_block: RoundBlock) -> None:
        """Calls `round_block` on each block of [rows, columns] in turn. The callback records the codes."""
        width, numbers = self.width, (self.order[:: self.width] // self.width).tolist()
        for first, targets, errors in self._batches(rows):
            for start in range(0, len(targets), width):
                block, at = slice(start, start + width), first + start
                values = torch.addmm(targets[block], self.feedback[first:at, at : at + width].T, errors[:start])
                errors[block] -= round_block(numbers[at // width], values.T, self.inverses[at // width]).T.to(errors)

    def round_columns(self, rows: Tensor, round_column: Callable[[int, Tensor], Tensor]) -> None:
        """Does what `round` does for blocks of one column. The callback takes a column of [rows], on the CPU."""
        numbers = self.order.tolist()
        for first, targets, on_device in self._batches(rows):
            batch, errors = slice(first, first + len(targets)), on_device.cpu()
            feedback = self.feedback[batch, batch].T.cpu().contiguous()
            for i, target in enumerate(targets.cpu()):
                errors[i] -= round_column(numbers[first + i], torch.addmv(target, errors[:i].T, feedback[i, :i]))
            on_device.copy_(errors)

    def _batches(self, rows: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yields each lazy batch's start, its targets given the earlier batches, and its weights, as [columns, rows].

        The caller subtracts the rounded values from those weights, which leaves the errors for the later batches.
        """
        errors, lazy = rows.to(self.feedback).T[self.order], max(1, LAZY_COLUMNS // self.width) * self.width
        errors = errors.contiguous()
        for first in range(0, len(errors), lazy):
            batch = slice(first, first + lazy)
            yield first, torch.addmm(errors[batch], self.feedback[:first, batch].T, errors[:first]), errors[batch]


def best_scale(target: Tensor, integers: Tensor, hessian: Tensor | None) -> Tensor:
    """Returns each row's least-squares s in target = s * integers, with errors weighted by any Hessian."""
    weighted = integers if hessian is None else integers @ hessian
    return (weighted * target).sum(1) / (weighted * integers).sum(1).clamp(min=1e-30)
