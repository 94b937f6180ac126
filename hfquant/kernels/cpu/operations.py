"""Float operations between the quantized layers that are slow enough to have kernels of their own."""

from collections.abc import Callable, Mapping
from ctypes import c_float, c_int, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from hfquant.kernels import cpu
from hfquant.kernels.base import Window
from hfquant.kernels.cpu.native import c_windows, is_plain


def rms_norm_kernel(parameters: Mapping[str, Any], epsilon: float) -> Callable[[Tensor], Tensor] | None:
    """For plain float32 inputs. The weight is looked up at each call, since it may be replaced."""
    if (backend := cpu.backend()) is None:
        return None
    c_norm = backend.library.hfquant_rms_norm
    c_norm.argtypes, c_norm.restype = [c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_float, c_int], None

    def rms_norm(x: Tensor) -> Tensor:
        weight = parameters["weight"]
        if not (is_plain(weight) and weight.shape == x.shape[-1:] and weight.is_contiguous() and x.numel()):
            return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=epsilon) * weight
        x, columns = x.contiguous(), x.shape[-1]
        y, rows = torch.empty_like(x), x.numel() // columns
        c_norm(x.data_ptr(), weight.data_ptr(), y.data_ptr(), rows, columns, epsilon, torch.get_num_threads())
        return y

    return rms_norm


def max_pool_kernel(down: Window, across: Window) -> Callable[[Tensor], Tensor] | None:
    if (backend := cpu.backend()) is None:
        return None
    c_pool = backend.library.hfquant_max_pool
    c_pool.argtypes = [c_void_p, c_void_p, c_int64, c_void_p, c_int]

    def max_pool(x: Tensor) -> Tensor:
        if not (x.ndim == 4 and x.numel() and x.is_contiguous() and (windows := c_windows(x, down, across))):
            kernel, stride, dilation, padding = zip(down, across, strict=True)
            return torch.nn.functional.max_pool2d(x, kernel, stride, padding, dilation)
        y = x.new_empty(*x.shape[:2], down.outputs(x.shape[2]), across.outputs(x.shape[3]))
        if c_pool(x.data_ptr(), y.data_ptr(), len(x) * x.shape[1], windows, torch.get_num_threads()):
            raise MemoryError("no memory for the kernel's scratch space")
        return y

    return max_pool
