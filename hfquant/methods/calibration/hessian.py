"""Accumulates a layer's Hessian, and corrects its weights for the errors of the layers before it.

Let x be a layer's input in the float model, and q the same token's input once earlier layers are quantized. Both are
rows of [columns]. Averaged over the calibration tokens:

    hessian = E[q^T q]          GPTQ's H, less a constant factor
    drift   = E[(x - q)^T q]    how the error already in the input correlates with the input
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from hfquant.checkpoint.reader import Stored
from hfquant.errors import InputError
from hfquant.methods.base import Job
from hfquant.methods.calibration.batches import input_rows, work_device
from hfquant.tasks import Batch

BAND = 256  # rows of the Hessian's upper triangle that one matrix product fills
# A language model's first token can have inputs a thousand times the others' (Sun et al., 2024, arXiv:2402.17762). It
# would make up nearly all of the Hessian's diagonal, and damping in proportion to that would drown the rest.
HEAVIEST_TOKEN = 32

Item = TypeVar("Item")


@dataclass(frozen=True)
class LayerInput:
    """What one batch is about to pass to a module."""

    module: nn.Module
    x: Tensor
    batch: Batch
    others: tuple[object, ...] = ()  # the call's further arguments

    def rows(self) -> Tensor:
        return input_rows(self.module, self.x, self.batch)

    @property
    def is_conv(self) -> bool:
        return isinstance(self.module, nn.Conv1d | nn.Conv2d)

    @property
    def is_routed(self) -> bool:
        """Whether x is one expert's share of the tokens, which may differ between the float and quantized models."""
        ids = self.batch.arguments.get("input_ids")
        return self.x.ndim == 2 and ids is not None and len(self.x) not in (len(ids), ids.numel())


class HessianSum:
    """A Hessian that is added up call by call."""

    def __init__(self) -> None:
        self.upper: Tensor | None = None
        self.count = 0

    def add(self, given: LayerInput) -> tuple[Tensor, Tensor]:
        """Adds one call's inputs. Returns them as [tokens, columns], and each token's weight in the sum."""
        rows = given.rows().to(work_device(), torch.float32)
        weights = rows.new_ones(1, 1) if given.is_conv else token_weights(rows, HEAVIEST_TOKEN)
        self.upper, self.count = _add_upper_product(self.upper, rows * weights.sqrt()), self.count + len(rows)
        return rows, weights

    def mean(self, name: str) -> Tensor | None:
        """Returns the Hessian, or None if no token was added or its values are subnormal."""
        if self.upper is None or not self.count:
            return None
        if not self.upper.isfinite().all():
            raise InputError(f"The inputs of {name} are not finite on the calibration data.")
        hessian = (self.upper.triu() + self.upper.triu(1).T) / self.count
        # Subnormal numbers have too few bits to keep it positive definite. The layer is then rounded to nearest.
        return None if 0 < hessian.diagonal().mean() < torch.finfo(hessian.dtype).tiny else hessian


class HessianCache:
    """Keeps the last Hessian and drift, since consecutive layers often read the same tensor, as Q, K and V do."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []  # held, so that their ids cannot be reused
        self.key: list[tuple[int, object]] = []
        self.result: tuple[Tensor | None, Tensor | None] = (None, None)

    def hessian_and_drift(
        self, name: str, inputs: list[LayerInput], float_inputs: list[LayerInput]
    ) -> tuple[Tensor | None, Tensor | None]:
        """Returns the Hessian (None without tokens) and drift (None without float inputs), as [columns, columns]."""
        tensors = [given.x for given in (*inputs, *float_inputs)]
        # A tensor may have been changed in place since. One made in inference mode has no version to tell by.
        key = [(id(x), object() if x.is_inference() else x._version) for x in tensors]
        if key != self.key or inputs[0].is_conv:  # each convolution cuts its own patches from the tensor
            self.tensors, self.key, self.result = tensors, key, _accumulate(name, inputs, float_inputs)
        return self.result


def _accumulate(
    name: str, inputs: list[LayerInput], float_inputs: list[LayerInput]
) -> tuple[Tensor | None, Tensor | None]:
    float_by_batch = {id(given.batch): given for given in float_inputs}
    total, drift = HessianSum(), None
    for given in inputs:
        rows, weights = total.add(given)
        in_float = float_by_batch.get(id(given.batch))
        if in_float is not None and in_float.x.shape == given.x.shape and not given.is_routed:
            drift = _add_product(drift, (in_float.rows().to(rows) - rows).mul_(weights), rows)
    hessian = total.mean(name)
    return hessian, None if hessian is None or drift is None else drift / total.count


def token_weights(rows: Tensor, heaviest: float) -> Tensor:
    """Returns weights of [rows, 1] that cap each row's squared norm at `heaviest` times the median row's."""
    squares = torch.linalg.vector_norm(rows, dim=1, keepdim=True).square_()
    limit = heaviest * squares[squares > 0].median()
    return torch.where(squares > limit, limit / squares, 1)


def within_memory(items: list[Item], width: Callable[[Item], int], limit: int) -> list[list[Item]]:
    """Splits items into consecutive groups whose float32 Hessians fit `limit` bytes. A larger item goes alone."""
    groups: list[list[Item]] = []
    for item in items:
        if groups and sum(4 * width(one) ** 2 for one in (*groups[-1], item)) <= limit:
            groups[-1].append(item)
        else:
            groups.append([item])
    return groups


def _add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    return a.T @ b if total is None else total.addmm_(a.T, b)


def _add_upper_product(total: Tensor | None, rows: Tensor) -> Tensor:
    """Adds the upper triangle of rows^T rows. It is symmetric, so this saves nearly half of the work."""
    total = rows.new_zeros(rows.shape[1], rows.shape[1]) if total is None else total
    for start in range(0, len(total), BAND):
        total[start : start + BAND, start:].addmm_(rows[:, start : start + BAND].T, rows[:, start:])
    return total


def correct_drift(job: Job, hessian: Tensor, drift: Tensor) -> Job:
    """Returns the job with float weights W' that best reproduce the float model's outputs from quantized inputs.

    This is ridge regression of x W^T on q, pulled towards W:  W' = W + W @ drift @ inverse(hessian + damping * I).
    The objective is that of GPTAQ's asymmetric calibration (Li et al., 2025), here solved once before rounding.
    """
    damped = hessian.double()
    damped.diagonal().add_(job.method.drift_damping * damped.diagonal().mean() + 1e-30)
    correction = torch.linalg.solve(damped, drift.double(), left=False).float().cpu()
    matrix = torch.cat([torch.addmm(rows, rows, correction) for rows in job.chunks()])
    return replace(job, stored=Stored.of(job.weight.geometry.from_matrix(matrix)))
