"""Writes a GGUF file's tensors in any order.

The `gguf` package writes the header, but wants the tensors in the file's order. Calibration finishes them in another,
so each goes straight to its own offset, and none waits in memory.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from hfquant.checkpoint.writer import TensorWriter
from hfquant.targets.gguf.file.contents import Metadata
from hfquant.targets.gguf.file.reader import aligned, tensor_bytes

Slots = Mapping[str, tuple[tuple[int, ...], GGMLQuantizationType]]  # shapes in torch's order, names in the file's


def header_bytes(metadata: Metadata, slots: Slots) -> int:
    """The size of all that precedes the tensors' data. It does not depend on their types."""
    with TemporaryDirectory() as folder:
        return _write_header(Path(folder) / "header.gguf", metadata, slots)


def data_bytes(slots: Slots) -> int:
    return sum(aligned(tensor_bytes(*slot)) for slot in slots.values())


class GgufWriter(TensorWriter):
    """Writes the header at once. A tensor is then stored as its raw bytes, whatever its dtype and shape."""

    def __init__(self, path: Path, metadata: Metadata, slots: Slots) -> None:
        super().__init__({})
        self.add_file(path, metadata, slots)

    def add_file(self, path: Path, metadata: Metadata, slots: Slots) -> None:
        end = _write_header(path, metadata, slots)
        for name, slot in slots.items():
            self.unwritten[name] = path, end, tensor_bytes(*slot)
            end += aligned(tensor_bytes(*slot))
        os.truncate(path, end)


def _write_header(path: Path, metadata: Metadata, slots: Slots) -> int:
    """Returns the offset at which the data starts."""
    header = gguf.GGUFWriter(path, "")
    header.kv_data[0] = dict(metadata)
    for name, (shape, kind) in slots.items():
        # Beside `raw_dtype`, any numpy type but uint8 means that the shape counts weights, not bytes.
        header.add_tensor_info(name, shape, np.dtype(np.float32), tensor_bytes(shape, kind), raw_dtype=kind)
    try:
        header.write_header_to_file()
        header.write_kv_data_to_file()
        header.write_ti_data_to_file()
    finally:
        header.close()
    return aligned(path.stat().st_size)
