"""Reads a GGUF file's header at once, and its tensors a few rows at a time.

The `gguf` package's own reader makes numpy arrays for every token, which takes many seconds, and it trusts each count
in a damaged file. Here every length is checked against the bytes that are left.
"""

from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValue, GGUFValueType
from torch import Tensor

from hfquant.errors import InputError

SCALARS: dict[GGUFValueType, np.dtype] = {
    kind: np.dtype(kind.name.lower()).newbyteorder("<")
    for kind in GGUFValueType
    if kind not in (GGUFValueType.STRING, GGUFValueType.ARRAY)
}
FLOAT_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
MAX_RANK = 4
MAX_ITEMS = 1 << 24  # in any one string or list of the header; the largest vocabularies have about a million merges


def aligned(size: int, alignment: int = gguf.GGUF_DEFAULT_ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def tensor_bytes(shape: tuple[int, ...], kind: GGMLQuantizationType | str) -> int:
    """The size of a tensor's data. Raises ValueError if the rows do not divide into the type's blocks."""
    return prod(gguf.quant_shape_to_byte_shape(shape, GGMLQuantizationType[kind] if isinstance(kind, str) else kind))


@dataclass(frozen=True)
class TensorOnDisk:
    path: Path
    shape: tuple[int, ...]  # in torch's order
    kind: GGMLQuantizationType
    offset: int

    def rows(self, start: int = 0, stop: int | None = None) -> Tensor:
        """[rows, columns] in float32, with all but the last axis counted as rows. A vector is one row."""
        stop = prod(self.shape[:-1]) if stop is None else min(stop, prod(self.shape[:-1]))
        row_bytes = tensor_bytes(self.shape[-1:], self.kind)
        raw = np.fromfile(self.path, np.uint8, (stop - start) * row_bytes, offset=self.offset + start * row_bytes)
        return torch.from_numpy(gguf.dequantize(raw.reshape(stop - start, row_bytes), self.kind))


@dataclass(frozen=True)
class GgufFile:
    metadata: dict[str, GGUFValue]
    tensors: dict[str, TensorOnDisk]


def read_gguf(path: Path) -> GgufFile:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise InputError(f"{path.name} is not a GGUF file.")
            return _Header(file, path).parse()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{path.name} is damaged or incomplete: {error}. Fetch or make it again.") from None


class _Header:
    """Parses what follows the magic number. Any fault is a ValueError."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self.file, self.path, self.size = file, path, path.stat().st_size

    def parse(self) -> GgufFile:
        if (version := self.integer(4)) not in (2, 3):
            raise InputError(f"{self.path.name} has GGUF version {version}. Only little-endian 2 and 3 are read.")
        tensor_count, key_count = self.count(), self.count()
        metadata: dict[str, GGUFValue] = {}
        for _ in range(key_count):
            key = self.new_name(metadata)
            metadata[key] = self.value()
        places: dict[str, tuple[tuple[int, ...], GGMLQuantizationType, int]] = {}
        for _ in range(tensor_count):
            name, rank = self.new_name(places), self.integer(4)
            if not 1 <= rank <= MAX_RANK:
                raise ValueError(f"a tensor has {rank} axes")
            shape = tuple(reversed([self.integer(8) for _ in range(rank)]))
            places[name] = (shape, GGMLQuantizationType(self.integer(4)), self.integer(8))

        given = metadata.get(gguf.Keys.General.ALIGNMENT)
        alignment = given.value if given else gguf.GGUF_DEFAULT_ALIGNMENT
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError("its alignment is not a positive integer")
        start = aligned(self.file.tell(), alignment)
        tensors = {}
        for name, (shape, kind, offset) in places.items():
            if 0 in shape or start + offset + tensor_bytes(shape, kind) > self.size:
                raise ValueError(f"it does not hold all of {name[:80]!r}")
            tensors[name] = TensorOnDisk(self.path, shape, kind, start + offset)
        return GgufFile(metadata, tensors)

    def take(self, size: int) -> bytes:
        if len(data := self.file.read(size)) != size:
            raise ValueError("it ends inside its header")
        return data

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self) -> int:
        if (count := self.integer(8)) > min(self.size, MAX_ITEMS):
            raise ValueError(f"its header counts {count:,} items, more than it can hold")
        return count

    def new_name(self, known: dict[str, Any]) -> str:
        name = self.take(self.count()).decode()
        if not name or name in known:
            raise ValueError("a name in its header is empty or repeated")
        return name

    def items(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind == GGUFValueType.ARRAY:
            raise ValueError("it nests arrays, which llama.cpp does not read")
        if kind == GGUFValueType.STRING:
            return [_text_if_valid(self.take(self.count())) for _ in range(count)]
        return np.frombuffer(self.take(count * SCALARS[kind].itemsize), SCALARS[kind]).tolist()

    def value(self) -> GGUFValue:
        kind = GGUFValueType(self.integer(4))
        if kind != GGUFValueType.ARRAY:
            return GGUFValue(self.items(kind, 1)[0], kind)
        item_kind = GGUFValueType(self.integer(4))
        return GGUFValue(self.items(item_kind, self.count()), kind, item_kind)


def _text_if_valid(raw: bytes) -> str | bytes:
    """A string's text, or its bytes if they are not UTF-8, as in some vocabularies."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw
