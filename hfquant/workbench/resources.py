"""Tells what a conversion needs, and holds that against what this machine has, before any of the work starts."""

from functools import partial
from pathlib import Path

import psutil

from hfquant.common.atomic import require_space
from hfquant.common.devices import free_memory, work_device
from hfquant.common.progress import duration, log
from hfquant.errors import InputError
from hfquant.methods.calibration.needs import FLOPS_PER_WEIGHT, Work, cpu_rates
from hfquant.report.results import Needs, Report


def needs_of(planned: Report, work: Work | None) -> Needs:
    """Returns a dry run's estimates. Each of a result's variants is a calibration of its own."""
    result, files = (
        sum(variant.bytes for variant in planned.variants) or planned.weight_bytes,
        len(planned.variants) or 1,
    )
    held = psutil.Process().memory_info().rss
    disk = partial(Needs, download_bytes=planned.source_bytes, result_bytes=result)
    if work is None:  # it streams a tensor at a time
        weights = [layer.weights for layer in (planned.variants[0] if planned.variants else planned).layers]
        seconds = files * sum(weights) * FLOPS_PER_WEIGHT / 2 / cpu_rates().floats
        return disk(seconds=round(seconds), memory_bytes=held + 4 * max(weights, default=0))
    on_gpu = work_device().type == "cuda"
    return disk(
        effort=work.effort.name,
        tokens=work.tokens,
        seconds=round(files * work.seconds()),
        memory_bytes=held + max(work.sampling_memory(), work.memory()),
        gpu_bytes=work.memory() * on_gpu,
        progress_bytes=work.disk(result),
    )


def require_memory(work: Work) -> None:
    """Raises unless the work fits in the memory that is free now."""
    device = work_device()
    if (needed := work.least_memory()) > (free := free_memory(device)):
        place, other = (
            ("this machine or its container", "") if device.type == "cpu" else (f"{device}", " --device cpu,")
        )
        lower = "" if work.effort.name == "low" else " a lower --effort,"
        raise InputError(
            f"Calibrating at --effort {work.effort.name} needs about {needed / 1e9:.1f} GB of memory, and {place} has "
            f"{free / 1e9:.1f} GB free. Try{lower}{other} fewer calibration_tokens in the recipe, or a recipe that "
            "needs no data, such as int4-rounded."
        )


def require_disk(work: Work, result_bytes: int, folder: Path, progress: Path) -> None:
    """Raises unless the saved progress fits, beside the result in `folder` if the two are on one disk."""
    disk = next(path for path in (progress, *progress.parents) if path.exists())
    saved = sum(file.stat().st_size for file in progress.rglob("*") if file.is_file())
    needed = work.disk(result_bytes) - saved + result_bytes * (disk.stat().st_dev == folder.stat().st_dev)
    require_space(disk, needed, "the result and calibration's saved progress, which HF_ASSETS_CACHE can move")


def announce(work: Work, ranks: int) -> None:
    if (seconds := work.seconds() / ranks) >= 60:
        message = "At --effort %s, calibrating on up to %s tokens may take %s"
        log.info(message, work.effort.name, f"{work.tokens:,}", duration(seconds))


def announce_search(work: Work, sensitivity_tokens: int) -> None:
    """Logs the time that `auto` may take: to measure sensitivities once, and then to calibrate each mix."""
    if (first := work.search_seconds(sensitivity_tokens) + work.seconds()) >= 60:
        message = "At --effort %s, the search may take %s for its first mix, and %s for any other"
        log.info(message, work.effort.name, duration(first), duration(work.seconds()))
