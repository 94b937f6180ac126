"""Mixes calibration batches from images, text and a language model's own text, which is kept for later conversions."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hfquant import __version__
from hfquant.common.progress import log
from hfquant.data.samples import Samples, counted, digest
from hfquant.engine.attach import attach_engine
from hfquant.errors import HfquantError, InputError
from hfquant.formats.base import ceil_div
from hfquant.layers.swap import install
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.calibration import sampling
from hfquant.methods.calibration.fingerprint import is_library_code, weights_digest
from hfquant.methods.calibration.saved import Saved
from hfquant.methods.static import RoundStatic
from hfquant.recipes.load import built_in_recipe
from hfquant.recipes.plan import Plan, make_plan
from hfquant.tasks import Batch, Task
from hfquant.tasks.language.causal import CausalLanguage
from hfquant.tasks.multimodal.base import Multimodal

Complete = Callable[[Tensor], Tensor]  # `sampling.complete`, on some copy of the model


class Mixture(NamedTuple):
    batches: list[Batch]
    name: str  # for the card


def calibration_mixture(
    task: Task, samples: Samples, model: torch.nn.Module, tokens: int, complete: Complete | None
) -> Mixture:
    """The calibration batches, from the samples and from text that the model writes itself.

    Up to `tokens` in all. A language model writes at least half of them, and all in place of built-in text.
    """
    if isinstance(task, Multimodal):
        return _of_both_modalities(task, samples, model, tokens, complete)

    @torch.no_grad()
    def from_samples(count: int) -> list[Batch]:
        batches = task.calibration_batches(samples, model, count)
        if not samples.built_in and 0 < (taken := sum(len(batch.samples) for batch in batches)) < len(samples):
            log.info("Taking %s of %s to calibrate on. The rest is not used", counted(taken, "input"), samples.name)
        return batches

    if not (complete and isinstance(task, CausalLanguage) and task.inputs.processor is not None):
        return Mixture(from_samples(tokens), samples.name)
    given = [] if samples.built_in else from_samples(ceil_div(tokens, 2))
    left = max(tokens - sum(batch.arguments["input_ids"].numel() for batch in given), ceil_div(tokens, 2))
    try:
        own = complete(sampling.openings(task.inputs, left))
    except HfquantError:
        raise
    except Exception as error:  # `generate` runs the model's own code, which may not support it
        log.warning("The model could not write text to calibrate on (%r), so only %s is used.", error, samples.name)
        return Mixture(from_samples(tokens), samples.name)
    name = f"{own.numel():,} tokens that the model wrote"
    batches = [*given, *sampling.as_batches(own, task.inputs.limit)]
    return Mixture(batches, f"{samples.name} and {name}" if given else name)


def _of_both_modalities(
    task: Multimodal, samples: Samples, model: torch.nn.Module, tokens: int, complete: Complete | None
) -> Mixture:
    """The calibration batches of a model of images and text.

    Each modality gets all of `tokens`, since each has layers of its own.
    """
    parts = []
    if images := task.images_of(samples, "calibration", task.images_within(tokens)):
        with torch.no_grad():
            parts.append(Mixture(task.image_batches(images, model), images.name))
    if texts := task.texts_of(samples, "calibration"):
        parts.append(calibration_mixture(task.text_task, texts, model, tokens, complete))
    names = dict.fromkeys(part.name for part in parts if part.batches)
    return Mixture([batch for part in parts for batch in part.batches], " and ".join(names))


def require_real_images(plan: Plan, task: Task, samples: Samples) -> None:
    """Raises if activation ranges would be fixed on synthetic images. They would clip the activations of real ones."""
    is_static = any(isinstance(job.method, RoundStatic) for job in plan.jobs)
    if is_static and isinstance(task, Multimodal) and task.draws_images(samples):
        raise InputError(
            f"Recipe {plan.recipe.name} fixes each activation's range, which takes real images. "
            "Give --calibration (calibration= in Python) 100 or so that are like those the model will see."
        )


def complete_in_int8(float_weights: FloatWeights, runnable: Callable[[], PreTrainedModel], given: Tensor) -> Tensor:
    """Samples from an int8 copy, which takes a byte a weight and is several times as fast as float.

    `runnable` gives a float model whose matrices are still on disk.
    """
    saved = Saved("sampled", _key(float_weights, given))
    if (found := saved.read()) and _completes(found[0].get("ids"), given):
        log.info("Reusing the text that this model wrote earlier")
        return found[0]["ids"]
    model = runnable()
    for job in make_plan(float_weights, built_in_recipe("int8-dynamic")).jobs:
        install(model, [use.name for use in job.weight.uses], job.encoding, job.method.encode(job, None))
    attach_engine(model)
    saved.write({"ids": (ids := sampling.complete(model, given))})
    return ids


def _key(float_weights: FloatWeights, given: Tensor) -> str | None:
    """None for a model with code of its own, whose output its files do not determine."""
    if not is_library_code(float_weights.model):
        return None
    settings = float_weights.model.config.to_dict() | {"_name_or_path": ""}  # type: ignore[union-attr, operator]
    return digest((__version__, Path(sampling.__file__), repr(settings), weights_digest(float_weights), given))


def _completes(ids: Tensor | None, given: Tensor) -> bool:
    return ids is not None and ids.shape == given.shape and bool(((ids == given) | (given < 0)).all())
