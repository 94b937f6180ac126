"""Weights that a forward pass uses more than once: ALBERT's shared block, a loop, or a weight tied between layers.

Their later inputs depend on their own outputs, so sequential calibration cannot wait for all of them. Their Hessians
come from the float model instead, summed over every call.
"""

from collections import deque
from collections.abc import Iterator

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hfquant.methods.base import Job
from hfquant.methods.calibration.batches import Calibration
from hfquant.methods.calibration.fingerprint import is_library_code
from hfquant.methods.calibration.hessian import HessianSum, within_memory
from hfquant.methods.calibration.runner import each_input
from hfquant.methods.calibration.torch_state import without_autocast
from hfquant.tasks import Batch

HESSIAN_BYTES = 1 << 31  # the most that one pass over the data accumulates; further weights take another pass


def find_repeated(job_of: dict[nn.Module, Job], calibration: Calibration) -> list[Job]:
    """Returns the jobs whose layers sequential calibration would pause at more than once.

    Arbitrary code may loop or branch on its data, so every batch is traced. The libraries' own architectures repeat
    layers by their config or their input's size, so for them the largest batch is enough.
    """
    batches = [max(calibration.batches, key=_elements)] if is_library_code(calibration.model) else calibration.batches
    traces = [deque(given.module for given in each_input(job_of, calibration.run, [batch])) for batch in batches]
    order = {module: i for i, module in enumerate(calibration.model.modules())}
    seen, repeated = set(), {}
    while traces := [trace for trace in traces if trace]:
        job = job_of[min((trace[0] for trace in traces), key=order.__getitem__)]
        if job.weight.name in seen:
            repeated[job.weight.name] = job
        seen.add(job.weight.name)
        for trace in traces:
            if job_of[trace[0]] is job:
                trace.popleft()
    return list(repeated.values())


def hessians_over_all_calls(
    jobs: list[Job], job_of: dict[nn.Module, Job], calibration: Calibration
) -> Iterator[tuple[Job, Tensor | None]]:
    for group in within_memory(jobs, lambda job: job.encoding.columns, HESSIAN_BYTES):
        sums = {job.weight.name: HessianSum() for job in group}
        sum_of = {module: sums[job.weight.name] for module, job in job_of.items() if job.weight.name in sums}
        for given in each_input(sum_of, calibration.run, calibration.batches):
            with without_autocast():
                sum_of[given.module].add(given)
        for job in group:
            yield job, sums[job.weight.name].mean(job.weight.name)


def _elements(batch: Batch) -> int:
    return sum(leaf.numel() for leaf in tree_leaves((batch.positional, batch.arguments)) if isinstance(leaf, Tensor))
