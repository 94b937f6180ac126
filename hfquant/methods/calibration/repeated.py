"""Hessians for weights that a forward pass uses more than once. They come from the float model, over every call."""

from collections.abc import Iterator

from torch import Tensor, nn

from hfquant.methods.base import Job
from hfquant.methods.calibration.batches import Calibration
from hfquant.methods.calibration.hessian import HessianSum, within_memory
from hfquant.methods.calibration.runner import each_input
from hfquant.methods.calibration.torch_state import without_autocast

HESSIAN_BYTES = 1 << 31  # the most that one pass over the data accumulates; further weights take another pass


def hessians_over_all_calls(
    jobs: list[Job], job_of: dict[nn.Module, Job], calibration: Calibration
) -> Iterator[tuple[Job, Tensor | None]]:
    for group in within_memory(jobs, lambda job: job.encoding.columns, HESSIAN_BYTES):
        sums = {job.weight.name: HessianSum() for job in group}
        sum_of = {module: sums[job.weight.name] for module, job in job_of.items() if job.weight.name in sums}
        for given in each_input(sum_of, calibration.run, calibration.own_batches):
            with without_autocast():
                sum_of[given.module].add(given)
        for job in group:
            yield job, sums[job.weight.name].mean(job.weight.name, calibration.ranks)
