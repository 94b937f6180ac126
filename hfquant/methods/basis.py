"""Chooses the offset and the column scales that the rotated formats apply before the Hadamard rotation."""

import random
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from hfquant.formats import Parts
from hfquant.formats.base import split_columns
from hfquant.formats.rotated import GROUP, hadamard, rotate
from hfquant.methods.base import snap, snap_up

OFFSET_MUST_SAVE = 0.02  # the mean row is subtracted only if that shortens rows by 2% (geometric mean)
SCALE_RANGE = 100.0  # a column's RMS counts as at most this many times above or below the mean
# The most that a group's RMS may exceed the one that a codebook suits. An outlier rotates into a whole group of large
# values. If those were clipped, their errors would add up, and GPTQ's compensation would push the rest further out.
GROUP_REACH = 1.3


@dataclass(frozen=True)
class Basis:
    """The change of basis in which weights are rounded: rotate((weight - offset) / column_scale).

    Both tensors are [columns]. Without a Hessian they are float64, so that the codes do not depend on the order in
    which a machine adds. A Hessian already does, so with one they are float32.
    """

    offset: Tensor
    column_scale: Tensor

    @classmethod
    def fit(cls, sample: Tensor, hessian: Tensor | None = None, chunks: Iterable[Tensor] = ()) -> "Basis":
        """Fits to a sample of rows. If there is a Hessian of the inputs, it also reads `chunks`, which are all rows.

        With column scales c, the output's rounding error grows with |weights / c| * |inputs * c|. That is least at
        c = sqrt(weight RMS / input RMS) in each column. Without a Hessian, all inputs are taken to be the same size.

        With one, GPTQ follows. At its best it replaces |inputs * c| with the geometric mean of the scaled Hessian's
        eigenvalues, which is least at c = weight RMS, whatever the inputs. The scales are set halfway between the two.

        A column that takes a massive activation is nearly zero but for one super weight. If a sample missed that row,
        the column would be enlarged for both its weights and its input, until the row's other weights were lost.
        """
        rows = sample.double()
        offset = snap(rows.mean(0))
        if _log_length(rows - offset) > _log_length(rows) - OFFSET_MUST_SAVE:
            offset.zero_()  # subtracting a mean that is only noise would enlarge the small rows, and their error
        if hessian is None:
            spread = _relative((rows - offset).square().mean(0).sqrt())
        else:
            norms = sum(((some - offset).square_().sum(0) for some in chunks), torch.zeros_like(offset)).sqrt()
            spread = _relative(norms) ** 1.5 / _relative(hessian.diagonal().double().sqrt().cpu()).sqrt()
        # A smooth row resembles one row of the Hadamard matrix, and would rotate into a spike. Random signs prevent it.
        coin = random.Random(0)
        signs = torch.tensor([1.0 if coin.random() < 0.5 else -1.0 for _ in offset], dtype=torch.float64)
        dtype = torch.float64 if hessian is None else torch.float32
        return cls(offset.to(dtype), (snap(spread.sqrt()) * signs).to(dtype))

    def weights(self, rows: Tensor) -> Tensor:
        """Transforms float weights of [rows, columns] into this basis."""
        return rotate((rows - self.offset).div_(self.column_scale))

    def hessian(self, hessian: Tensor) -> Tensor:
        """Returns the Hessian in this basis, R C H C R, since the kernel scales inputs by C and rotates them by R."""
        scale, rotated = self.column_scale.to(hessian), torch.empty_like(hessian)
        for first in range(0, len(hessian), GROUP):  # a group of rows at a time, so that there is no other large copy
            rows = slice(first, first + GROUP)
            band = rotate(hessian[rows] * scale) * scale[rows, None]
            rotated[rows] = hadamard(band.device, band.dtype) @ band if len(band) == GROUP else band
        return rotated

    @property
    def parts(self) -> Parts:
        return {"offset": self.offset, "column_scale": self.column_scale}


def row_scales(rows: Tensor, row_rms: float, width: int, run_rms: float) -> Tensor:
    """Returns each row's least scale that brings its RMS within `row_rms`, and each run's RMS within `run_rms`."""
    longest_run = split_columns(rows, width).norm(dim=-1).amax(1) / min(width, rows.shape[1]) ** 0.5
    return snap_up(torch.maximum(rows.square().mean(1).sqrt() / row_rms, longest_run / run_rms))


def _log_length(rows: Tensor) -> Tensor:
    """Returns the mean logarithm of the rows' norms, in which small rows count as much as large ones."""
    lengths = rows.norm(dim=1)
    return (lengths + 1e-4 * lengths.mean() + 1e-300).log().mean()


def _relative(x: Tensor) -> Tensor:
    return (x / x.mean().clamp(min=1e-300)).clamp(1 / SCALE_RANGE, SCALE_RANGE)
