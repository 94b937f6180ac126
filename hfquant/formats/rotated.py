"""The rotated basis that int8, int4, pq and trellis share:

    weight = rotate(integers) * scale[:, None] * column_scale + offset

`rotate` is a Hadamard rotation of each group of 64 columns, which spreads an outlier evenly over its group, as in
QuaRot (Ashkboos et al., 2024). It is symmetric and orthogonal, so x . rotate(w) = rotate(x) . w. A kernel therefore
rotates the activations, which spreads their outliers too, and multiplies them by the integers as they are stored.
"""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from hfquant.formats.base import Format, Parts, Slot

GROUP = 64  # columns rotated together
RUN = 32  # columns whose products a kernel sums in 16 bits
RUN_NORM = 256  # the largest Euclidean norm of a run of integers; kernels/csrc/ops/rounding.h says why
LEVEL_LIMIT = 45  # 45 * sqrt(32) < 256, so any run of integers within ±45 meets that limit
PARITIES = 0x6996_9669_9669_6996  # bit k says whether k has an odd number of ones


def hadamard(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Returns the orthonormal [64, 64] Hadamard matrix: entry (i, j) is negative if i & j has an odd number of ones."""
    index = torch.arange(GROUP, device=device)
    is_negative = torch.full_like(index, PARITIES) >> (index[:, None] & index) & 1
    return torch.full_like(index, 1 / 8, dtype=dtype).sub(is_negative.to(dtype), alpha=1 / 4)


CPU_HADAMARD = hadamard(torch.device("cpu"), torch.float32)


def rotate(x: Tensor) -> Tensor:
    """Applies the Walsh-Hadamard transform to each whole group of 64 columns. A short last group is unchanged."""
    # A GPU builds the matrix each time: a copy from the host synchronises, and a cached one breaks CUDA graphs.
    rotation = CPU_HADAMARD.to(x.dtype) if x.is_cpu else hadamard(x.device, x.dtype)
    whole = x.shape[-1] // GROUP * GROUP
    groups = x[..., :whole].unflatten(-1, (whole // GROUP, GROUP))
    rotated = (groups @ rotation).flatten(-2)
    return rotated if whole == x.shape[-1] else torch.cat([rotated, x[..., whole:]], -1)


@dataclass(frozen=True)
class RotatedFormat(Format):
    """A format in the rotated basis. Subclasses differ only in how they pack the integers."""

    @abstractmethod
    def packing(self, rows: int, columns: int) -> dict[str, Slot]:
        """Returns the shape and dtype of each part that holds the integers."""

    @abstractmethod
    def integers(self, parts: Parts, columns: int) -> Tensor:
        """Unpacks the matrix's integers, as [rows, columns]."""

    def layout(self, rows: int, columns: int) -> dict[str, Slot]:
        return {
            **self.packing(rows, columns),
            "scale": Slot((rows,), torch.float32, per_row=True),
            "column_scale": Slot((columns,), torch.float32),
            "offset": Slot((columns,), torch.float32),
        }

    def decode(self, parts: Parts, columns: int) -> Tensor:
        rows = rotate(self.integers(parts, columns).float()) * parts["scale"].float()[:, None]
        return torch.addcmul(parts["offset"].float(), rows, parts["column_scale"].float())
