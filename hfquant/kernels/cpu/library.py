"""Finds the C library and picks an instruction set, once."""

import ctypes
import os
import platform
import warnings
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch  # noqa: F401  (loaded first, so that the library shares its OpenMP runtime)

from hfquant.errors import InputError, suggest

INSTRUCTION_SETS = ("avx2", "avx_vnni", "avx512_vnni", "neon_dot")  # numbered as in common.h; later is faster
FALLBACK = "torch"


class Backend(NamedTuple):
    library: ctypes.CDLL
    instruction_set: int


@cache
def load_library() -> ctypes.CDLL | str:
    """The library, or why there is none."""
    path = next(Path(__file__).parent.glob("libhfquant*.so"), None)
    if path is None:
        return "its C library was not built; install a C compiler, then reinstall hfquant"
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        return f"its C library does not load ({error})"


def supported() -> list[str]:
    library = load_library()
    if isinstance(library, str):
        return []
    return [name for number, name in enumerate(INSTRUCTION_SETS) if library.hfquant_supports(number)]


@cache
def backend() -> Backend | None:
    """The best that this machine has, or what HFQUANT_KERNEL names. None means the torch fallback."""
    library, choices = load_library(), [FALLBACK, *supported()]
    name = os.environ.get("HFQUANT_KERNEL") or choices[-1]
    if name not in choices:
        raise InputError(f"HFQUANT_KERNEL={name} cannot run on this machine. {suggest(name, choices)}")
    if name != FALLBACK and not isinstance(library, str):
        return Backend(library, INSTRUCTION_SETS.index(name))
    if not os.environ.get("HFQUANT_KERNEL"):
        reason = library if isinstance(library, str) else f"it has no kernel for this {platform.machine()} CPU"
        warnings.warn(f"hfquant is running on its slow path, because {reason}.", stacklevel=2)
    return None


def kernel_name() -> str:
    chosen = backend()
    return INSTRUCTION_SETS[chosen.instruction_set] if chosen else FALLBACK
