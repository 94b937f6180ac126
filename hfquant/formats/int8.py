"""int8: the integers of the rotated basis, a byte each."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from hfquant.formats.base import Parts, Slot, split_columns
from hfquant.formats.rotated import RUN, RUN_NORM, RotatedFormat


@dataclass(frozen=True)
class Int8(RotatedFormat):
    name: Literal["int8"] = "int8"

    def packing(self, rows: int, columns: int) -> dict[str, Slot]:
        return {"codes": Slot((rows, columns), torch.int8, per_row=True)}

    def integers(self, parts: Parts, columns: int) -> Tensor:
        return parts["codes"]

    def fault(self, parts: Parts, columns: int) -> str | None:
        if split_columns(parts["codes"].float(), RUN).norm(dim=-1).max() > RUN_NORM:
            return f"a run of {RUN} codes has a norm over {RUN_NORM}"
        return None
