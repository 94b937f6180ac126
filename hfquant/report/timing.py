"""Times two models in alternating turns and reports the ratio, so that a drift in the clock rate cancels out."""

import platform
import re
import statistics
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn

from hfquant.report.machine_load import LoadWatch
from hfquant.report.results import Timing
from hfquant.tasks.base import Workload

TURN_SECONDS = 0.15  # a short call repeats for this long, so that it is timed with its own weights in the CPU caches
TOTAL_SECONDS = 3.0
MIN_ROUNDS = 3


def turn(workload: Workload, model: nn.Module) -> float:
    """Repeats the workload for `TURN_SECONDS`, and returns the median time of one run, in seconds."""
    times: list[float] = []
    while sum(times) < TURN_SECONDS or not times:
        start = time.perf_counter()
        workload.run(model)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def fastest(workload: Workload, baselines: dict[str, nn.Module], watch: LoadWatch | None = None) -> str:
    """The dtype of the fastest float model. A half-precision one that cannot run on this machine is skipped."""
    times, watch = {}, watch or LoadWatch(torch.get_num_threads())
    for name, model in baselines.items():
        try:
            turn(workload, model)
            times[name] = watch.undisturbed(partial(turn, workload, model)) if len(baselines) > 1 else 0.0
        except RuntimeError:
            if name == "float32":
                raise
    return min(times, key=times.__getitem__)


def time_against(
    workload: Workload, baseline: str, reference: nn.Module, model: nn.Module, watch: LoadWatch | None = None
) -> Timing:
    """After a warm-up, times `reference` and then `model` in each round. `baseline` names the reference's dtype.

    Only undisturbed rounds count. Raises `BusyError` if the machine stays too busy for them.
    """

    def one_round() -> tuple[float, float, float]:
        start = time.perf_counter()
        return turn(workload, reference), turn(workload, model), time.perf_counter() - start

    turn(workload, model)
    rounds: list[tuple[float, float]] = []
    spent, watch = 0.0, watch or LoadWatch(torch.get_num_threads())
    while len(rounds) < MIN_ROUNDS or spent < TOTAL_SECONDS:
        before, after, seconds = watch.undisturbed(one_round)
        rounds.append((before, after))
        spent += seconds
    ratios = [before / after for before, after in rounds]
    return Timing(
        workload=workload.name,
        description=workload.description,
        count=workload.count,
        unit=workload.unit,
        baseline=baseline,
        source_seconds=statistics.median(before for before, _ in rounds),
        seconds=statistics.median(after for _, after in rounds),
        speedup=statistics.median(ratios),
        lowest=min(ratios),
        highest=max(ratios),
        rounds=len(rounds),
    )


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()
