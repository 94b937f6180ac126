"""Settles what int8-static can only learn from data: folded norms, input ranges, and the layers left dynamic."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import cached_assets_path
from pydantic import BaseModel, ValidationError
from torch import Tensor, nn

from hfquant import __version__
from hfquant.checkpoint.manifest import Activation
from hfquant.checkpoint.original import Original
from hfquant.checkpoint.reader import Stored
from hfquant.checkpoint.staging import replacing
from hfquant.data.samples import digest
from hfquant.methods.base import Job
from hfquant.methods.batch_norm import find_folds, scale_and_shift
from hfquant.methods.calibration import Calibration
from hfquant.methods.int8 import RoundInt8
from hfquant.methods.static import RoundStatic
from hfquant.methods.statistics import Observation, Place, Smoother, observe
from hfquant.plan import Plan
from hfquant.progress import log


class Statistics(BaseModel):
    """All that a pass over the data gives. No clipping strategy has touched it, so any can reuse it."""

    folds: dict[str, str]
    observations: list[tuple[Place, Observation]]


def settle_ranges(plan: Plan, calibration: Calibration) -> Plan:
    static = {job.weight.uses[0].layer: job.method for job in plan.jobs if isinstance(job.method, RoundStatic)}
    convolutions = [name for name in static if isinstance(calibration.model.get_submodule(name), nn.Conv1d | nn.Conv2d)]
    path = _statistics_path(plan, calibration, static)
    statistics = _read(path)
    foldable = [name for name in convolutions if static[name].fold_batch_norm]
    folds = statistics.folds if statistics else find_folds(calibration, foldable)
    original = _folded(plan.original, calibration.model, folds)
    jobs = [replace(job, stored=original.tensors[job.weight.name]) for job in plan.jobs]
    outputs = _output_places(calibration.model, folds) if convolutions else {}

    if statistics is None:
        places: dict[Place, Smoother | None] = dict.fromkeys(outputs.values())
        smoothers = {
            (job.weight.uses[0].layer, "input"): job.method.smoother(job)
            for job in jobs
            if isinstance(job.method, RoundStatic)
        }
        statistics = Statistics(folds=folds, observations=list(observe(calibration, places | smoothers).items()))  # type: ignore[operator]
        _write(statistics, path)
    observed = dict(statistics.observations)
    method = next(iter(static.values()))
    activations = [
        Activation(
            layer=name, kind=_kind(calibration.model, name), peak=max(map(abs, method.range(observed[place].values)))
        )
        for name, place in outputs.items()
        if place in observed
    ]
    if convolutions and (first := observed.get((convolutions[0], "input"))):
        activations.insert(0, Activation(layer="", kind="input", peak=first.peak))
    return replace(plan, original=original, jobs=[_settled(job, observed) for job in jobs], activations=activations)


def _settled(job: Job, observed: dict[Place, Observation]) -> Job:
    if not isinstance(job.method, RoundStatic):
        return job
    seen = observed.get((job.weight.uses[0].layer, "input"))
    if seen is None or (
        "linear" in job.weight.kinds and job.method.predicted_error(job, seen) > job.method.dynamic_above
    ):
        return replace(job, method=RoundInt8())
    return replace(job, observed=seen)


def _folded(original: Original, model: nn.Module, folds: dict[str, str]) -> Original:
    tensors = dict(original.tensors)
    for convolution, norm in folds.items():
        scale, shift = scale_and_shift(model, convolution, norm)  # type: ignore[misc]
        weight, bias = tensors[f"{convolution}.weight"], tensors.get(f"{convolution}.bias")
        tensors[f"{convolution}.weight"] = Stored(weight.shape, torch.float32, partial(_scaled_rows, weight, scale))
        tensors[f"{convolution}.bias"] = Stored.of(shift if bias is None else shift + scale * bias.load().cpu())
        tensors = {name: stored for name, stored in tensors.items() if not name.startswith(f"{norm}.")}
    return replace(original, tensors=tensors, folded=folds)


def _scaled_rows(weight: Stored, scale: Tensor, rows: slice) -> Tensor:
    return weight.read(rows).cpu().float() * scale[rows].view(-1, *[1] * (len(weight.shape) - 1))


def _output_places(model: nn.Module, folds: dict[str, str]) -> dict[str, Place]:
    """Of each layer of a convolutional network that does anything. A folded convolution's output is its norm's."""
    idle = nn.Identity | nn.Flatten | nn.modules.dropout._DropoutNd
    leaves = [name for name, module in model.named_modules() if not (module._modules or isinstance(module, idle))]
    return {name: (folds.get(name, name), "output") for name in leaves if name not in folds.values()}


def _kind(model: nn.Module, name: str) -> str:
    module = model.get_submodule(name)
    return next(
        (cls for cls in type(module).__mro__[:-2] if cls.__module__.startswith("torch.nn") and cls.__name__[0] != "_"),
        type(module),
    ).__name__


def _statistics_path(plan: Plan, calibration: Calibration, static: dict[str, RoundStatic]) -> Path:
    weights = {name: [digest(piece) for piece in stored.pieces()] for name, stored in plan.original.tensors.items()}
    batches = [digest((batch.positional, batch.arguments)) for batch in calibration.batches]
    settings = {name: (method.smoothing, method.fold_batch_norm) for name, method in static.items()}
    config: Any = getattr(calibration.model, "config", None)
    structure = repr(calibration.model), config.to_json_string() if hasattr(config, "to_json_string") else ""
    return (
        cached_assets_path("hfquant", "statistics")
        / f"{digest((__version__, structure, weights, batches, settings))}.json"
    )


def _read(path: Path) -> Statistics | None:
    try:
        statistics = Statistics.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None
    log.info("Reusing the statistics of this model on this data")
    return statistics


def _write(statistics: Statistics, path: Path) -> None:
    try:
        with replacing(path) as partial:
            partial.write_text(statistics.model_dump_json())
    except OSError as error:
        log.warning("The statistics could not be saved for reuse: %s.", error.strerror)
