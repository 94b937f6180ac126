"""Carries out a plan: calibrates or fine-tunes as its recipe asks, and encodes each weight."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from huggingface_hub import cached_assets_path
from torch import nn

from hfquant.checkpoint.reader import Stored
from hfquant.common.progress import log, track
from hfquant.common.ranks import Ranks
from hfquant.formats import Parts
from hfquant.methods.base import Job
from hfquant.methods.blocks import BlockMethod
from hfquant.methods.calibration.batches import Calibration, data_digest
from hfquant.methods.calibration.effort import Effort
from hfquant.methods.calibration.fingerprint import fingerprint
from hfquant.methods.calibration.output_hessian import gains_from_output_hessian, output_hessians
from hfquant.methods.calibration.sequential import encode_jobs
from hfquant.methods.calibration.torch_state import without_autocast
from hfquant.methods.training.distillation import Distillation
from hfquant.methods.training.loop import Training
from hfquant.methods.training.noise import QuantNoise
from hfquant.methods.training.stages import Stages
from hfquant.recipes.plan import Plan
from hfquant.recipes.static_ranges import settle_ranges

Encoded = Iterable[tuple[Job, Parts]]
Calibrate = Callable[[int], Calibration]  # takes the number of tokens wanted


def encode(plan: Plan, calibrate: Calibrate, float_copy: Callable[[], nn.Module]) -> tuple[Plan, Encoded]:
    """Returns the final plan, and its weights, which are encoded one at a time as they are iterated.

    Calibration can change the plan, by folding batch norms or leaving a layer dynamic. `calibrate`, and `float_copy`,
    which gives a model to train, are costly and are called only if the recipe needs them.
    """
    if plan.recipe.finetune:
        ranks = Ranks.join()
        return _finetune(plan, calibrate, float_copy(), ranks)
    calibration = cache(lambda: calibrate(plan.calibration_tokens))
    if _gains_from_distillation(plan) and (distillation := Distillation.of(calibration())):
        return _distilled(plan, distillation, float_copy)
    return _one_shot(plan, calibration)


def _gains_from_distillation(plan: Plan) -> bool:
    """Whether the effort allows distillation, and the plan rounds some weight to int4, pq or trellis by GPTQ.

    A plan with static activation ranges is never distilled, since the ranges would not follow the trained scales.
    """
    methods = [job.method for job in plan.jobs]
    is_trainable = any(method.rounds_two_sided and not isinstance(method, BlockMethod) for method in methods)
    suits = is_trainable and all(method.observes != "ranges" for method in methods)
    return suits and plan.effort.distillation_tokens([job.weight for job in plan.jobs]) > 0


def _distilled(plan: Plan, distillation: Distillation, float_copy: Callable[[], nn.Module]) -> tuple[Plan, Encoded]:
    teacher, weights = distillation.teacher, [job.weight for job in plan.jobs]
    encoded = list(
        track(
            encode_at_effort(plan.jobs, lambda: teacher, plan.effort),
            f"Rounding {len(weights)} layers by GPTQ",
            len(weights),
        )
    )
    with torch.inference_mode(False), without_autocast():
        student = float_copy().float().eval().to(next(teacher.model.parameters()).device)
        trained = distillation.run(student, encoded, plan.plain_tensors(), plan.effort.distillation_tokens(weights))
    if trained is None:
        return plan, encoded
    return _with_values_of(plan, student, plan.plain_tensors()), trained


def _one_shot(plan: Plan, calibration: Callable[[], Calibration]) -> tuple[Plan, Encoded]:
    if any(job.method.observes == "ranges" for job in plan.jobs):
        plan = settle_ranges(plan, calibration())
    return plan, encode_at_effort(plan.jobs, calibration, plan.effort)


def encode_at_effort(jobs: list[Job], calibration: Callable[[], Calibration], effort: Effort) -> Encoded:
    """Yields each encoded weight, with two-sided rounding and drift correction where the effort allows."""
    two_sided = [job.weight for job in jobs if job.method.rounds_two_sided and gains_from_output_hessian(job.weight)]
    with TemporaryDirectory(prefix="hfquant-", ignore_cleanup_errors=True) as scratch:
        hessians = {}
        if two_sided and effort.gradient_batches:
            hessians = output_hessians(two_sided, calibration().thinned(effort.gradient_batches), Path(scratch))
        jobs = [replace(job, output_hessian=hessians.get(job.weight.name)) for job in jobs]
        yield from encode_jobs(jobs, calibration, effort)


def _finetune(plan: Plan, calibrate: Calibrate, student: nn.Module, ranks: Ranks) -> tuple[Plan, Encoded]:
    recipe, settings = plan.recipe, plan.recipe.finetune
    assert settings is not None
    teacher = calibrate(settings.tokens).alone()
    device = next(teacher.model.parameters()).device
    student = student.float().eval().requires_grad_().to(device)
    # Embeddings are frozen: only the rows of tokens in the data would train, and they would drift from the others.
    for job in plan.jobs:
        student.get_parameter(job.weight.name).requires_grad_("embedding" not in job.weight.kinds)

    def calibration() -> Calibration:
        return replace(calibrate(plan.calibration_tokens).alone(), model=student)

    training = Training(student, teacher, settings, ranks, None)
    if ranks.is_first:
        stages = data_digest(calibration()) if settings.stages else None
        methods = {job.weight.name: repr(job.encoding) for job in plan.jobs}
        if key := fingerprint(plan.float_weights, teacher, (recipe.resolved(), methods, stages, ranks.count)):
            training.state_file = cached_assets_path("hfquant", "training") / f"{key}.pt"
        else:
            log.info("This model is in memory or has code of its own, so training cannot resume if it is interrupted")
    if settings.stages:
        training.stages = Stages(student, plan.jobs, settings, calibration)
    elif settings.noise:
        training.noise = QuantNoise(student, **settings.noise.model_dump())
        training.noise._training = True
    training.run()

    if training.noise:
        training.noise.remove()
    weights = training.stages.finish() if training.stages else None
    plan = _with_values_of(plan, student, plan.float_weights.tensors)
    return _one_shot(plan, calibration) if weights is None else (plan, weights)


def _with_values_of(plan: Plan, model: nn.Module, names: Iterable[str]) -> Plan:
    """The plan with these of its float weights replaced by those of the trained model."""
    state, tensors = model.state_dict(), dict(plan.float_weights.tensors)
    for name in state.keys() & names:
        tensors[name] = Stored.of(state[name].to("cpu", tensors[name].dtype))
    jobs = [replace(job, stored=tensors[job.weight.name]) for job in plan.jobs]
    return replace(plan, float_weights=replace(plan.float_weights, tensors=tensors), jobs=jobs)
