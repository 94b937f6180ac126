"""row-int8 and fp8, which tensor cores multiply without unpacking: one byte for each weight, one scale for each row.

    weight = codes * scale[:, None] * input_gain

`input_gain` is the inverse of SmoothQuant's factors. Activations are quantized dynamically: each token of
x * input_gain is scaled so that its largest magnitude is the largest code.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from hfquant.formats.base import Format, Parts, Slot

SMALLEST_PEAK = 1e-30  # avoids dividing by zero for a token of zeros


@dataclass(frozen=True)
class Rowwise(Format):
    smoothed: bool = False  # if not, there is no input_gain

    limit: ClassVar[int]  # the largest code of an activation
    stored_as: ClassVar[torch.dtype]

    @abstractmethod
    def values(self, parts: Parts) -> Tensor:
        """Returns the weights' codes as int8 or float8, whatever dtype they are stored in."""

    @abstractmethod
    def to_codes(self, x: Tensor) -> Tensor:
        """Rounds activations that are already scaled to within ±limit."""

    def layout(self, rows: int, columns: int) -> dict[str, Slot]:
        slots = {"codes": Slot((rows, columns), self.stored_as, True), "scale": Slot((rows,), torch.float32, True)}
        return slots | ({"input_gain": Slot((columns,), torch.float32)} if self.smoothed else {})

    def decode(self, parts: Parts, columns: int) -> Tensor:
        weight = self.values(parts).float() * parts["scale"].float()[:, None]
        return weight * parts["input_gain"].float() if self.smoothed else weight

    def token_codes(self, x: Tensor, parts: Parts) -> tuple[Tensor, Tensor]:
        """Quantizes each token of [..., columns]. Returns the codes, and their float32 steps as [..., 1]."""
        x = x.float() * parts["input_gain"].float() if self.smoothed else x.float()
        steps = x.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_PEAK) / self.limit
        return self.to_codes((x / steps).clamp(-self.limit, self.limit)), steps

    def round_inputs(self, x: Tensor, parts: Parts) -> Tensor:
        codes, steps = self.token_codes(x, parts)
        return codes.float() * steps / (parts["input_gain"].float() if self.smoothed else 1)

    def fault(self, parts: Parts, columns: int) -> str | None:
        if self.smoothed and not (parts["input_gain"] > 0).all():
            return "an input_gain is not positive"
        return None if self.values(parts).float().isfinite().all() else "a code is not finite"


@dataclass(frozen=True)
class RowInt8(Rowwise):
    name: Literal["row-int8"] = "row-int8"
    weight_only: bool = False

    limit: ClassVar = 127
    stored_as: ClassVar = torch.int8

    def values(self, parts: Parts) -> Tensor:
        return parts["codes"]

    def to_codes(self, x: Tensor) -> Tensor:
        return x.round().to(torch.int8)

    def round_inputs(self, x: Tensor, parts: Parts) -> Tensor:
        return x if self.weight_only else super().round_inputs(x, parts)


@dataclass(frozen=True)
class Fp8(Rowwise):
    """fp8 weights of the type `kind`. Activations are always e4m3, since CUDA cannot multiply two e5m2 matrices."""

    name: Literal["fp8"] = "fp8"
    kind: Literal["e4m3", "e5m2"] = "e4m3"

    limit: ClassVar = 448
    stored_as: ClassVar = torch.uint8  # `model.to(dtype)` would cast a float8 tensor

    @property
    def dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.kind == "e4m3" else torch.float8_e5m2

    def values(self, parts: Parts) -> Tensor:
        return parts["codes"].view(self.dtype)

    def to_codes(self, x: Tensor) -> Tensor:
        return x.to(torch.float8_e4m3fn)
