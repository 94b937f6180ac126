"""Reads the tensors of a folder one at a time, or a few rows at a time, without keeping any in memory."""

import json
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hfquant.errors import CheckpointError

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # by preference; either may instead be an index of shards
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
ALL = slice(None)
PIECE_BYTES = 64 << 20
MAPPED_LIMIT = 128 << 20  # a memory-mapped pickle is unmapped after this many bytes, to release the pages read


@dataclass(frozen=True)
class Stored:
    """A lazy handle on a tensor, usually one on disk. `read` loads a slice of its first axis."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[slice], Tensor]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def load(self) -> Tensor:
        return self.read(ALL)

    def to(self, dtype: torch.dtype) -> "Stored":
        return Stored(self.shape, dtype, lambda rows: self.read(rows).to(dtype))

    def on_meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def pieces(self) -> Iterator[Tensor]:
        """Yields the whole tensor, or for a large one, consecutive ranges of its first axis."""
        if self.nbytes <= PIECE_BYTES:
            yield self.load()
            return
        step = max(1, self.shape[0] * PIECE_BYTES // self.nbytes)
        for start in range(0, self.shape[0], step):
            yield self.read(slice(start, min(start + step, self.shape[0])))

    @staticmethod
    def of(tensor: Tensor) -> "Stored":
        tensor = tensor.detach()
        return Stored(tuple(tensor.shape), tensor.dtype, lambda rows: tensor if rows == ALL else tensor[rows])


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(data, kind):
        raise CheckpointError(f"{path.name} must hold a JSON {'object' if kind is dict else 'array'}.")
    return data


def stays_inside(name: object) -> bool:
    """Whether a relative path from an untrusted file stays inside the folder that it is joined to."""
    return isinstance(name, str) and not (name.startswith("/") or ".." in name.split("/") or set(name) & set("\\:\0"))


def sentence_modules(folder: Path) -> list[tuple[str, str]]:
    """Returns the class name and the subfolder of each sentence-transformers module."""
    modules = read_json(folder / "modules.json", list) if (folder / "modules.json").is_file() else []
    for module in modules:
        if not isinstance(module, dict) or not stays_inside(module.get("path", "")):
            raise CheckpointError(f"modules.json lists {module!r}, which is not a module in its own folder.")
    return [(str(module.get("type")).rpartition(".")[2], module.get("path", "").strip("/")) for module in modules]


def shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{index.name} has no weight_map.")
    for name in weight_map.values():
        if not stays_inside(name) or name in ("", ".") or "/" in name:
            raise CheckpointError(f"{index.name} names {name!r}, which is not a file of its own folder.")
    return sorted(set(weight_map.values()))


def weight_files(folder: Path) -> list[Path]:
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / shard for shard in shard_names(index)]
    return []


def open_tensors(files: Iterable[Path]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for file in files:
        if not file.is_file():
            raise CheckpointError(f"{file.name} is missing. Download or copy the model again.")
        tensors |= open_safetensors(file) if file.suffix == ".safetensors" else _open_pickle(file)
    return tensors


def open_safetensors(path: Path) -> dict[str, Stored]:
    try:
        file = safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise CheckpointError(f"{path.name} is truncated or damaged ({error}). Download or copy it again.") from None

    def read(name: str, rows: slice) -> Tensor:
        if rows == ALL:
            return file.get_tensor(name)
        # The pread backend reads a whole tensor to return a slice, so slices come from a memory map instead.
        # Mapped pages count towards the process's memory, so the map is closed at once.
        with safe_open(path, "pt") as mapped:
            return mapped.get_slice(name)[rows].clone()

    tensors = {}
    for name in file.keys():  # noqa: SIM118
        header = file.get_slice(name)
        if header.get_dtype() not in DTYPES:
            raise CheckpointError(f"{name} in {path.name} has the unsupported type {header.get_dtype()}.")
        tensors[name] = Stored(tuple(header.get_shape()), DTYPES[header.get_dtype()], partial(read, name))
    return tensors


def _open_pickle(path: Path) -> dict[str, Stored]:
    mappable, modified_ns = is_zipfile(path), path.stat().st_mtime_ns  # torch before 1.6 wrote no zip
    bytes_read = 0

    def read(name: str, rows: slice) -> Tensor:
        nonlocal bytes_read
        tensor = Stored.of(_unpickle(path, mappable, modified_ns)[name]).read(rows).clone()
        bytes_read += tensor.nbytes
        if mappable and bytes_read > MAPPED_LIMIT:
            bytes_read = 0
            _unpickle.cache_clear()
        return tensor

    tensors = _unpickle(path, mappable, modified_ns)
    return {name: Stored(tuple(tensor.shape), tensor.dtype, partial(read, name)) for name, tensor in tensors.items()}


@lru_cache(maxsize=1)
def _unpickle(path: Path, mappable: bool, modified_ns: int) -> dict[str, Tensor]:
    """Loads a pickled state dict. `modified_ns` is only part of the cache key, so that a changed file is read again."""
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError, KeyError, IndexError):
        raise CheckpointError(f"{path.name} is damaged, or holds more than tensors, which is unsafe to load.") from None
    if not isinstance(tensors, dict) or not all(isinstance(value, Tensor) for value in tensors.values()):
        raise CheckpointError(f"{path.name} is not a state dict of tensors.")
    return tensors
