"""Completes a plan from activation statistics: folds batch norms, fixes input ranges, and leaves some layers dynamic.

The statistics are cached on disk if the model has a fingerprint, so another clipping strategy needs no new pass.
"""

from dataclasses import replace
from functools import partial
from typing import cast

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor, nn

from hfquant.checkpoint.manifest import Activation
from hfquant.checkpoint.reader import Stored
from hfquant.common.progress import log
from hfquant.layers.folding import KEPT
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.base import Job
from hfquant.methods.calibration.batch_norm import find_folds, scale_and_shift
from hfquant.methods.calibration.batches import Calibration
from hfquant.methods.calibration.fingerprint import fingerprint
from hfquant.methods.calibration.saved import Saved
from hfquant.methods.calibration.statistics import Observation, Place, Smoother, observe
from hfquant.methods.smoothing import SmoothingMethod
from hfquant.methods.static import RoundStatic
from hfquant.recipes.plan import Plan


class Statistics(BaseModel):
    """The cached result of calibration. It is taken before clipping, so every strategy can reuse it."""

    folds: dict[str, str]
    observations: list[tuple[Place, Observation]]


def settle_ranges(plan: Plan, calibration: Calibration) -> Plan:
    """The plan with folded float weights, each job's input statistics, and the output peaks for the HPVM export."""
    model = calibration.model
    methods = {
        job.weight.layer: cast(SmoothingMethod, job.method) for job in plan.jobs if job.method.observes == "ranges"
    }
    convolutions = [name for name in methods if isinstance(model.get_submodule(name), nn.Conv1d | nn.Conv2d)]
    static = {name: cast(RoundStatic, methods[name]) for name in convolutions}  # only int8-static observes convolutions
    foldable = [name for name in convolutions if static[name].fold_batch_norm]
    settings = foldable, {name: method.smoothing for name, method in methods.items()}
    saved = Saved("statistics", fingerprint(plan.float_weights, calibration, settings))
    statistics = _read(saved)
    folds = statistics.folds if statistics else find_folds(calibration, foldable)
    float_weights = _folded(plan.float_weights, model, folds)
    jobs = [replace(job, stored=float_weights.tensors[job.weight.name]) for job in plan.jobs]
    outputs = _output_places(model, folds) if convolutions else {}

    if statistics is None:
        places: dict[Place, Smoother | None] = dict.fromkeys(outputs.values())
        tied: dict[Place, list[str]] = {}
        for job in jobs:
            if job.method.observes == "ranges":
                places[job.weight.layer, "input"] = methods[job.weight.layer].smoother(job)
                tied[job.weight.layer, "input"] = [use.layer for use in job.weight.uses]
        statistics = Statistics(folds=folds, observations=list(observe(calibration, places, tied).items()))
        _write(statistics, saved)
    observed = dict(statistics.observations)
    activations = []
    if convolutions and (first := observed.get((convolutions[0], "input"))):
        activations.append(Activation(layer="", kind="input", peak=first.peak))
        for name, place in outputs.items():
            if place in observed:
                low, high = static[convolutions[0]].range(observed[place].values)
                activations.append(Activation(layer=name, kind=_kind(model.get_submodule(name)), peak=max(-low, high)))
    return replace(
        plan, float_weights=float_weights, jobs=[_settled(job, observed) for job in jobs], activations=activations
    )


def _settled(job: Job, observed: dict[Place, Observation]) -> Job:
    if not isinstance(job.method, SmoothingMethod):
        return job
    seen = observed.get((job.weight.layer, "input"))
    method = job.method.settle(job, seen)
    return replace(job, method=method, observed=seen if method.observes else None)


def _folded(float_weights: FloatWeights, model: nn.Module, folds: dict[str, str]) -> FloatWeights:
    """Folds each norm into its convolution, as weight * scale and bias * scale + shift, and drops its statistics."""
    tensors = dict(float_weights.tensors)
    for convolution, norm in folds.items():
        scale, shift = scale_and_shift(model, convolution, norm)  # type: ignore[misc]
        weight, bias = tensors[f"{convolution}.weight"], tensors.get(f"{convolution}.bias")
        tensors[f"{convolution}.weight"] = Stored(weight.shape, torch.float32, partial(_scaled_rows, weight, scale))
        tensors[f"{convolution}.bias"] = Stored.of(shift if bias is None else shift + scale * bias.load().cpu())
        kept = {f"{norm}.{name}" for name in KEPT}
        tensors = {name: stored for name, stored in tensors.items() if name in kept or not name.startswith(f"{norm}.")}
    return replace(float_weights, tensors=tensors, folded=folds)


def _scaled_rows(weight: Stored, scale: Tensor, rows: slice) -> Tensor:
    return weight.read(rows).cpu().float() * scale[rows].view(-1, *[1] * (len(weight.shape) - 1))


def _output_places(model: nn.Module, folds: dict[str, str]) -> dict[str, Place]:
    """Returns where to observe each leaf module's output. A folded convolution's is observed after its batch norm."""
    idle = nn.Identity | nn.Flatten | nn.modules.dropout._DropoutNd
    leaves = [name for name, module in model.named_modules() if not (module._modules or isinstance(module, idle))]
    return {name: (folds.get(name, name), "output") for name in leaves if name not in folds.values()}


def _kind(module: nn.Module) -> str:
    """The name of the torch.nn class that the module is or derives from, or else of its own class."""
    known = (cls for cls in type(module).__mro__[:-2] if getattr(nn, cls.__name__, None) is cls)
    return next(known, type(module)).__name__


def _read(saved: Saved) -> Statistics | None:
    hessians, text = saved.read() or ({}, "")
    try:
        found = Statistics.model_validate_json(text)
    except ValidationError:
        return None
    log.info("Reusing the statistics of this model on this data")
    for i, (place, seen) in enumerate(found.observations):
        found.observations[i] = place, replace(seen, hessian=hessians.get(str(i)))
    return found


def _write(statistics: Statistics, saved: Saved) -> None:
    """Hessians are saved as tensors, keyed by their observation's index, and the rest as JSON."""
    hessians = {str(i): seen.hessian for i, (_, seen) in enumerate(statistics.observations) if seen.hessian is not None}
    rest = [(place, replace(seen, hessian=None)) for place, seen in statistics.observations]
    saved.write(hessians, Statistics(folds=statistics.folds, observations=rest).model_dump_json())
