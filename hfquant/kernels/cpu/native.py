"""The kernel that runs one layer in C. It checks every shape and dtype first, because the C code does not."""

import ctypes
from math import prod
from typing import Any

import torch
from torch import Tensor

from hfquant.formats import Matrix
from hfquant.formats.static import StaticInt8
from hfquant.kernels.base import PLAIN_TENSORS, Kernel, Window
from hfquant.kernels.cpu.library import BAD_INPUT, INSTRUCTION_SETS, OUT_OF_MEMORY, Backend
from hfquant.kernels.cpu.matrix import describe


def is_plain(x: Any) -> bool:
    return type(x) in PLAIN_TENSORS and x.dtype is torch.float32 and x.is_cpu


class NativeKernel(Kernel):
    def __init__(self, matrix: Matrix, bias: Tensor | None, backend: Backend) -> None:
        super().__init__(matrix, bias)
        self.name, self.backend = INSTRUCTION_SETS[backend.instruction_set], backend
        self.rows, self.columns = matrix.rows, matrix.columns
        self.struct = describe(matrix.format, self.rows, self.columns, self.plain_tensors())
        self.is_static = self.convolves = isinstance(matrix.format, StaticInt8)

    def linear(self, x: Tensor) -> Tensor:
        *leading, columns = x.shape
        if columns == self.columns and is_plain(x):
            # C multiplies the GPU's formats in float, so their inputs are rounded here, as a GPU would.
            inputs = x if self.is_static else self.matrix.format.round_inputs(x, self.matrix.parts)
            y = x.new_empty(*leading, self.rows)
            self.call(self.backend.library.hfquant_linear, inputs.contiguous(), y, prod(leading))
            return y
        if columns == self.columns and x.is_floating_point() and is_plain(wide := x.float()):
            return self.linear(wide).to(x.dtype)
        return super().linear(x)  # torch raises its usual error, or handles the tensor subclass

    def routed_linear(self, x: Tensor, chosen: Tensor, experts: int) -> Tensor | None:
        format, (rows, rest) = self.matrix.format, divmod(self.rows, experts)
        are_ids = type(chosen) in PLAIN_TENSORS and chosen.is_cpu and chosen.dtype is torch.int64 and chosen.ndim == 2
        fits = are_ids and x.shape == (len(chosen), self.columns) and chosen.numel() and x.is_floating_point()
        if not fits or not is_plain(wide := x.float()) or self.is_static or rest or rows % format.strip:
            return None
        inputs, chosen = format.round_inputs(wide, self.matrix.parts).contiguous(), chosen.contiguous()
        y, routing = wide.new_empty(chosen.numel(), rows), (chosen.data_ptr(), chosen.shape[1], experts)
        self.call(self.backend.library.hfquant_routed_linear, inputs, y, len(x), *routing)
        return y.to(x.dtype)

    def convolve(self, x: Tensor, down: Window, across: Window) -> Tensor | None:
        count, channels, height, width = x.shape
        taps = down.kernel * across.kernel
        fits = is_plain(x) and (taps, taps * channels) == (self.struct.taps, self.columns)
        if not (fits and down.fits(height) and across.fits(width)):
            return None
        is_nchw = x.is_contiguous() or not x.is_contiguous(memory_format=torch.channels_last)
        layout = torch.contiguous_format if is_nchw else torch.channels_last
        shape = count, self.rows, down.outputs(height), across.outputs(width)
        y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)
        geometry = height, width, (ctypes.c_int64 * 8)(*down, *across), is_nchw
        status = self.call(
            self.backend.library.hfquant_convolve, x.contiguous(memory_format=layout), y, count, *geometry
        )
        return None if status == BAD_INPUT else y  # with patches, a NaN reaches just the outputs that see it

    def lookup(self, ids: Tensor) -> Tensor:
        if ids.dtype not in (torch.int64, torch.int32) or not ids.is_cpu or type(ids) not in PLAIN_TENSORS:
            return super().lookup(ids)
        ids = ids.long().contiguous()
        y = ids.new_empty(*ids.shape, self.columns, dtype=torch.float32)
        if self.call(self.backend.library.hfquant_lookup, ids, y, ids.numel()) == BAD_INPUT:
            raise IndexError(f"index out of range: ids {ids.min()} to {ids.max()}, in an embedding of {self.rows} rows")
        return y

    def call(self, entry_point: Any, x: Tensor, y: Tensor, count: int, *geometry: Any) -> int:
        operands = ctypes.addressof(self.struct), x.data_ptr(), y.data_ptr(), count, *geometry
        status = entry_point(*operands, self.backend.instruction_set, torch.get_num_threads()) if count else 0
        if status == OUT_OF_MEMORY:
            raise MemoryError("no memory for the kernel's scratch space")
        return status
