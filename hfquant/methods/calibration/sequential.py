"""Quantizes a model layer by layer as it runs on calibration data, as GPTQ does, but for any architecture.

Every batch has its own runner, which pauses on reaching a layer that is to be quantized. Once all of them are paused,
that layer's Hessian is known. It is quantized, and the batches resume through the quantized weight. So one forward pass
serves the whole model, each layer sees the errors of those before it, and only one float weight is in memory. Drift
correction runs each batch a second time, through the float weights. Weights that are used repeatedly are done first,
and so are fused experts.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hfquant.formats import Parts
from hfquant.formats.rotated import RotatedFormat
from hfquant.kernels.cpu import backend
from hfquant.layers.view import WeightView
from hfquant.methods.base import Job
from hfquant.methods.calibration.batches import Calibration, observable, work_device
from hfquant.methods.calibration.experts import is_routed, routed_hessians
from hfquant.methods.calibration.hessian import HessianCache, LayerInput, correct_drift
from hfquant.methods.calibration.repeated import find_repeated, hessians_over_all_calls
from hfquant.methods.calibration.runner import BatchRunner, pausing_at, started
from hfquant.methods.calibration.tables import encode_table, is_only_looked_up
from hfquant.methods.calibration.torch_state import without_autocast

KERNEL_PAYS_FROM = 256 * 256  # for a matrix with fewer weights, calling an integer kernel costs more than it saves


def encode_jobs(
    jobs: list[Job], calibration: Callable[[], Calibration], corrects_drift: bool = True
) -> Iterator[tuple[Job, Parts]]:
    """Yields each job with its parts. `calibration` is called only if some method needs a Hessian."""
    tables = [job for job in jobs if job.output_hessian and is_only_looked_up(job.weight)]
    yield from ((job, encode_table(job)) for job in tables)
    jobs = [job for job in jobs if not any(job is table for table in tables)]
    if sequential := [job for job in jobs if job.method.observes == "hessian"]:
        yield from _encode_sequentially(sequential, calibration(), corrects_drift)
    for job in jobs:
        if job.method.observes != "hessian":
            yield job, _encode(job, job.observed)


@without_autocast()
def _encode(job: Job, observed: object) -> Parts:
    return job.method.encode(job, observed)


@torch.no_grad()
def _encode_sequentially(
    jobs: list[Job], calibration: Calibration, corrects_drift: bool
) -> Iterator[tuple[Job, Parts]]:
    """Encodes the jobs in the order that the model runs. One that no batch reaches is rounded without a Hessian."""
    find = calibration.model.get_submodule
    job_of = {find(use.layer): job for job in jobs for use in job.weight.uses if observable(use)}
    remaining = {job.weight.name: job for job in jobs}
    repeated: dict[str, Parts] = {}
    for job, hessian in hessians_over_all_calls(find_repeated(job_of, calibration), job_of, calibration):
        repeated[job.weight.name] = _encode(remaining.pop(job.weight.name), hessian)
        yield job, repeated[job.weight.name]

    for job, pooled in routed_hessians(list(filter(is_routed, jobs)), calibration):
        yield remaining.pop(job.weight.name), _encode(job, pooled)

    pending = {job.weight.name for job in job_of.values()} - repeated.keys()
    batches = calibration.batches if pending else []
    float_batches = batches if corrects_drift and any(job.method.corrects_drift for job in jobs) else []
    order = {module: i for i, module in enumerate(calibration.model.modules())}
    hessians = HessianCache()
    with (
        pausing_at(job_of),
        started(calibration.run, batches) as quantized,
        started(calibration.run, float_batches) as unquantized,
    ):
        while waiting := _inputs(quantized):
            # Batches may pause at different layers, as with experts. The one defined first goes first.
            job = job_of[min((given.module for given in waiting), key=order.__getitem__)]
            name = job.weight.name
            _pass_finished_layers(unquantized, job, job_of, pending)
            paused, paused_float = (
                [r for r in runners if r.waiting and job_of[r.waiting.module] is job]
                for runners in (quantized, unquantized)
            )
            parts = repeated.get(name)
            if name in pending:
                parts = _encode_from_inputs(job, hessians, _inputs(paused), _inputs(paused_float))
                yield remaining.pop(name), parts
                pending.remove(name)
                if not pending:
                    break
            for runners, weight in ((paused, _quantized_weight(job, parts) if parts else None), (paused_float, None)):
                for module in dict.fromkeys(given.module for given in _inputs(runners)):
                    here = [runner for runner in runners if runner.waiting and runner.waiting.module is module]
                    runners = [runner for runner in runners if runner not in here]
                    with _weight_as(module, weight):
                        for runner in here:
                            runner.advance()
    for job in remaining.values():
        yield job, _encode(job, None)


def _inputs(runners: list[BatchRunner]) -> list[LayerInput]:
    return [runner.waiting for runner in runners if runner.waiting]


def _pass_finished_layers(
    runners: list[BatchRunner], due: Job, job_of: dict[nn.Module, Job], pending: set[str]
) -> None:
    """Advances float runners past layers that are done, which they reach if the float model took another branch."""
    for runner in runners:
        while runner.waiting and (job := job_of[runner.waiting.module]) is not due and job.weight.name not in pending:
            runner.advance()


@without_autocast()
def _encode_from_inputs(
    job: Job, hessians: HessianCache, inputs: list[LayerInput], float_inputs: list[LayerInput]
) -> Parts:
    float_inputs = float_inputs if job.method.corrects_drift else []
    hessian, drift = hessians.hessian_and_drift(job.weight.name, inputs, float_inputs)
    return job.method.encode(job if hessian is None or drift is None else correct_drift(job, hessian, drift), hessian)


@without_autocast()
def _quantized_weight(job: Job, parts: Parts) -> Tensor:
    """Returns a WeightView that multiplies in an integer kernel, as the loaded model will, or else decoded values."""
    encoding, matrix = job.encoding, job.matrix(parts)
    has_kernel = isinstance(encoding.format, RotatedFormat) and work_device().type == "cpu" and backend() is not None
    if has_kernel and "conv" not in job.weight.kinds and encoding.rows * encoding.columns >= KERNEL_PAYS_FROM:
        return WeightView(matrix, encoding)
    return encoding.from_matrix(matrix.decode())


@contextmanager
def _weight_as(module: nn.Module, weight: Tensor | None) -> Iterator[None]:
    """Swaps in a weight for the block. None swaps in a copy of the module's own, so one on disk is read only once."""
    own = module._parameters["weight"]
    assert own is not None
    module._parameters["weight"] = own.clone() if weight is None else weight.to(own.device, own.dtype)  # type: ignore[assignment]
    try:
        yield
    finally:
        module._parameters["weight"] = own
