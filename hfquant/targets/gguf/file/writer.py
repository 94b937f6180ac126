"""Writes a GGUF file's tensors in any order.

The `gguf` package writes the header, but wants the tensors in the file's order. Calibration finishes them in another,
so each goes straight to its own offset, and none waits in memory.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValue, GGUFValueType
from torch import Tensor

from hfquant.errors import HfquantError, some
from hfquant.targets.gguf.file.reader import SCALARS, aligned, tensor_bytes

Slots = Mapping[str, tuple[tuple[int, ...], GGMLQuantizationType]]  # shapes in torch's order, names in the file's


def file_bytes(metadata: Mapping[str, GGUFValue], slots: Slots) -> int:
    """The exact size of the file that `GgufWriter` makes."""
    return aligned(_header_bytes(metadata, slots)) + sum(aligned(tensor_bytes(*slot)) for slot in slots.values())


def _header_bytes(metadata: Mapping[str, GGUFValue], slots: Slots) -> int:
    """The size of the metadata and the tensors' entries.

    Counted rather than packed: packing a large vocabulary takes a second, and a search asks for many sizes.
    """
    size = 4 + 4 + 8 + 8  # magic, version, tensor count, key count
    for key, entry in metadata.items():
        size += _string_bytes(key) + 4 + _value_bytes(entry.value, entry.type, entry.sub_type)
    for name, (shape, _) in slots.items():
        size += _string_bytes(name) + 4 + 8 * len(shape) + 4 + 8  # rank, sizes, type, offset
    return size


def _string_bytes(text: str | bytes) -> int:
    return 8 + len(text.encode() if isinstance(text, str) else text)


def _value_bytes(value: Any, kind: GGUFValueType, item_kind: GGUFValueType | None) -> int:
    if kind != GGUFValueType.ARRAY:
        return _string_bytes(value) if kind == GGUFValueType.STRING else SCALARS[kind].itemsize
    if item_kind is None:
        item_kind = GGUFValueType.UINT8 if isinstance(value, bytes) else GGUFValueType.get_type(value[0])
    if item_kind == GGUFValueType.STRING:
        return 4 + 8 + sum(map(_string_bytes, value))
    return 4 + 8 + len(value) * SCALARS[item_kind].itemsize


class GgufWriter:
    """Writes a GGUF file a tensor at a time, in any order.

    Holds no file open between calls, so an abandoned one needs no closing.
    """

    def __init__(self, path: Path, metadata: Mapping[str, GGUFValue], slots: Slots) -> None:
        self.path = path
        _write_header(path, metadata, slots)
        header = path.stat().st_size
        assert header == _header_bytes(metadata, slots)
        self._unwritten: dict[str, tuple[int, int]] = {}  # each tensor's offset and size
        end = aligned(header)
        for name, slot in slots.items():
            self._unwritten[name] = (end, tensor_bytes(*slot))
            end += aligned(tensor_bytes(*slot))
        with path.open("r+b") as file:
            file.truncate(end)

    def write(self, name: str, data: Tensor) -> None:
        """Stores the raw bytes of `data`, whatever its dtype and shape."""
        if name not in self._unwritten:
            raise HfquantError(f"{name} was written twice, or has no place in {self.path.name}.")
        offset, size = self._unwritten[name]
        raw = data.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
        if len(raw) != size:
            raise HfquantError(f"{name} is {len(raw):,} bytes, but its place in {self.path.name} holds {size:,}.")
        with self.path.open("r+b") as file:
            file.seek(offset)
            file.write(raw.numpy().data)
        del self._unwritten[name]

    def finish(self) -> None:
        if self._unwritten:
            raise HfquantError(f"{self.path.name} still lacks {some(self._unwritten)}.")


def _write_header(path: Path, metadata: Mapping[str, GGUFValue], slots: Slots) -> None:
    header = gguf.GGUFWriter(path, metadata[gguf.Keys.General.ARCHITECTURE].value)
    header.kv_data[0].update(metadata)
    for name, (shape, kind) in slots.items():
        # Beside `raw_dtype`, any numpy type but uint8 means that the shape counts weights, not bytes.
        header.add_tensor_info(name, shape, np.dtype(np.float32), tensor_bytes(shape, kind), raw_dtype=kind)
    try:
        header.write_header_to_file()
        header.write_kv_data_to_file()
        header.write_ti_data_to_file()
    finally:
        header.close()
