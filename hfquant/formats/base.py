"""The base class of formats, and the quantized matrix that pairs one with its tensors."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import ClassVar, NamedTuple

import torch
from pydantic import ConfigDict
from torch import Tensor

from hfquant.formats.strips import interleave, take_rows

CHUNK = 1 << 20  # how many weights are encoded or decoded at a time, to bound memory

Parts = dict[str, Tensor]  # a quantized matrix's tensors by name, such as "codes" and "scale"


class Slot(NamedTuple):
    """The shape and type of one part. A part that is `per_row` has the matrix's rows as its first axis."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    per_row: bool = False
    file_dtype: torch.dtype | None = None  # a narrower type that holds its values exactly, and that conversion writes

    @property
    def in_file(self) -> "Slot":
        return self._replace(dtype=self.file_dtype or self.dtype)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Format(ABC):
    """A way to store a matrix of [rows, columns], with a row for each output. Its fields go in the manifest."""

    __pydantic_config__: ClassVar = ConfigDict(extra="forbid")

    name: str

    # Multiplying these parts by a number multiplies the decoded matrix by it.
    proportional_parts: ClassVar[tuple[str, ...]] = ("scale", "offset", "outlier_values")
    strip: ClassVar[int] = 1  # how many rows of `codes` are interleaved; see strips.py

    @property
    def label(self) -> str:
        """The name shown in reports and cards."""
        return self.name

    @abstractmethod
    def layout(self, rows: int, columns: int) -> dict[str, Slot]:
        """Returns each part's shape and dtype, in a fixed order. Every format has `codes` and a float32 part."""

    @abstractmethod
    def decode(self, parts: Parts, columns: int) -> Tensor:
        """Dequantizes to float32 [rows, columns]."""

    def arrange(self, parts: Parts) -> Parts:
        """Returns the parts as they are stored, given parts whose `codes` are in plain row order."""
        return parts | {"codes": interleave(parts["codes"], self.strip)} if self.strip > 1 else parts

    def fault(self, parts: Parts, columns: int) -> str | None:
        """Says how the parts' values break a limit that kernels rely on, or None. Their shapes are already checked."""
        return None

    def round_inputs(self, x: Tensor, parts: Parts) -> Tensor:
        """Fake-quantizes float32 inputs of [..., columns], in formats that specify how activations are rounded."""
        return x

    def nbytes(self, rows: int, columns: int) -> int:
        return sum(slot.in_file.nbytes for slot in self.layout(rows, columns).values())


@dataclass(frozen=True)
class Matrix:
    """A quantized matrix: a format, a shape and the format's tensors."""

    format: Format
    rows: int
    columns: int
    parts: Parts

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the matrix's scales, which follows the model's as any parameter's does."""
        return next(part.dtype for name, part in self.parts.items() if name != "codes" and part.is_floating_point())

    def take(self, rows: slice | Tensor) -> "Matrix":
        """Returns the given rows as a matrix, without decoding them."""
        layout = self.format.layout(self.rows, self.columns)
        parts = dict(self.parts)
        for name, part in self.parts.items():
            if name == "codes" and self.format.strip > 1:
                parts[name] = take_rows(part, self.format.strip, rows)
            elif layout[name].per_row:
                parts[name] = part[rows]
        return Matrix(self.format, len(parts["codes"]), self.columns, parts)

    def decode(self) -> Tensor:
        return self.format.decode(self.parts, self.columns)

    def chunks(self) -> Iterator["Matrix"]:
        return (self.take(rows) for rows in row_chunks(self.rows, self.columns))

    def fault(self) -> str | None:
        for name, part in self.parts.items():
            if part.dtype.is_floating_point and part.itemsize > 1 and not part.isfinite().all():
                return f"its {name} is not finite"
        faults = (self.format.fault(chunk.parts, self.columns) for chunk in self.chunks())
        return next(filter(None, faults), None)


def row_chunks(rows: int, columns: int) -> list[slice]:
    """Returns slices of rows that each hold about CHUNK weights."""
    step = max(1, CHUNK // max(1, columns))
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def relative_distance(pieces: Iterable[tuple[Tensor, Tensor]]) -> float:
    """Returns |decoded - float| / |float| over a tensor's pieces, each a pair of decoded and float values."""
    squares = torch.zeros(2, dtype=torch.float64)
    for decoded, exact in pieces:
        norms = [torch.linalg.vector_norm(x, dtype=torch.float64) for x in (decoded - exact, exact)]
        squares += torch.stack(norms).square()
    return float(squares[0] / squares[1].clamp(min=1e-40)) ** 0.5


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def split_columns(x: Tensor, width: int) -> Tensor:
    """Reshapes [..., columns] to [..., groups, width], padding the last group with zeros."""
    if short := -x.shape[-1] % width:
        x = torch.nn.functional.pad(x, (0, short))
    return x.unflatten(-1, (-1, width))
