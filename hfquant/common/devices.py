"""The device that calibration and training run on, and the memory that is free there."""

import ctypes
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import psutil
import torch

from hfquant.errors import InputError

CPU = torch.device("cpu")
CGROUPS = Path("/sys/fs/cgroup")
# For cgroups v2 and v1: the files of a group's limit and usage, and the entries of memory.stat that can be reclaimed.
CGROUP_FILES = (
    ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)

_chosen: ContextVar[torch.device | None] = ContextVar("device", default=None)


def work_device() -> torch.device:
    """Returns the device that `working_on` chose, or else the current GPU if there is one."""
    device = _chosen.get() or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


@contextmanager
def working_on(name: str | None) -> Iterator[None]:
    """Makes `cpu`, `cuda` or `cuda:N` the work device within the block. None leaves the choice to `work_device`."""
    if name is not None and not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise InputError(f"{name!r} is not a device that hfquant calibrates on. Give cpu, cuda, or one such as cuda:1.")
    device = None if name is None else torch.device(name)
    if device and device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"There is no device {name}: torch finds {count or 'no'} CUDA GPUs on this machine.")
    token = _chosen.set(device)
    try:
        yield
    finally:
        _chosen.reset(token)


def free_memory(device: torch.device = CPU) -> int:
    """Returns the bytes that can still be allocated on a GPU, or on the host within any container's limit."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _cgroups())])


def total_memory(device: torch.device = CPU) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroups())])


def release_memory() -> None:
    """Gives freed memory back to the system. glibc would keep it, and take new pages for the next large tensor."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _cgroups() -> Iterator[tuple[int, int]]:
    """Yields the limit and the use of each group that binds this process: its own, and those above it."""
    membership = Path("/proc/self/cgroup")
    lines = [line.split(":", 2) for line in membership.read_text().splitlines()] if membership.exists() else []
    for controller, limit_file, usage_file, reclaimable in CGROUP_FILES:
        own = Path(next((path for _, names, path in lines if controller in names.split(",")), "/").lstrip("/"))
        for folder in (CGROUPS / controller / group for group in (own, *own.parents)):
            if (folder / limit_file).exists() and (limit := (folder / limit_file).read_text().strip()).isdecimal():
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = sum(int(stat.get(name, 0)) for name in reclaimable)
                yield int(limit), int((folder / usage_file).read_text()) - cached
