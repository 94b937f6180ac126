"""Estimates how far a model's output moves for a given quantization error in each weight matrix.

Near the float model, the divergence (KL, or one minus the cosine) that a weight error `e` causes is `e^T F e / 2`,
where `F` is the Fisher information. `F` is never formed. gradients.py makes a scalar whose gradient `g` has `F`
as its covariance, so the divergence is the mean of `(g . e)^2 / 2`, and one backward pass a batch serves all layers.

Different rows of a matrix are rounded independently, so their shares add. With inputs `x` and output gradients `dy`,
row `i`'s share of `g . e` is the sum over tokens of `dy[token, i] * (x[token] . e[i])`. The sum comes before the
square: every token meets the same weight error, and a sequence's tokens have similar inputs and gradients, so their
effects reinforce each other. Squaring token by token would miss that, most of all where the output is pooled. If a
weight is used several times, the tokens of all its calls are in the one sum.

It takes two passes, each over its own half of the data. The first finds each layer's Hessian, and draws sample errors
`e[i]` of the kind that rounding and GPTQ would leave. The second finds the gradients along those errors. On the tokens
of its own Hessian, GPTQ would seem to cancel nearly all of a wide layer's error.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import astuple, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hfquant.common.progress import track
from hfquant.formats import Parts
from hfquant.methods.base import Job, Method
from hfquant.methods.calibration.batches import Calibration, observable, without_padding
from hfquant.methods.calibration.error_samples import (
    EmbeddingErrors,
    Errors,
    MatrixErrors,
    Sensitivity,
    squared_gradients_of_experts,
)
from hfquant.methods.calibration.experts import RoutedCall, is_routed
from hfquant.methods.calibration.gradients import OutputGradients
from hfquant.methods.calibration.hessian import LayerInput
from hfquant.methods.calibration.sequential import encode_jobs
from hfquant.methods.calibration.torch_state import without_autocast
from hfquant.methods.gptq import DAMPING, damping_for_sample
from hfquant.methods.int8 import RoundInt8

ExpertErrors = dict[str, MatrixErrors]  # of one module of fused experts, by the name of its parameter


class _Calls:
    """The calls of one weight in one batch. Their gradients are held until the last has arrived, and then squared."""

    def __init__(self, errors: Errors, sequences: int) -> None:
        self.errors, self.sequences = errors, sequences
        self.count = 0
        self.arrived: list[tuple[Tensor, Tensor]] = []  # each call's output gradient, and its input's summary
        self.total: Sensitivity | None = None  # it stays None if the output does not depend on the weight

    def add(self, module: nn.Module, input_summary: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None and gradient.numel():
            if isinstance(module, nn.Conv1d | nn.Conv2d):
                gradient = gradient.movedim(-1 - len(module.kernel_size), -1)
            self.arrived.append((gradient, input_summary))
        if len(self.arrived) == self.count:
            self.finish()

    @without_autocast()
    def finish(self) -> Sensitivity | None:
        if self.arrived:
            # Sequences (or images) have independent scores, so squaring each alone leaves out only terms that average
            # to zero. Where the layout hides them, the batch counts as one: noisier, but still unbiased.
            is_plain = all(gradient.ndim > 1 and len(gradient) == self.sequences for gradient, _ in self.arrived)
            gradient, input_summary = (
                _join([tensor.reshape(self.sequences if is_plain else 1, -1, tensor.shape[-1]) for tensor in tensors])
                for tensors in zip(*self.arrived, strict=True)
            )
            self.total, self.arrived = self.errors.squared_gradients(gradient.float(), input_summary), []
        return self.total


def _join(calls: list[Tensor]) -> Tensor:
    return calls[0] if len(calls) == 1 else torch.cat(calls, 1)  # a head's gradient is too large to copy for nothing


class _Probe(RoundInt8):
    """A method that passes each Hessian to a callback. It rounds to int8, which disturbs later layers little."""

    on_hessian: Callable[[Job, Tensor, float], None]  # also takes the damping that GPTQ would give it
    damping: float = DAMPING

    @property
    def observes(self) -> Literal["hessian"]:
        return "hessian"

    def for_sample(self, columns_per_token: float) -> Method:
        return self.model_copy(update={"damping": self.damping + damping_for_sample(columns_per_token)})

    def encode(self, job: Job, observed: Any) -> Parts:
        if observed is not None:
            self.on_hessian(job, observed, self.damping)
        return super().encode(job, None)


def measure_sensitivity(jobs: list[Job], calibration: Calibration) -> dict[str, Sensitivity]:
    """Returns the sensitivity of each job's weight, by name. A tied weight's is the sum over its layers."""
    for_hessians, for_gradients = calibration.alone().halves()
    layers, experts = _sample_errors(jobs, for_hessians)
    measured = _measure(layers, experts, for_gradients)
    found = {}
    for job in jobs:
        uses = job.weight.uses
        own = dict.fromkeys(layers.get(use.layer) or experts.get(use.layer, {}).get(use.parameter) for use in uses)
        if shares := [measured[one] for one in own if one in measured]:
            found[job.weight.name] = sum(shares, Sensitivity())
    # A weight that could not be observed, such as an unused pooler, gets the median sensitivity per byte. Without a
    # Hessian, it gains nothing from GPTQ.
    sizes = {job.weight.name: job.stored.nbytes for job in jobs}
    per_byte = [astuple(sensitivity * (1 / sizes[name])) for name, sensitivity in found.items()]
    rounded, _, rounded_inputs = torch.tensor(per_byte or [(1.0, 1.0, 1.0)]).median(0).values.tolist()
    return {name: Sensitivity(rounded, rounded, rounded_inputs) * size for name, size in sizes.items()} | found


def _sample_errors(jobs: list[Job], calibration: Calibration) -> tuple[dict[str, Errors], dict[str, ExpertErrors]]:
    """Returns the sample errors of each layer, and of each module of experts.

    Layers that read one weight in the same way share one object. So do a module's experts, with a pooled Hessian.
    """
    layers: dict[str, Errors] = {}
    experts: dict[str, ExpertErrors] = {}
    for job in jobs:
        if tables := [use.layer for use in job.weight.uses if use.kind == "embedding" and use.parameter == "weight"]:
            layers.update(dict.fromkeys(tables, EmbeddingErrors.fit(job)))

    def on_hessian(job: Job, hessian: Tensor, damping: float) -> None:
        errors, uses = MatrixErrors.fit(job, hessian, damping), job.weight.uses
        layers.update({use.layer: errors for use in uses if observable(use)})
        if is_routed(job):
            experts.setdefault(uses[0].layer, {})[uses[0].parameter] = errors

    observed = (job for job in jobs if is_routed(job) or any(map(observable, job.weight.uses)))
    probes = [replace(job, method=_Probe(on_hessian=on_hessian)) for job in observed]
    for _ in track(encode_jobs(probes, lambda: calibration), "Measuring each layer's inputs", len(probes)):
        pass
    return layers, experts


def _measure(
    layers: dict[str, Errors], experts: dict[str, ExpertErrors], calibration: Calibration
) -> dict[Errors, Sensitivity]:
    """Runs the backward passes. Returns half of each weight's squared gradients, averaged over predictions."""
    totals: dict[Errors, Sensitivity] = defaultdict(Sensitivity)
    calls: dict[Errors, _Calls] = {}
    gradients, predictions = OutputGradients(calibration), 0

    @without_autocast()
    def watch(own: Errors, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object) -> object:
        if not (isinstance(output, Tensor) and torch.is_grad_enabled()):
            return output
        x: Any = next((value.detach() for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
        call = calls.setdefault(own, _Calls(own, batch.size))
        call.count += 1
        return gradients.watch(output, partial(call.add, module, own.summarize_input(module, x, output)))

    @without_autocast()
    def watch_experts(
        own: ExpertErrors, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object
    ) -> object:
        if not (isinstance(output, Tensor) and torch.is_grad_enabled()):
            return output
        x, *others = (*args, *kwargs.values())
        if (call := RoutedCall.of(LayerInput(module, x, batch, tuple(others)))) is None:
            return output

        @without_autocast()
        def add(gradient: Tensor) -> None:
            for errors, share in squared_gradients_of_experts(
                module, own, call, without_padding(gradient, batch).float()
            ):
                totals[errors] += share

        return gradients.watch(output, add)

    find = calibration.model.get_submodule  # a shared module has several names
    hooks = {find(layer): partial(watch, own) for layer, own in layers.items()}
    hooks |= {find(layer): partial(watch_experts, own) for layer, own in experts.items()}
    with ExitStack() as cleanup:
        for module, hook in hooks.items():
            cleanup.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        for batch in track(calibration.batches if hooks else [], "Measuring each layer's effect on the output"):
            predictions += gradients.run(batch)
            for own, call in calls.items():
                if (share := call.finish()) is not None:
                    totals[own] += share
            calls.clear()
    return {own: total * (0.5 / predictions) for own, total in totals.items()}
