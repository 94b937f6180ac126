"""int8-static: int8 weights, for inputs that are rounded to unsigned bytes over a fixed range.

    input  = clamp(round(x * input_gain) + input_zero, 0, 255)
    weight = codes * scale[:, None] * input_gain

For each channel, input_gain = 1 / (the input's step * SmoothQuant's factor).
"""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from hfquant.formats.base import Format, Parts, Slot, split_columns

# AVX2's vpmaddubsw adds the products of two neighbouring channels in a saturating int16. Inputs are at most 255, so
# that is exact if the two weight codes sum to within ±128.
PAIR_LIMIT = 128
MAX_COLUMNS = 65536  # so that a whole row's dot product fits an int32


@dataclass(frozen=True)
class StaticInt8(Format):
    name: Literal["int8-static"] = "int8-static"
    taps: Annotated[int, Field(ge=1)] = 1  # positions in a convolution's kernel; columns are [taps, channels]

    def layout(self, rows: int, columns: int) -> dict[str, Slot]:
        if columns % self.taps or columns > MAX_COLUMNS:
            raise ValueError(f"int8-static cannot hold {columns} columns in {self.taps} taps")
        return {
            "codes": Slot((rows, columns), torch.int8, per_row=True),
            "scale": Slot((rows,), torch.float32, per_row=True),
            "code_sums": Slot((rows,), torch.int32, per_row=True),
            "input_gain": Slot((columns // self.taps,), torch.float32),
            "input_zero": Slot((1,), torch.uint8),
        }

    def decode(self, parts: Parts, columns: int) -> Tensor:
        return parts["codes"] * parts["scale"].float()[:, None] * parts["input_gain"].float().repeat(self.taps)

    def round_inputs(self, x: Tensor, parts: Parts) -> Tensor:
        gain, zero = parts["input_gain"].float().repeat(self.taps), parts["input_zero"].float()
        return (x * gain).round().clamp(-zero, 255 - zero) / gain

    def pair_sums(self, rows: Tensor) -> Tensor:
        """Returns each row's largest |w[2i] + w[2i + 1]|, as [rows]. Channels are paired within each tap."""
        return split_columns(rows.unflatten(1, (self.taps, -1)), 2).sum(-1).abs().flatten(1).amax(1)

    def fault(self, parts: Parts, columns: int) -> str | None:
        codes = parts["codes"].int()
        if self.pair_sums(codes).max() > PAIR_LIMIT:
            return f"two neighbouring codes add up to more than {PAIR_LIMIT}"
        if not torch.equal(codes.sum(1).int(), parts["code_sums"]):
            return "its code_sums are not the sums of its codes"
        return None if (parts["input_gain"] > 0).all() else "an input_gain is not positive"
