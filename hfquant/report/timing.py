"""Speed as a ratio of runs taken in turns, so that a noisy machine slows both sides alike."""

import platform
import re
import statistics
import time
from pathlib import Path
from typing import Any

import torch

from hfquant.report.results import Timing
from hfquant.tasks.base import Workload

TURN_SECONDS = 0.15  # short calls repeat for this long, so that the caches are the model's own
TOTAL_SECONDS = 3.0
MIN_ROUNDS = 3


def turn(workload: Workload, model: Any) -> float:
    times: list[float] = []
    while sum(times) < TURN_SECONDS or not times:
        start = time.perf_counter()
        workload.run(model)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def fastest(workload: Workload, baselines: dict[str, Any]) -> str:
    """Among the float models. A half-precision one that cannot run here is out."""
    times = {}
    for name, model in baselines.items():
        try:
            turn(workload, model)
            times[name] = turn(workload, model) if len(baselines) > 1 else 0.0
        except RuntimeError:
            if name == "float32":
                raise
    return min(times, key=times.__getitem__)


def time_against(workload: Workload, baseline: str, reference: Any, model: Any) -> Timing:
    turn(workload, model)
    rounds: list[tuple[float, float]] = []
    end = time.perf_counter() + TOTAL_SECONDS
    while len(rounds) < MIN_ROUNDS or time.perf_counter() < end:
        rounds.append((turn(workload, reference), turn(workload, model)))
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
