"""Joins chunks of rows into slabs for GPTQ, whose calls for each block of columns cost as much for few rows as many."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

SLAB_WEIGHTS = 1 << 24  # the same on every machine, since a product's last bits, and so the codes, depend on its shape

Chunk = tuple[Tensor, ...]  # tensors whose first axis is the same rows; the first holds a value for each weight


def map_in_slabs(function: Callable[..., Chunk], chunks: Iterable[Chunk], size: int = SLAB_WEIGHTS) -> Iterator[Chunk]:
    """Yields `function(*slab)` for each slab of about `size` weights. `function` must treat each row on its own."""
    slab: list[Chunk] = []
    for chunk in chunks:
        slab.append(chunk)
        if sum(one[0].numel() for one in slab) >= size:
            yield _apply(function, slab)
    if slab:
        yield _apply(function, slab)


def _apply(function: Callable[..., Chunk], slab: list[Chunk]) -> Chunk:
    joined = slab[0] if len(slab) == 1 else [torch.cat(tensors) for tensors in zip(*slab, strict=True)]
    slab.clear()
    return tuple(result.cpu() for result in function(*joined))
