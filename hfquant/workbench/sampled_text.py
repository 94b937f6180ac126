"""Mixes calibration batches from images, text and a language model's own text, which is kept for later conversions."""

import gc
from collections.abc import Callable
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hfquant import __version__
from hfquant.common.devices import CPU, free_memory, release_memory, work_device
from hfquant.common.progress import log, track
from hfquant.common.ranks import Ranks
from hfquant.data.samples import Samples, counted, digest
from hfquant.engine.attach import attach_engine, set_kv_cache_bits
from hfquant.errors import HfquantError, InputError
from hfquant.formats.base import ceil_div
from hfquant.layers.lazy import LazyTensor
from hfquant.layers.swap import install
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.calibration import sampling
from hfquant.methods.calibration.fingerprint import is_library_code, weights_digest
from hfquant.methods.calibration.saved import Saved
from hfquant.methods.calibration.stand_in import has_integer_kernels, stand_in_for
from hfquant.methods.int8 import RoundInt8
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


def complete_on_a_copy(
    float_weights: FloatWeights, runnable: Callable[[torch.device], PreTrainedModel], ranks: Ranks, given: Tensor
) -> Tensor:
    """Samples from a bfloat16 copy on a GPU that has room for one, and otherwise from an int8 copy in the engine.

    `runnable` gives a float model whose matrices are still on disk.
    """
    config, weights = float_weights.model.config, sum(prod(x.shape) for x in float_weights.tensors.values())
    on_gpu = work_device().type == "cuda" and sampling.memory(config, weights, 16) < free_memory(work_device())
    saved = Saved("sampled", _key(float_weights, given, on_gpu := all(ranks.gather(on_gpu))))
    found = saved.read()
    if (ids := ranks.from_first(found[0].get("ids") if found else None)) is not None and _completes(ids, given):
        log.info("Reusing the text that this model wrote earlier")
        return ids
    if not on_gpu and any(ranks.gather((needed := sampling.memory(config, weights, 8)) > free_memory())):
        raise MemoryError(f"its int8 copy takes {needed / 1e9:.1f} GB")
    model = _in_bfloat16(runnable(work_device())) if on_gpu else _in_int8(runnable(CPU), float_weights)
    saved.write({"ids": (ids := sampling.complete(model, given, ranks))})
    del model
    gc.collect()  # the engine refers back to its model
    release_memory()
    return ids


def _in_int8(model: PreTrainedModel, float_weights: FloatWeights) -> PreTrainedModel:
    for job in track(
        make_plan(float_weights, built_in_recipe("int8-dynamic")).jobs, "Making an int8 copy to sample from"
    ):
        is_quick = isinstance(job.method, RoundInt8) and has_integer_kernels(CPU)
        parts = stand_in_for(job).parts if is_quick else job.method.encode(job, None)
        install(model, [use.name for use in job.weight.uses], job.encoding, parts)
    for module in model.modules():  # the engine needs in memory what stays float, such as a router
        lazy = {name: x for name, x in module._parameters.items() if type(x) is LazyTensor}
        module._parameters.update({name: torch.nn.Parameter(x.materialize(), False) for name, x in lazy.items()})
    attach_engine(model)
    set_kv_cache_bits(model, 8)
    return model


def _in_bfloat16(model: PreTrainedModel) -> PreTrainedModel:
    """Buffers stay in float32, since RoPE's frequencies are among them."""
    copies = {
        id(x): torch.nn.Parameter(x.clone().bfloat16(), requires_grad=False)
        for x in model.parameters()
        if x.is_floating_point()
    }
    for module in model.modules():
        module._parameters.update({name: copies.get(id(x), x) for name, x in module._parameters.items()})
    return model


def _key(float_weights: FloatWeights, given: Tensor, on_gpu: bool) -> str | None:
    """None for a model with code of its own, whose output its files do not determine."""
    if not is_library_code(float_weights.model):
        return None
    settings = float_weights.model.config.to_dict() | {"_name_or_path": ""}  # type: ignore[union-attr, operator]
    return digest((__version__, Path(sampling.__file__), repr(settings), weights_digest(float_weights), given, on_gpu))


def _completes(ids: Tensor, given: Tensor) -> bool:
    return ids.shape == given.shape and bool(((ids == given) | (given < 0)).all())
