"""Binds the trellis format's encoder, csrc/trellis_search.c."""

import ctypes
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor

from hfquant.errors import InputError
from hfquant.kernels.cpu.library import load_library, supported, why_unsupported

WINDOW = 16  # the search reads the feedback this many columns at a time, and so a little past its end


class _Search(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("rows", "width", "bits")),
        *((name, c_void_p) for name in ("values", "feedback", "importance", "restarts", "levels", "states", "choices")),
    )


def require_search() -> ctypes.CDLL:
    library = load_library()
    if isinstance(library, str) or not supported():
        raise InputError(f"hfquant cannot make the trellis format here, because {why_unsupported()}. Use int4 or pq.")
    return library


def search(values: Tensor, factor: Tensor, restarts: Tensor, levels: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds a block of [rows, width] so that |(values - rounded) @ inverse(factor)|^2 is about the least.

    Paths begin at `states`, and at state 0 wherever `restarts` is true. Returns each value's choice, which is
    parity * len(levels) + code, and the states at which the paths end. Both are uint8, on the CPU.
    """
    (rows, width), diagonal = values.shape, factor.diagonal()
    assert (factor.shape, restarts.shape, states.shape) == ((width, width), (width,), (rows,))
    feedback = torch.nn.functional.pad((factor / diagonal[:, None]).flatten(), (0, WINDOW))
    floats = {"values": values, "feedback": feedback, "importance": diagonal**-2, "levels": levels}
    tensors = {name: tensor.to("cpu", torch.float32).contiguous() for name, tensor in floats.items()}
    tensors |= {"restarts": restarts.to("cpu", torch.uint8, copy=True), "states": states.to(torch.uint8, copy=True)}
    tensors["choices"] = tensors["states"].new_empty(rows, width)
    addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
    arguments = _Search(rows, width, len(levels).bit_length() - 1, **addresses)
    status = require_search().hfquant_search_trellis(ctypes.addressof(arguments), torch.get_num_threads())
    assert status == 0, f"a block of {width} columns is too wide"
    return tensors["choices"], tensors["states"]
