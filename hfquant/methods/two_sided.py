"""Error feedback between rows, around any method's feedback between columns.

The cost trace(G E H E^T) is symmetric in its two sides. So GPTQ on the transposed matrix, with the output Hessian G,
can take the rows in a few groups: the method rounds one group, and the later ones move to cancel its errors.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hfquant.formats import Parts
from hfquant.formats.base import ceil_div
from hfquant.methods.gptq import Gptq

GROUPS = 8  # rows within a group get no feedback from each other, which loses about an eighth of the gain
# G comes from fewer tokens than H, and from noisier ones, so its damping grows with its rows. At 2,048 rows, a
# damping of 0.5 adds up to a tenth to the error on other text, and one of 2 takes a few percent off.
DAMPING_PER_ROW, DAMPING_RANGE = 1 / 1024, (0.5, 4.0)

RoundRows = Callable[[Tensor], tuple[Parts, Tensor]]  # from some rows to their per-row parts and their rounded values


def round_two_sided(rows: Tensor, output_hessian: Tensor, round_rows: RoundRows) -> Parts:
    """Rounds a matrix of [rows, columns] with feedback between groups of rows, and returns its per-row parts."""
    # A row's error is in proportion to its norm, so the work is in those units.
    norms, width = rows.norm(dim=1, keepdim=True).clamp(min=1e-20), ceil_div(len(rows), GROUPS)
    hessian = output_hessian.to(rows) / output_hessian.diagonal().max() * (sizes := norms / norms.max()) * sizes.T
    order = hessian.diagonal().argsort(descending=True, stable=True)  # it also spreads each head over the groups
    sorted_norms, groups = norms[order].split(width), dict[int, Parts]()

    def round_group(number: int, values: Tensor, factor: Tensor) -> Tensor:
        count, rounded = len(sorted_norms[number]), values.clone()  # the last group may be padded
        groups[number], decoded = round_rows((values.T[:count] * sorted_norms[number]).float().contiguous())
        rounded[:, :count] = (decoded / sorted_norms[number]).T
        return rounded

    padded = torch.nn.functional.pad((rows / norms)[order].T, (0, -len(rows) % width))
    damping = min(max(DAMPING_RANGE[0], DAMPING_PER_ROW * len(rows)), DAMPING_RANGE[1])
    gptq = Gptq.prepare(hessian[order][:, order], width, damping)
    del rows, output_hessian, hessian  # 1.5 GB in a 70B model, at the peak of its conversion
    gptq.round(padded, round_group)
    return {name: torch.cat([groups[n][name] for n in sorted(groups)])[order.argsort().cpu()] for name in groups[0]}
