"""Quantizes a model that is already loaded."""

from copy import deepcopy
from functools import cache, partial
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from hfquant.checkpoint.manifest import Provenance
from hfquant.checkpoint.single_file import keep_manifest
from hfquant.common.arguments import DataLike, RecipeLike
from hfquant.common.progress import log
from hfquant.data import Reader
from hfquant.data.samples import Samples
from hfquant.engine.attach import attach_engine
from hfquant.errors import InputError
from hfquant.formats import Parts
from hfquant.layers.folding import remove_folded_norms
from hfquant.layers.swap import install
from hfquant.loader.float_weights import FloatWeights
from hfquant.loader.quantizer import mark_quantized
from hfquant.methods.base import Job
from hfquant.methods.calibration import sampling
from hfquant.methods.calibration.batches import Calibration, evaluating
from hfquant.recipes.execute import Calibrate, encode
from hfquant.recipes.plan import Plan, make_plan
from hfquant.recipes.schema import Recipe
from hfquant.targets.recipes import load_recipe
from hfquant.tasks import Task, task_for
from hfquant.workbench.resources import require_memory
from hfquant.workbench.sampled_text import calibration_mixture, require_real_images

Model = TypeVar("Model", bound=nn.Module)


def quantize(model: Model, recipe: RecipeLike = "int8-dynamic", *, calibration: DataLike | None = None) -> Model:
    """Quantizes a loaded model in place. If that fails, the model is left as it was.

    Args:
        model: Any float `nn.Module`, including transformers and sentence-transformers models.
        recipe: A built-in recipe's name, the path of a YAML file, or the dict that such a file would hold.
        calibration: Data for recipes that calibrate: a file, a folder, an https URL, a Hub dataset's id, or an iterable
            of texts, images or batches. Text models fall back on built-in text, and multimodal ones also on
            synthetic images.

    Returns:
        `model` itself. Save a transformers or sentence-transformers model with its own `save_pretrained`, and any other
        with `hfquant.save`.

    Raises:
        InputError: The recipe is invalid, lacks data that it needs, or needs `convert`, as `auto` and
            `rescale_weights` do. Or the model is already quantized, is offloaded, or holds NaN.
    """
    return quantize_in_place(model, recipe, calibration)


def quantize_in_place(
    model: Model, recipe: RecipeLike, calibration: DataLike | None, hub_arguments: dict[str, Any] | None = None
) -> Model:
    """Does the work of `quantize`. `hub_arguments`, such as the token, fetch the model's tokenizer or processor."""
    chosen, body = load_recipe(recipe), transformer_of(model)
    plan = plan_in_memory(body, chosen, calibration is not None)
    plan.float_weights.require_finite(plan.plain_tensors())
    if calibration is not None and not plan.needs_data:
        log.warning("Recipe %s has no use for calibration data.", chosen.name)
    if plan.work:
        require_memory(plan.work)
    calibrate = calibrator(body, calibration, hub_arguments, plan)
    with evaluating(body):
        plan, encoded = encode(plan, calibrate, lambda: deepcopy(body))
        weights = list(encoded)
    apply_plan(body, plan, weights)
    return model


def plan_in_memory(model: nn.Module, recipe: Recipe, has_data: bool = False) -> Plan:
    if recipe.search:
        raise InputError(f"Recipe {recipe.name} confirms its choice on saved checkpoints. Use hfquant.convert.")
    if recipe.rescale_weights:
        raise InputError(f"Recipe {recipe.name} rescales the weights as it reads their files. Use hfquant.convert.")
    return make_plan(FloatWeights.in_memory(model), recipe, has_data)


def apply_plan(model: nn.Module, plan: Plan, weights: list[tuple[Job, Parts]]) -> None:
    """Swaps the encoded weights into `model`, and records the manifest that saving it will write."""
    remove_folded_norms(model, plan.float_weights.folded)
    for job, parts in weights:
        install(model, [use.name for use in job.weight.uses], job.encoding, parts)
    state = model.state_dict()
    for name, stored in plan.plain_tensors().items():  # batch norm folding and fine-tuning change float tensors
        state[name].copy_(stored.load())
    if isinstance(model, PreTrainedModel):
        mark_quantized(model, plan.manifest(Provenance()))
    else:
        keep_manifest(model, plan.manifest(Provenance()))
    attach_engine(model)


def transformer_of(model: nn.Module) -> nn.Module:
    """The module to quantize: the model itself, or the transformer inside a sentence-transformers model.

    sentence-transformers saves that transformer with `save_pretrained`, so the manifest must be in its config.
    """
    if type(model).__module__.startswith("sentence_transformers."):
        inside = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
        return inside[0] if inside else model
    return model


def calibrator(
    model: nn.Module, data: DataLike | None, hub_arguments: dict[str, Any] | None = None, plan: Plan | None = None
) -> Calibrate:
    """A function from a token budget to calibration batches. It reads `data` once, since that may be a generator."""

    @cache
    def read() -> tuple[Task, Samples]:
        task = task_for(model, getattr(model, "name_or_path", None), hub_arguments=hub_arguments)
        if data is not None:
            samples = task.read(Reader(task.inputs.modality), data)
            task.inputs.report_unused(samples)
            return task, samples
        if task.inputs.reads_text:
            return task, task.built_in_calibration()
        raise InputError("This recipe needs data for this model. Pass calibration=, with a hundred or so real inputs.")

    @cache
    def calibrate(tokens: int) -> Calibration:
        task, samples = read()
        if plan:
            require_real_images(plan, task, samples)
        complete = partial(sampling.complete, model) if plan and plan.samples_text else None
        return Calibration(model, task, calibration_mixture(task, samples, model, tokens, complete).batches)

    return calibrate
