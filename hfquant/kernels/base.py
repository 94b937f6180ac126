"""The reference kernel, which decodes and then multiplies. It defines every kernel's result, and runs on any device."""

import warnings
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from hfquant.formats import Matrix, Slot

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)  # other subclasses may have no memory behind them


@cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=3)


class Window(NamedTuple):
    """A convolution's kernel size, stride, dilation and padding along one axis."""

    kernel: int
    stride: int = 1
    dilation: int = 1
    padding: int = 0

    def outputs(self, size: int) -> int:
        return (size + 2 * self.padding - (self.kernel - 1) * self.dilation - 1) // self.stride + 1

    def fits(self, size: int) -> bool:
        """Whether the window is valid, and has at least one output on an input of this size."""
        return min(size, self.kernel, self.stride, self.dilation) > 0 and self.padding >= 0 and self.outputs(size) > 0


class Kernel:
    """A matrix and a bias, bound to the code that multiplies by them. Subclasses replace what they can do faster."""

    name = "torch"
    convolves = False

    def __init__(self, matrix: Matrix, bias: Tensor | None) -> None:
        self.matrix, self.bias = matrix, bias
        self.holds_copies = False  # a kernel with copies would miss a change to the tensors, so is not cached

    def linear(self, x: Tensor) -> Tensor:
        """Multiplies [..., columns] to [..., rows]. It decodes a chunk at a time, to avoid a whole float matrix."""
        if not x.is_floating_point():
            raise TypeError(f"a quantized layer takes floating-point inputs, not {x.dtype}")
        inputs = self.matrix.format.round_inputs(x.float(), self.matrix.parts)
        y = torch.cat([inputs @ chunk.decode().T for chunk in self.matrix.chunks()], -1)
        return (y if self.bias is None else y + self.bias).to(x.dtype)

    def routed_linear(self, x: Tensor, chosen: Tensor, experts: int) -> Tensor | None:
        """Multiplies each of [tokens, columns] by its `chosen` [tokens, top_k] of the stacked experts.

        The result is [tokens * top_k, rows / experts]. None means that the caller must loop over the experts.
        """
        return None

    def convolve(self, x: Tensor, down: Window, across: Window) -> Tensor | None:
        """Convolves NCHW images directly. None means that the caller must gather patches (im2col) for `linear`."""
        return None

    def lookup(self, ids: Tensor) -> Tensor:
        """Returns the decoded rows for ids of any shape, as float32 [..., columns]."""
        # index_select refuses a negative id, as nn.Embedding does; plain indexing would wrap around.
        rows = torch.arange(self.matrix.rows, device=ids.device).index_select(0, ids.flatten())
        return self.matrix.take(rows).decode().view(*ids.shape, self.matrix.columns)

    def plain_tensors(self, widen: bool = True) -> dict[str, Tensor]:
        """Returns the parts and the bias, checked against the layout and contiguous, for native code to read.

        With `widen`, half-precision tensors are cast to float32.
        """
        layout = self.matrix.format.layout(self.matrix.rows, self.matrix.columns)
        tensors = dict(self.matrix.parts)
        if self.bias is not None:
            layout["bias"], tensors["bias"] = Slot((self.matrix.rows,), torch.float32), self.bias
        for name, slot in layout.items():
            given = tensors[name]
            same_kind = given.dtype == slot.dtype or (slot.dtype == torch.float32 and given.is_floating_point())
            if given.shape != slot.shape or not same_kind or given.device != self.matrix.parts["codes"].device:
                raise RuntimeError(
                    f"a quantized layer's {name} is {given.dtype} {list(given.shape)} on {given.device}, "
                    f"but must be {slot.dtype} {list(slot.shape)} on the device of its codes"
                )
            tensors[name] = given.detach().to(slot.dtype if widen else given.dtype).contiguous()
            self.holds_copies |= tensors[name].data_ptr() != given.data_ptr()
        return tensors
