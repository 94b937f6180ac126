"""int8 by plain rounding in the rotated basis. It needs no data."""

from typing import ClassVar

import torch
from torch import Tensor

from hfquant.formats import Parts
from hfquant.formats.base import split_columns
from hfquant.formats.int8 import Int8
from hfquant.formats.rotated import RUN, RUN_NORM
from hfquant.methods.base import Job, Method, snap_up
from hfquant.methods.basis import Basis

ROUNDING_NORM = 3  # rounding a run moves it by at most sqrt(32) / 2


class RoundInt8(Method):
    worst_error: ClassVar[float] = 0.25

    def format(self) -> Int8:
        return Int8()

    def encode(self, job: Job, observed: None) -> Parts:
        basis = Basis.fit(job.sample())
        return job.gather(basis.parts, (round_rows(basis.weights(rows)) for rows in job.chunks()))


def round_rows(rows: Tensor) -> Parts:
    """Each row takes the finest scale that keeps both its codes and its runs within their limits."""
    longest_run = split_columns(rows, RUN).norm(dim=-1).amax(1)
    scale = snap_up(torch.maximum(rows.abs().amax(1) / 127, longest_run / (RUN_NORM - ROUNDING_NORM)))
    return {"codes": (rows / scale[:, None]).round_(), "scale": scale}
