"""Hessians for weights that a forward pass uses more than once. They come from the float model, over every call."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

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
    """Yields each job, set for the size of its sample, and its Hessian.

    A batch's calls read the same tokens, so only the longest of them counts towards that size.
    """
    for group in within_memory(jobs, lambda job: job.encoding.columns, HESSIAN_BYTES):
        sums = {job.weight.name: HessianSum() for job in group}
        sum_of = {module: sums[job.weight.name] for module, job in job_of.items() if job.weight.name in sums}
        longest = {total: Counter[int]() for total in sums.values()}  # in tokens, by the batch's id
        for given in each_input(sum_of, calibration.run, calibration.own_batches):
            before = (total := sum_of[given.module]).count
            with without_autocast():
                total.add(given)
            longest[total] |= Counter({id(given.batch): total.count - before})
        for job in group:
            tokens = sum(calibration.ranks.gather(longest[total := sums[job.weight.name]].total()))
            method = job.method.for_sample(job.encoding.columns / max(tokens, 1))
            hessian = total.mean(job.weight.name, calibration.ranks)
            yield replace(job, method=method, excess=total.excess), hessian
