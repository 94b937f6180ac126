"""Error feedback between rows, around any method's feedback between columns.

The cost trace(G E H E^T) is symmetric in its two sides. So GPTQ on the transposed matrix, with the output Hessian G,
can take the rows in a few groups: the method rounds one group, and the later ones move to cancel its errors.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hfquant.formats import Parts
from hfquant.formats.base import ceil_div
from hfquant.methods.gptq import Gptq

# Rows within a group get no feedback from each other, so eight groups lose about an eighth of the gain. Each group is
# one more call of the method, so there are more only where they stay large.
FEWEST_GROUPS, LARGEST_GROUP = 8, 512
# An effort that refines takes finer groups, where G is known well enough to give a large gain.
FINE_GROUPS, SMALLEST_FINE_GROUP, MOST_DAMPING_FOR_FINE_GROUPS = 32, 64, 1.0

RoundRows = Callable[[Tensor], tuple[Parts, Tensor]]  # from some rows to their per-row parts and their rounded values


class OutputHessian(NamedTuple):
    matrix: Tensor  # [rows, rows]
    damping: float  # what so uncertain an estimate needs, relative to its mean diagonal


def round_two_sided(rows: Tensor, output_hessian: OutputHessian, round_rows: RoundRows, refines: bool = False) -> Parts:
    """Rounds a matrix of [rows, columns] with feedback between groups of rows, and returns its per-row parts."""
    norms = rows.norm(dim=1, keepdim=True).clamp(min=1e-20)
    width, (hessian, damping) = min(ceil_div(len(rows), FEWEST_GROUPS), LARGEST_GROUP), output_hessian
    del output_hessian  # it can be gigabytes, so no more than two copies are held at a time
    if refines and damping <= MOST_DAMPING_FOR_FINE_GROUPS:
        width = min(width, max(ceil_div(len(rows), FINE_GROUPS), SMALLEST_FINE_GROUP))
    # A row's error is in proportion to its norm, so the work is in those units.
    hessian = hessian.to(rows) / hessian.diagonal().max().clamp(min=1e-30)
    hessian.mul_(sizes := norms / norms.max()).mul_(sizes.T)
    order = hessian.diagonal().argsort(descending=True, stable=True)  # it also spreads each head over the groups
    hessian = hessian[order[:, None], order]
    sorted_norms, groups = norms[order].split(width), dict[int, Parts]()

    def round_group(number: int, values: Tensor, factor: Tensor) -> Tensor:
        count, rounded = len(sorted_norms[number]), values.clone()  # the last group may be padded
        groups[number], decoded = round_rows((values.T[:count] * sorted_norms[number]).float().contiguous())
        rounded[:, :count] = (decoded / sorted_norms[number]).T
        return rounded

    padded = torch.nn.functional.pad((rows / norms)[order].T, (0, -len(rows) % width))
    gptq = Gptq.prepare(hessian, width, damping)
    del rows, hessian
    gptq.round(padded, round_group)
    return {name: torch.cat([groups[n][name] for n in sorted(groups)])[order.argsort().cpu()] for name in groups[0]}
