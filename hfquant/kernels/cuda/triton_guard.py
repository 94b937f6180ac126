"""Launches Triton kernels, and falls back to torch if Triton cannot compile them on this machine.

Triton compiles at first launch, with a C compiler, Python's headers, a writable cache and a ptxas that knows the GPU.
"""

import warnings
from importlib import import_module
from typing import Any

import torch

# Kept for the process, since under torch.compile each call binds its kernel afresh.
failed = False


def launch(name: str, *arguments: Any) -> Any | None:
    """Calls a launcher of `triton_kernels`. None means that Triton does not work here, and torch must do the job."""
    global failed
    if failed:
        return None
    try:
        return getattr(import_module("hfquant.kernels.cuda.triton_kernels"), name)(*arguments)
    except torch.OutOfMemoryError:  # no fault of Triton's, and a smaller batch may follow
        raise
    except Exception as error:  # Triton's errors share no base class with those of the tools that it runs
        failed = True
        cause = f"{type(error).__name__}: {error}"
        warnings.warn(f"Triton does not work here, so hfquant uses slower GPU kernels. {cause}", stacklevel=2)
        return None
