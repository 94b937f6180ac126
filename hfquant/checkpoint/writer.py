"""Writes sharded safetensors a tensor at a time, in any order.

The safetensors library wants a whole shard in memory. Here every shape is known beforehand, so the headers
are written first and each tensor goes straight to its place.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hfquant.checkpoint.reader import DTYPES, Stored
from hfquant.errors import HfquantError, some
from hfquant.formats import Slot

SHARD_BYTES = 2_000_000_000
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# Stored under each quantized weight's own name. A loader that does not know hfquant finds the wrong shape
# there and raises, where a missing tensor would only have drawn a warning and random values.
GUARD = Slot((), torch.int8)


def write_json(path: Path, data: dict[str, Any]) -> None:
    path.write_text(json.dumps(data, indent=2) + "\n", encoding="utf-8")


def plan_shards(slots: dict[str, Slot]) -> dict[str, dict[str, Slot]]:
    shards: list[dict[str, Slot]] = [{}]
    size = 0
    for name, slot in slots.items():
        if size and size + slot.nbytes > SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = slot
        size += slot.nbytes
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{i:05}-of-{len(shards):05}.safetensors": shard for i, shard in enumerate(shards, 1)}


def plan_header(slots: dict[str, Slot], library: str = "pt") -> tuple[bytes, dict[str, int]]:
    """Returns a shard's header, and each tensor's offset in the file. Wider dtypes go first, for alignment."""
    entries: dict[str, Any] = {"__metadata__": {"format": library}}
    starts, end = {}, 0
    for name, slot in sorted(slots.items(), key=lambda item: (-item[1].dtype.itemsize, item[1].nbytes % 64 > 0)):
        starts[name], end = end, end + slot.nbytes
        entries[name] = {"dtype": DTYPE_NAMES[slot.dtype], "shape": slot.shape, "data_offsets": [starts[name], end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}


def file_bytes(slots: dict[str, Slot], library: str = "pt") -> int:
    """Returns the exact size of the safetensors files that would hold these tensors."""
    headers = sum(len(plan_header(shard, library)[0]) for shard in plan_shards(slots).values())
    return headers + sum(slot.nbytes for slot in slots.values())


class TensorWriter:
    """Takes each tensor once, in any order, and writes it to its place: a file, an offset and a size.

    It holds no file open between calls, so an abandoned one needs no closing.
    """

    def __init__(self, places: dict[str, tuple[Path, int, int]]) -> None:
        self.unwritten = places

    def write(self, name: str, tensor: Tensor | Stored) -> None:
        if name not in self.unwritten:
            raise HfquantError(f"{name} was written twice, or has no place in the file.")
        stored, (path, start, size) = tensor if isinstance(tensor, Stored) else Stored.of(tensor), self.unwritten[name]
        if stored.nbytes != size:
            raise HfquantError(f"{name} is {stored.nbytes:,} bytes, but its place in {path.name} holds {size:,}.")
        with path.open("r+b") as file:
            file.seek(start)
            for piece in stored.pieces():
                file.write(piece.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        del self.unwritten[name]

    def finish(self) -> None:
        if self.unwritten:
            raise HfquantError(f"The file still lacks {some(self.unwritten)}.")


class ShardWriter(TensorWriter):
    """Writes the headers for `slots` at once. `library` is their metadata's `format`."""

    def __init__(self, folder: Path, slots: dict[str, Slot], library: str = "pt") -> None:
        super().__init__({})
        self.slots = slots
        shards = plan_shards(slots)
        for file, shard in shards.items():
            header, starts = plan_header(shard, library)
            (folder / file).write_bytes(header)
            self.unwritten |= {name: (folder / file, start, slots[name].nbytes) for name, start in starts.items()}
        if len(shards) > 1:
            total = sum(slot.nbytes for slot in slots.values())
            weight_map = {name: path.name for name, (path, _, _) in self.unwritten.items()}
            index = {"metadata": {"total_size": total}, "weight_map": weight_map}
            write_json(folder / "model.safetensors.index.json", index)

    def write(self, name: str, tensor: Tensor | Stored) -> None:
        assert (tensor.shape, tensor.dtype) == (self.slots[name].shape, self.slots[name].dtype), name
        super().write(name, tensor)
