"""Binds csrc/stand_in.c, which makes int8 matrices quickly. Every tensor is float32, on the CPU."""

import ctypes
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor

from hfquant.formats import Parts
from hfquant.formats.rotated import GROUP
from hfquant.kernels.cpu.library import Backend


class _Rows(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("rows", "columns")),
        *((name, c_void_p) for name in ("values", "offset", "gain", "rotated", "codes", "scale")),
    )


def round_int8(backend: Backend, values: Tensor, offset: Tensor, column_scale: Tensor) -> Parts:
    """Returns the int8 format's per-row parts for values of [rows, columns], in that basis."""
    (rows, columns), threads = values.shape, torch.get_num_threads()
    assert offset.shape == column_scale.shape == (columns,)
    given = {"values": values, "offset": offset, "gain": 1 / column_scale}
    tensors = {name: tensor.to("cpu", torch.float32).contiguous() for name, tensor in given.items()}
    new = tensors["values"].new_empty
    parts = {"codes": new(rows, columns, dtype=torch.int8), "scale": new(rows)}
    tensors |= parts | {"rotated": new(threads, columns + GROUP)}
    arguments = _Rows(rows, columns, **{name: tensor.data_ptr() for name, tensor in tensors.items()})
    backend.library.hfquant_round_int8(ctypes.addressof(arguments), threads)
    return parts


def transpose(backend: Backend, x: Tensor, gains: Tensor, out: Tensor) -> None:
    """Writes (x * gains[:, None]).T to `out`, whose rows are contiguous. torch's copy is much slower."""
    x, gains = x.contiguous(), gains.contiguous()
    assert (out.shape, gains.shape, out.stride(1)) == (x.shape[::-1], x.shape[:1], 1)
    assert all(tensor.is_cpu and tensor.dtype is torch.float32 for tensor in (x, gains, out))
    addresses = x.data_ptr(), gains.data_ptr(), out.data_ptr()
    backend.library.hfquant_transpose(*addresses, *x.shape, out.stride(0), torch.get_num_threads())
