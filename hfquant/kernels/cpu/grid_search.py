"""Binds the search among a block's candidate grids, csrc/grid_search.c."""

import ctypes
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor

from hfquant.kernels.cpu.library import Backend

CANDIDATES = 16


class _Search(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("rows", "width", "lowest", "bins", "table_stride", "is_uniform")),
        *((name, c_void_p) for name in ("values", "scale", "offset", "feedback", "importance", "level_of_bin")),
        *((name, c_void_p) for name in ("code_of_bin", "codes", "best", "rounded")),
    )


def search(
    backend: Backend, lowest: int, is_uniform: bool, code_of_bin: Tensor, floats: dict[str, Tensor | None]
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the codes, the winning candidates and the rounded values. The arguments are as the C struct has them."""
    tensors = {name: x.to("cpu", torch.float32).contiguous() for name, x in floats.items() if x is not None}
    (width, rows), (tables, bins) = tensors["values"].shape, code_of_bin.shape
    shapes = {"scale": (rows, CANDIDATES), "offset": (rows, CANDIDATES), "feedback": (width, width)}
    shapes |= {"importance": (width,), "level_of_bin": (tables, bins), "values": (width, rows)}  # type: ignore[dict-item]
    assert tables in (1, CANDIDATES) and all(x.shape == shapes[name] for name, x in tensors.items())
    codes, best = code_of_bin.new_empty(rows, width), code_of_bin.new_empty(rows, dtype=torch.int64)
    tensors |= {
        "code_of_bin": code_of_bin,
        "codes": codes,
        "best": best,
        "rounded": torch.empty_like(tensors["values"]),
    }
    addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
    arguments = _Search(rows, width, lowest, bins, bins * (tables > 1), is_uniform, **addresses)
    status = backend.library.hfquant_search_grids(ctypes.addressof(arguments), torch.get_num_threads())
    assert status == 0, f"a block of {width} columns is too wide"
    return codes, best, tensors["rounded"]
