"""Binds the search of ggml's IQ codebooks, csrc/codebook_search.c."""

import ctypes
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor

from hfquant.kernels.cpu.library import Backend

CANDIDATES, SIGN_GROUP = 8, 8


class _Search(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("rows", "width", "points", "group", "levels", "even_signs")),
        *((name, c_void_p) for name in ("values", "scales", "magnitudes", "feedback", "corners")),
        *((name, c_void_p) for name in ("halves", "codebook", "codes", "best")),
    )


def search(backend: Backend, points: Tensor, even_signs: bool, floats: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the codes and the winning candidates. The arguments are as the C struct has them."""
    tensors = {name: x.to("cpu", torch.float32).contiguous() for name, x in floats.items()}
    (rows, width), (count, group), levels = tensors["values"].shape, points.shape, len(tensors["magnitudes"])
    assert tensors["scales"].shape == (rows, CANDIDATES)
    assert tensors["feedback"].shape == tensors["corners"].shape == (width, width)
    halves = points.view(count, 2, -1) @ levels ** torch.arange(group // 2 - 1, -1, -1)
    codes, best = torch.empty(rows, width, dtype=torch.uint8), torch.empty(rows, dtype=torch.int64)
    tensors |= {"halves": halves.to(torch.uint8), "codebook": points.to(torch.uint8), "codes": codes, "best": best}
    addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
    arguments = _Search(rows, width, count, group, levels, even_signs, **addresses)
    status = backend.library.hfquant_search_codebook(ctypes.addressof(arguments), torch.get_num_threads())
    assert status == 0, f"a block of {width} columns, or a codebook of {levels} levels, is too large"
    return codes, best
