"""Finds the C library and picks an instruction set, once."""

import ctypes
import os
import platform
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hfquant.errors import InputError, suggest

INSTRUCTION_SETS = ("avx2", "avx_vnni", "avx512_vnni", "neon_dot")  # numbered as in common.h; later is faster
FALLBACK = "torch"

# Each function's argument types. The last two are the instruction set and the thread count. They are called with the
# GIL held, and release it themselves: csrc/interpreter.h says why.
ENTRY_POINTS = {
    "hfquant_run": (c_void_p, c_void_p, c_void_p, c_void_p, c_int64, c_int, c_int),
    "hfquant_linear": (c_void_p, c_void_p, c_void_p, c_int64, c_int, c_int),
    "hfquant_routed_linear": (c_void_p, c_void_p, c_void_p, c_int64, c_void_p, c_int64, c_int64, c_int, c_int),
    "hfquant_convolve": (c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p, c_int, c_int, c_int),
    "hfquant_lookup": (c_void_p, c_void_p, c_void_p, c_int64, c_int, c_int),
}
ENCODERS: dict[str, tuple[Any, ...]] = {  # each one's result, then its arguments, which end with the thread count
    "hfquant_search_trellis": (c_int64, c_void_p, c_int),
    "hfquant_search_grids": (c_int64, c_void_p, c_int),
    "hfquant_search_codebook": (c_int64, c_void_p, c_int),
    "hfquant_round_int8": (None, c_void_p, c_int),
    "hfquant_transpose": (None, c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_int),
}
INTERPRETER = ("PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals", "PyThread_get_thread_ident")
BAD_INPUT, OUT_OF_MEMORY = -1, -2


class Backend(NamedTuple):
    library: ctypes.CDLL
    instruction_set: int


@cache
def load_library() -> ctypes.CDLL | str:
    """Returns the loaded C library, or the reason why it cannot be loaded."""
    pattern, compiler = ("*.dll", "MinGW-w64 or Clang") if sys.platform == "win32" else ("*.so", "a C compiler")
    path = next(Path(__file__).parent.glob(f"libhfquant{pattern}"), None)
    if path is None:
        return f"its C library was not built; install {compiler}, then reinstall hfquant"
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return f"its C library does not load ({error})"
    for name, arguments in ENTRY_POINTS.items():
        setattr(library, name, ctypes.PYFUNCTYPE(c_int64, *arguments)((name, library)))
    for name, (result, *others) in ENCODERS.items():
        setattr(library, name, ctypes.CFUNCTYPE(result, *others)((name, library)))
    interpreter = (getattr(ctypes.pythonapi, name) for name in INTERPRETER)
    library.hfquant_use_interpreter(*interpreter, ctypes.c_ulong(threading.main_thread().ident or 0))
    library.hfquant_use_openmp(*_torchs_openmp())
    return library


def _torchs_openmp() -> list[Any]:
    """Returns the three functions that threads.c needs from torch's OpenMP runtime, or three Nones.

    A lookup in torch's own library also searches those that it is linked to. LLVM's and Intel's runtimes export GCC's
    entry points too, except on Windows.
    """
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
    if sys.platform != "win32" and torch.backends.openmp.is_available():
        for path in Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*"):
            with suppress(OSError, AttributeError):
                return [getattr(ctypes.CDLL(str(path)), name) for name in names]
    return [None] * len(names)


def supported() -> list[str]:
    library = load_library()
    if isinstance(library, str):
        return []
    return [name for number, name in enumerate(INSTRUCTION_SETS) if library.hfquant_supports(number)]


def why_unsupported() -> str:
    library = load_library()
    return library if isinstance(library, str) else f"it has no kernel for this {platform.machine()} CPU"


def choose(is_right: Callable[[Backend], bool]) -> Backend | None:
    """Returns the fastest backend that passes `is_right`, or the one that HFQUANT_KERNEL names. None means torch."""
    library, names = load_library(), supported()
    if asked := os.environ.get("HFQUANT_KERNEL"):
        if asked not in (*names, FALLBACK):
            raise InputError(f"HFQUANT_KERNEL={asked} cannot run on this machine. {suggest(asked, [*names, FALLBACK])}")
        names = [name for name in names if name == asked]
    for name in reversed(names):
        assert not isinstance(library, str)
        if is_right(candidate := Backend(library, INSTRUCTION_SETS.index(name))):
            return candidate
        warnings.warn(f"hfquant's {name} kernel disagrees with its reference here, so a slower one runs.", stacklevel=2)
    if not (asked or names):
        warnings.warn(f"hfquant is running on its slow path, because {why_unsupported()}.", stacklevel=2)
    return None
