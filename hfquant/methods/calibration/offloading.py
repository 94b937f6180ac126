"""Moves tensors to disk, so that calibration's memory does not grow with the model's depth or with its tokens."""

import mmap
import tempfile
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hfquant.methods.calibration.journal import naming_a_full_disk

ACTIVATION_BYTES = 1 << 28  # that a backward pass may keep in memory
SMALLEST_APART = 1 << 18  # bytes
SPARE_MAPPINGS = 8


@contextmanager
def activations_on_disk(folder: Path | None) -> Iterator[None]:
    """Within the block, what autograd saves for the backward pass goes to a file, once it passes ACTIVATION_BYTES."""
    held = 0

    def pack(x: Tensor) -> Any:
        nonlocal held
        is_activation = type(x) is Tensor and not isinstance(x._base, nn.Parameter) and x.layout is torch.strided
        held += x.nbytes * is_activation
        if held <= ACTIVATION_BYTES or not is_activation or not x.numel():
            return x.detach(), x._version, None
        with naming_a_full_disk(folder or Path(tempfile.gettempdir())):
            place = file.seek(0, 2)
            file.write(_bytes_of(copy := _dense(x.detach())))
        return torch.empty_like(copy, device="meta"), place, x.device

    def unpack(packed: Any) -> Tensor:
        x, number, device = packed
        if device is None:
            if x._version != number:  # autograd checks this itself only where there are no hooks
                raise RuntimeError("a tensor that the backward pass needs has been changed in place")
            return x
        file.seek(number)
        file.readinto(_bytes_of(x := torch.empty_like(x, device="cpu")))
        return x.to(device)

    with tempfile.TemporaryFile(dir=folder) as file, torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield


def kept_on_disk(x: Tensor, folder: Path | None) -> Tensor:
    """Returns a copy that is mapped from a nameless file, so that the system can take its memory back at any time."""
    with naming_a_full_disk(folder or Path(tempfile.gettempdir())), tempfile.NamedTemporaryFile(dir=folder) as file:
        file.write(_bytes_of(x.contiguous()))  # a full disk fails here, and not at a later read
        file.flush()
        return torch.from_file(file.name, shared=True, size=x.numel(), dtype=x.dtype).view_as(x)


class OwnPages:
    """Keeps large tensors in pages of their own.

    On the heap, a tensor that stays for a whole block lands in the gap that a wider, passing one has left. The next
    wide one then takes new memory, so the heap would grow by the widest layer's activations for every batch.
    """

    def __init__(self) -> None:
        # The pages of the last few tensors that were freed. New pages cost a fault each: several times the copy.
        self._spare: deque[mmap.mmap] = deque(maxlen=SPARE_MAPPINGS)

    def keep(self, x: Tensor) -> Tensor:
        if x.nbytes < SMALLEST_APART or not x.is_contiguous():
            return x
        if fitting := [pages for pages in list(self._spare) if len(pages) == x.nbytes]:
            self._spare.remove(pages := fitting[-1])
        else:
            pages = mmap.mmap(-1, x.nbytes, access=mmap.ACCESS_COPY)
        weakref.finalize(view := memoryview(pages), self._spare.append, pages)  # the tensor's storage holds the view
        return torch.frombuffer(view, dtype=x.dtype).view_as(x).copy_(x)


def _dense(x: Tensor) -> Tensor:
    """Returns the values on the CPU with no gaps between them, and their axes in the same order in memory."""
    has_gaps = torch.empty_like(x, device="meta").stride() != x.stride()
    return x.to("cpu", copy=has_gaps)


def _bytes_of(x: Tensor) -> memoryview:
    return x.as_strided([x.numel()], [1]).view(torch.uint8).numpy().data
