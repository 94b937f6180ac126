"""Maps a weight of any shape to and from the matrix that formats store, which has one row per output feature."""

from dataclasses import dataclass
from math import prod
from typing import Annotated, ClassVar, Literal

from pydantic import ConfigDict, Field
from torch import Tensor

from hfquant.formats import AnyFormat, Slot

# out_in: [..., out, in], as in nn.Linear.  in_out: [..., in, out], as in GPT-2's Conv1D.  In both, leading axes
# stack matrices, one above another.  conv: [out, in, *kernel], whose columns are (*kernel, in).
Axes = Literal["out_in", "in_out", "conv"]
Shape = Annotated[tuple[Annotated[int, Field(ge=1, lt=2**31)], ...], Field(min_length=2, max_length=5)]


@dataclass(frozen=True)
class Geometry:
    """A weight's shape in its module, and which of its axes are inputs and which outputs."""

    __pydantic_config__: ClassVar = ConfigDict(extra="forbid")

    shape: Shape
    axes: Axes

    @property
    def columns(self) -> int:
        if self.axes == "conv":
            return prod(self.shape[1:])
        return self.shape[-1 if self.axes == "out_in" else -2]

    @property
    def rows(self) -> int:
        return prod(self.shape) // self.columns

    def to_matrix(self, weight: Tensor) -> Tensor:
        moved = weight.movedim(1, -1) if self.axes == "conv" else weight.mT if self.axes == "in_out" else weight
        return moved.reshape(self.rows, self.columns)

    def from_matrix(self, matrix: Tensor) -> Tensor:
        if self.axes == "conv":
            return matrix.reshape(self.shape[0], *self.shape[2:], self.shape[1]).movedim(-1, 1).contiguous()
        if self.axes == "in_out":
            return matrix.reshape(*self.shape[:-2], self.shape[-1], self.shape[-2]).mT.contiguous()
        return matrix.reshape(self.shape)


@dataclass(frozen=True)
class Encoding(Geometry):
    """A quantized weight's shape, axes and format, which make one entry of the manifest."""

    format: AnyFormat

    def __post_init__(self) -> None:
        self.format.layout(self.rows, self.columns)  # raises for a shape that the format cannot hold

    @property
    def layout(self) -> dict[str, Slot]:
        return self.format.layout(self.rows, self.columns)

    @property
    def nbytes(self) -> int:
        return self.format.nbytes(self.rows, self.columns)


def part_name(weight: str, part: str) -> str:
    return f"{weight}_{part}"
