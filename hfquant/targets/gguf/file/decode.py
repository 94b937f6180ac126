"""A written GGUF file's tensors as the source model's weights, to measure fidelity where llama.cpp is absent."""

from collections import defaultdict
from functools import partial
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from hfquant.checkpoint.reader import Stored
from hfquant.errors import InputError
from hfquant.loader.float_weights import FloatWeights
from hfquant.targets.gguf.file.contents import Contents, FileTensor
from hfquant.targets.gguf.file.reader import TensorOnDisk, read_gguf
from hfquant.targets.gguf.file.shards import shards_of

VALUES_AT_ONCE = 1 << 22  # the decoders make several temporary arrays of this size


class Part(NamedTuple):
    """Some of a source's values, and where the file has them."""

    tensor: FileTensor
    on_disk: TensorOnDisk
    first_row: int

    def rows(self, start: int, stop: int) -> Tensor:
        columns = self.tensor.shape[-1]
        values, step = torch.empty(max(stop - start, 0), columns), max(1, VALUES_AT_ONCE // columns)
        for done in range(0, len(values), step):
            first = self.first_row + start + done
            values[done : done + step] = self.on_disk.rows(first, first + min(step, len(values) - done))
        return values.neg_().log_() if self.tensor.is_decay else values.sub_(self.tensor.offset)


def decoded_weights(path: Path, layout: Contents, float_weights: FloatWeights) -> dict[str, Stored]:
    """A replacement for `float_weights.tensors`. Tensors and rows that the file does not hold are the source's.

    If the file stores a tied weight twice, the head's copy is used, since it has more effect on the logits.
    """
    on_disk = {name: tensor for shard in shards_of(path) for name, tensor in read_gguf(shard).tensors.items()}
    parts: dict[str, list[Part]] = defaultdict(list)
    for tensor in sorted(layout.tensors, key=lambda tensor: tensor.name == "output.weight"):
        if tensor.name not in on_disk or on_disk[tensor.name].shape != tensor.shape:
            raise InputError(f"{path.name} does not hold {tensor.name} with the shape {list(tensor.shape)}.")
        first_row = 0
        for leaf in tensor.leaves:
            if leaf.source is not None and not leaf.compute:
                parts[leaf.source].append(Part(leaf, on_disk[tensor.name], first_row))
            first_row += prod(leaf.shape[:-1])
    sources = float_weights.tensors
    return sources | {
        key: Stored(sources[key].shape, torch.float32, partial(_read, sources[key], parts[key])) for key in parts
    }


def _read(source: Stored, parts: list[Part], wanted: slice) -> Tensor:
    first = parts[0].tensor
    is_in_place = first.rows is None and first.columns is None and not first.transposed
    if len(parts) == 1 and is_in_place and source.shape == first.shape and len(first.shape) == 2:
        start, stop, step = wanted.indices(source.shape[0])  # so that a large embedding is read in pieces
        return parts[0].rows(start, stop)[::step]

    values = source.load().to(torch.float32, copy=True)
    values = values.mT.contiguous().mT if first.transposed else values.contiguous()  # so that its matrix is a view
    for part in parts:
        tensor, matrix = part.tensor, part.tensor.as_matrix(values)
        rows, columns = (
            torch.arange(size) if chosen is None else chosen
            for size, chosen in zip(matrix.shape, (tensor.rows, tensor.columns), strict=True)
        )
        matrix[rows[:, None], columns] = part.rows(0, prod(tensor.shape[:-1])).view(len(rows), len(columns))
    return values.contiguous()[wanted] if values.ndim else values
