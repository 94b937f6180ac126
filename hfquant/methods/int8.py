"""int8: rounds to nearest after the Hadamard rotation. It needs no data."""

from typing import ClassVar

import torch
from torch import Tensor

from hfquant.formats import Parts
from hfquant.formats.base import split_columns
from hfquant.formats.int8 import Int8
from hfquant.formats.rotated import RUN, RUN_NORM
from hfquant.methods.base import Job, Method, snap_up
from hfquant.methods.basis import Basis

ROUNDING_NORM = 3  # rounding can increase a run's norm by at most sqrt(32) / 2


class RoundInt8(Method[None]):
    worst_error: ClassVar[float] = 0.25

    def format(self) -> Int8:
        return Int8()

    def encode(self, job: Job, observed: None) -> Parts:
        basis = Basis.fit(job.sample())
        return job.gather(basis.parts, (round_rows(basis.weights(rows)) for rows in job.chunks()))


def round_rows(rows: Tensor) -> Parts:
    """Rounds each row with the least scale that keeps its codes within ±127, and each run's norm within RUN_NORM."""
    longest_run = split_columns(rows, RUN).norm(dim=-1).amax(1)
    scale = snap_up(torch.maximum(rows.abs().amax(1) / 127, longest_run / (RUN_NORM - ROUNDING_NORM)))
    return {"codes": (rows / scale[:, None]).round_(), "scale": scale}
