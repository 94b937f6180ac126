"""Tells whether other work took the CPU during a timing, from the operating system's own accounts.

Timing two models in turns does not cancel such work out. A thread that loses its core holds up all the others at every
barrier, so the model with more barriers suffers more, and the ratio can double. The spread of the times does not show
that either, since a steady load gives steady times.
"""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil

TOLERATED = 0.2  # the share of one core that other work may take from the timed threads; a median hides that much
TICK_SECONDS = 1 / 64 if psutil.WINDOWS else 0.01  # the unit in which a core's time is counted
PATIENCE_SECONDS = 15.0  # the time to spend on disturbed timings before the machine counts as busy
SHORTEST_WATCH_SECONDS = 0.3  # in less time, the ticks are too coarse to show other work
CGROUP_STATISTICS = Path("/sys/fs/cgroup/cpu.stat")

Result = TypeVar("Result")


class BusyError(Exception):
    """A timing stayed disturbed. Its text completes "Speed was not measured, because ..."."""


@dataclass(frozen=True)
class CpuAccounts:
    """The operating system's running totals of CPU time, in seconds. `cores` and `throttlings` are counts."""

    clock: float
    cores: int  # how many cores this process may run on
    used: float  # the time that all programs used on those cores
    own: float  # the time used by this process, and by the children that it has waited for
    stolen: float = 0  # the time that a hypervisor took from those cores
    container_used: float = 0
    throttlings: int = 0  # how often the container has run out of its CPU quota

    @classmethod
    def now(cls) -> "CpuAccounts":
        process, every_core = psutil.Process(), psutil.cpu_times(percpu=True)
        allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(every_core))
        cores = [times for number, times in enumerate(every_core) if number in allowed] or every_core
        lines = CGROUP_STATISTICS.read_text().splitlines() if os.access(CGROUP_STATISTICS, os.R_OK) else []
        container, children = dict(map(str.split, lines)), os.times()
        return cls(
            clock=time.monotonic(),
            cores=len(cores),
            used=sum(times.user + times.system + getattr(times, "nice", 0) for times in cores),
            own=time.process_time() + children.children_user + children.children_system,
            stolen=sum(getattr(times, "steal", 0) for times in cores),
            container_used=int(container.get("usage_usec", 0)) / 1e6,
            throttlings=int(container.get("nr_throttled", 0)),
        )


def disturbance(start: CpuAccounts, end: CpuAccounts, threads: int) -> str | None:
    """What took the CPU from `threads` timed threads between two readings, if anything did."""
    elapsed, own, used = end.clock - start.clock, end.own - start.own, end.used - start.used
    rounding = TICK_SECONDS * math.sqrt(end.cores + 2)  # each core's count and the children's two err independently
    allowance, spare = TOLERATED * elapsed + rounding, max(0, end.cores - threads) * elapsed
    if used - own - spare > allowance:
        return f"other programs used {(used - own) / elapsed:.1f} of its {end.cores} CPU cores"
    if end.throttlings > start.throttlings and end.container_used - start.container_used - own > allowance:
        return "other programs used up its container's CPU quota"
    if (stolen := end.stolen - start.stolen) > TOLERATED * (used + stolen) + rounding:
        return f"its host gave {stolen / (used + stolen):.0%} of its CPU time to other work"
    return None


class LoadWatch:
    """Repeats a timing until other work leaves it undisturbed. One watch wastes about `PATIENCE_SECONDS` in all."""

    def __init__(self, threads: int, in_subprocess: bool = False) -> None:
        self.threads, self.in_subprocess = threads, in_subprocess
        self.wasted_seconds = 0.0

    def undisturbed(self, measure: Callable[[], Result]) -> Result:
        """Returns the first undisturbed result of `measure`, or raises `BusyError`, but never after only one try."""
        is_retake = False
        while True:
            began = start = CpuAccounts.now()
            result = measure()
            if self.in_subprocess:
                if psutil.WINDOWS:  # Windows counts no child's time, so only a pause after the run is judged
                    start = CpuAccounts.now()
                time.sleep(max(0, start.clock + SHORTEST_WATCH_SECONDS - time.monotonic()))
            end = CpuAccounts.now()
            if not (cause := disturbance(start, end, self.threads)):
                return result
            self.wasted_seconds += end.clock - began.clock
            if is_retake and self.wasted_seconds > PATIENCE_SECONDS:
                raise BusyError(f"the machine was busy: {cause}")
            is_retake = True
