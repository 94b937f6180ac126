"""The formats that tensor cores multiply as they are: a byte a weight, and a scale a row.

    weight = codes * scale[:, None] * input_gain

Where activations are rounded too, each token of x * input_gain takes its own step, and fills the codes' range.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from hfquant.formats.base import Format, Parts, Slot

SMALLEST_PEAK = 1e-30  # so that a token of zeros has a step


@dataclass(frozen=True)
class Rowwise(Format):
    smoothed: bool = False  # if not, there is no input_gain

    limit: ClassVar[int]
    stored_as: ClassVar[torch.dtype]

    @abstractmethod
    def values(self, parts: Parts) -> Tensor:
        """The codes, in the type that gives them their meaning."""

    @abstractmethod
    def to_codes(self, x: Tensor) -> Tensor:
        """Rounds activations that are within the limit."""

    def layout(self, rows: int, columns: int) -> dict[str, Slot]:
        slots = {"codes": Slot((rows, columns), self.stored_as, True), "scale": Slot((rows,), torch.float32, True)}
        return slots | ({"input_gain": Slot((columns,), torch.float32)} if self.smoothed else {})

    def decode(self, parts: Parts, columns: int) -> Tensor:
        weight = self.values(parts).float() * parts["scale"].float()[:, None]
        return weight * parts["input_gain"].float() if self.smoothed else weight

    def token_codes(self, x: Tensor, parts: Parts) -> tuple[Tensor, Tensor]:
        """[..., columns] to codes, and float32 steps of [..., 1]."""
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
    """Activations are always e4m3, since CUDA has no product of two e5m2 matrices."""

    name: Literal["fp8"] = "fp8"
    kind: Literal["e4m3", "e5m2"] = "e4m3"

    limit: ClassVar = 448
    stored_as: ClassVar = torch.uint8  # or `model.to(dtype)` would cast them

    @property
    def dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.kind == "e4m3" else torch.float8_e5m2

    def values(self, parts: Parts) -> Tensor:
        return parts["codes"].view(self.dtype)

    def to_codes(self, x: Tensor) -> Tensor:
        return x.to(torch.float8_e4m3fn)
