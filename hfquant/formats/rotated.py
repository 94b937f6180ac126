"""The basis that the CPU formats share:

    weight = rotate(integers) * scale[:, None] * column_scale + offset

The rotation spreads an outlier over its group of columns. It is its own inverse, so a kernel rotates the
activations instead, which spreads their outliers too, and then multiplies integers.
"""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from hfquant.formats.base import Format, Parts, Slot

GROUP = 64  # columns rotated together
RUN = 32  # columns whose products a kernel sums in 16 bits
RUN_NORM = 256  # the largest Euclidean norm of a run of integers; kernels/cpu/rotated.h says why
LEVEL_LIMIT = 45  # integers within this keep that norm, whatever their order

with torch.device("cpu"):
    _SIGNS = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float32)
    HADAMARD = _SIGNS.kron(_SIGNS).kron(_SIGNS).kron(_SIGNS).kron(_SIGNS).kron(_SIGNS) / 8

_hadamard_on = {HADAMARD.device: HADAMARD}  # a copy to a GPU synchronises, so it is made once


def rotate(x: Tensor) -> Tensor:
    """The orthonormal Walsh-Hadamard transform of each whole group of columns. A short last group is unchanged."""
    if x.device not in _hadamard_on:
        with torch.inference_mode(False):
            _hadamard_on[x.device] = HADAMARD.to(x.device)
    whole = x.shape[-1] // GROUP * GROUP
    groups = x[..., :whole].unflatten(-1, (whole // GROUP, GROUP))
    rotated = (groups @ _hadamard_on[x.device].to(x.dtype)).flatten(-2)
    return rotated if whole == x.shape[-1] else torch.cat([rotated, x[..., whole:]], -1)


@dataclass(frozen=True)
class RotatedFormat(Format):
    """A format that is a way of packing the integers."""

    @abstractmethod
    def packing(self, rows: int, columns: int) -> dict[str, Slot]: ...

    @abstractmethod
    def integers(self, parts: Parts, columns: int) -> Tensor:
        """[rows, columns]"""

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
