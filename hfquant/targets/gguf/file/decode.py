"""A written GGUF file's tensors as the source model's weights, to measure fidelity where llama.cpp is absent."""

from collections import defaultdict
from functools import partial
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from hfquant.checkpoint.reader import Stored
from hfquant.errors import InputError
from hfquant.loader.float_weights import FloatWeights
from hfquant.targets.gguf.file.contents import Contents, FileTensor
from hfquant.targets.gguf.file.reader import TensorOnDisk, read_gguf

VALUES_AT_ONCE = 1 << 22  # the decoders make several temporary arrays of this size

Part = tuple[FileTensor, TensorOnDisk]


def decoded_weights(path: Path, layout: Contents, float_weights: FloatWeights) -> dict[str, Stored]:
    """A replacement for `float_weights.tensors`. Tensors and rows that the file does not hold are the source's.

    If the file stores a tied weight twice, the head's copy is used, since it has more effect on the logits.
    """
    on_disk = read_gguf(path).tensors
    parts: dict[str, list[Part]] = defaultdict(list)
    for tensor in sorted(layout.tensors, key=lambda tensor: tensor.name == "output.weight"):
        if tensor.name not in on_disk or on_disk[tensor.name].shape != tensor.shape:
            raise InputError(f"{path.name} does not hold {tensor.name} with the shape {list(tensor.shape)}.")
        if tensor.source is not None:
            parts[tensor.source].append((tensor, on_disk[tensor.name]))
    sources = float_weights.tensors
    return sources | {
        key: Stored(sources[key].shape, torch.float32, partial(_read, sources[key], parts[key])) for key in parts
    }


def _read(source: Stored, parts: list[Part], wanted: slice) -> Tensor:
    first, on_disk = parts[0]
    if len(parts) == 1 and first.rows is None and not first.transposed and len(source.shape) == len(first.shape) == 2:
        start, stop, step = wanted.indices(source.shape[0])  # so that a large embedding is read in pieces
        return _decode(first, on_disk, start, stop)[::step]

    is_covered = any(tensor.rows is None for tensor, _ in parts)
    values = torch.empty(source.shape) if is_covered else source.load().to(torch.float32, copy=True).contiguous()
    for tensor, on_disk in parts:
        target = values.T if tensor.transposed else values
        target = target.flatten(0, -2) if target.ndim > 2 else target
        decoded = _decode(tensor, on_disk, 0, prod(tensor.shape[:-1]))
        if tensor.rows is None:
            target.copy_(decoded.reshape(target.shape))
        else:
            target[tensor.rows] = decoded.reshape(len(tensor.rows), *target.shape[1:])
    return values[wanted] if values.ndim else values


def _decode(tensor: FileTensor, on_disk: TensorOnDisk, start: int, stop: int) -> Tensor:
    columns = tensor.shape[-1]
    values, step = torch.empty(max(stop - start, 0), columns), max(1, VALUES_AT_ONCE // columns)
    for row in range(start, stop, step):
        values[row - start : row - start + step] = on_disk.rows(row, min(row + step, stop))
    return values.sub_(tensor.offset)
