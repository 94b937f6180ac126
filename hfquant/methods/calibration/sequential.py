"""Quantizes a model's weights as it runs on calibration data, as GPTQ does, but for any architecture.

blocks.py divides the model, walk.py takes the batches from block to block, and stages.py quantizes each block's layers.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import nn
from transformers import PreTrainedModel

from hfquant.common.devices import work_device
from hfquant.formats import Parts
from hfquant.methods.base import Job
from hfquant.methods.calibration.batches import Calibration, observable
from hfquant.methods.calibration.blocks import divide
from hfquant.methods.calibration.effort import EFFORTS, Effort
from hfquant.methods.calibration.experts import is_routed
from hfquant.methods.calibration.journal import Journal
from hfquant.methods.calibration.repeated import hessians_over_all_calls
from hfquant.methods.calibration.stand_in import has_integer_kernels, tolerate_stand_ins
from hfquant.methods.calibration.tables import encode_table, is_only_looked_up
from hfquant.methods.calibration.torch_state import without_autocast
from hfquant.methods.calibration.walk import Walk

Encoded = Iterator[tuple[Job, Parts]]


def encode_jobs(jobs: list[Job], calibration: Callable[[], Calibration], effort: Effort = EFFORTS["high"]) -> Encoded:
    """Yields each job with its parts. `calibration` is called only if some method needs a Hessian."""
    tables = {job.weight.name for job in jobs if job.output_hessian and is_only_looked_up(job.weight)}
    if layers := [job for job in jobs if job.method.observes == "hessian" and job.weight.name not in tables]:
        layers = [replace(job, refines=effort.refines) for job in layers]
        yield from _encode_layers(layers, calibration(), effort)
    for job in jobs:
        if job.weight.name in tables:
            yield job, encode_table(job)
        elif job.method.observes != "hessian":
            yield job, _encode(job, job.observed)


@without_autocast()
def _encode(job: Job, observed: object) -> Parts:
    return job.method.encode(job, observed)


@torch.no_grad()
def _encode_layers(jobs: list[Job], calibration: Calibration, effort: Effort) -> Encoded:
    """Encodes the jobs in the order that the model runs. One that no batch reaches is rounded without a Hessian."""
    find, ranks = calibration.model.get_submodule, calibration.ranks
    uses = [(use, job) for job in jobs for use in job.weight.uses if observable(use) or is_routed(job)]
    job_at = {(find(use.layer), use.parameter): job for use, job in uses}
    job_of = {module: job for (module, _), job in job_at.items()}
    remaining = {job.weight.name: job for job in jobs}
    with _without_kv_cache(calibration.model):
        blocks, repeated = divide(job_of, calibration)
        repeated, done = [job for job in repeated if not is_routed(job)], {}
        for job, hessian in hessians_over_all_calls(repeated, job_of, calibration):
            done[job.weight.name] = _encode(replace(job, ranks=ranks), hessian)
            yield remaining.pop(job.weight.name), done[job.weight.name]

        settings = effort, [(job.weight.name, repr(job.method), job.output_hessian is None) for job in jobs]
        journal = Journal(calibration.folder_for(settings), ranks)
        may_stand_in = effort.may_stand_in and tolerate_stand_ins(jobs) and has_integer_kernels(work_device())
        for name, parts in Walk(calibration, effort, blocks, job_at, done, journal, may_stand_in).encode():
            if name in remaining:
                yield remaining.pop(name), parts
    for job in remaining.values():
        yield job, _encode(job, None)


@contextmanager
def _without_kv_cache(model: nn.Module) -> Iterator[None]:
    """A decoder that serves as an embedder would otherwise fill a cache with every block's keys, for every batch."""
    with ExitStack() as cleanup:
        for module in model.modules():
            if isinstance(module, PreTrainedModel) and getattr(module.config, "use_cache", False):
                cleanup.callback(setattr, module.config, "use_cache", True)
                module.config.use_cache = False
        yield
