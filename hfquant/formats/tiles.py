"""Block FP8, as DeepSeek-V3 has it: e4m3 weights, with a scale for each tile of 128 rows and 128 columns."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hfquant.formats.base import Format, Parts, Slot, ceil_div, split_columns

TILE = 128


@dataclass(frozen=True)
class TiledFp8(Format):
    """Here each row repeats its tiles' scales, so that any rows can be taken. No hfquant checkpoint holds it."""

    name: str = "FP8_BLOCK"

    def layout(self, rows: int, columns: int) -> dict[str, Slot]:
        scale = Slot((rows, ceil_div(columns, TILE)), torch.float32, per_row=True)
        return {"codes": Slot((rows, columns), torch.uint8, per_row=True), "scale": scale}

    def decode(self, parts: Parts, columns: int) -> Tensor:
        return parts["codes"].view(torch.float8_e4m3fn).float() * parts["scale"].repeat_interleave(TILE, 1)[:, :columns]

    def tile_peaks(self, rows: Tensor) -> Tensor:
        """Returns each row's largest magnitude in each tile."""
        return split_columns(rows.abs(), TILE).amax(2)
