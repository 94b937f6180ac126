"""RMS normalisation in one call, where a model's own code takes seven operations."""

from collections.abc import Callable, Mapping
from ctypes import c_float, c_int, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from hfquant.kernels import cpu
from hfquant.kernels.cpu.native import is_plain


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
        y = torch.empty_like(x)
        c_norm(
            x.data_ptr(),
            weight.data_ptr(),
            y.data_ptr(),
            x.numel() // columns,
            columns,
            epsilon,
            torch.get_num_threads(),
        )
        return y

    return rms_norm
