"""Joins chunks of rows into larger slabs for GPTQ on a GPU, where more rows cost no more kernel launches."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

BYTES_PER_WEIGHT = 128  # about twice what the solver's float64 copies of a weight, and its codes, take at their peak

Chunk = tuple[Tensor, ...]  # tensors whose first axis is the same rows; the first holds a value for each weight


def slab_weights(device: torch.device) -> int:
    """Returns how many weights fit on the device at once. A CPU gets zero, and so rounds one chunk at a time."""
    if device.type != "cuda":
        return 0
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + cached) // BYTES_PER_WEIGHT


def map_in_slabs(function: Callable[..., Chunk], chunks: Iterable[Chunk], hessian: Tensor | None) -> Iterator[Chunk]:
    """Yields `function(*chunk)` for each chunk, but calls it on as many at once as the Hessian's device has room for.

    `function` must treat each row on its own. Chunks go to the device and back one by one, to bound host memory.
    """
    device = torch.device("cpu") if hessian is None else hessian.device
    room, weights = slab_weights(device), 0
    slab: list[Chunk] = []
    for chunk in chunks:
        slab.append(tuple(tensor.to(device) for tensor in chunk))
        weights += chunk[0].numel()
        if weights + chunk[0].numel() > room:
            yield from _apply(function, slab)
            slab, weights = [], 0
    if slab:
        yield from _apply(function, slab)


def _apply(function: Callable[..., Chunk], slab: list[Chunk]) -> Iterator[Chunk]:
    rows = [len(chunk[0]) for chunk in slab]
    results = function(*(torch.cat(tensors) for tensors in zip(*slab, strict=True)))
    for pieces in zip(*(result.split(rows) for result in results), strict=True):
        yield tuple(piece.cpu() for piece in pieces)
