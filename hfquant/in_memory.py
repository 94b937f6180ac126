"""Quantizes a model that is already loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from hfquant.checkpoint.manifest import Origin
from hfquant.checkpoint.original import Original
from hfquant.data import Reader, built_in_text
from hfquant.errors import InputError
from hfquant.integration import mark_quantized
from hfquant.layers.swap import install
from hfquant.methods.calibration import Calibration, encode_all
from hfquant.plan import make_plan
from hfquant.progress import log
from hfquant.recipe import DEFAULT_RECIPE, load_recipe
from hfquant.tasks import Task, task_for

Model = TypeVar("Model", bound=nn.Module)


def quantize(
    model: Model, recipe: str | PathLike[str] | dict[str, Any] = DEFAULT_RECIPE, *, calibration: Any = None
) -> Model:
    """Quantizes any `nn.Module` in place, and returns it. If that fails, the model is left as it was.

    `calibration` is a path, a URL, a dataset's id, or an iterable of texts, images or batches.
    """
    chosen, body = load_recipe(recipe), transformer_of(model)
    plan = make_plan(Original.in_memory(body), chosen)
    if calibration is not None and not plan.needs_data:
        log.warning("Recipe %s has no use for calibration data.", chosen.name)
    with evaluating(body):
        encoded = list(encode_all(plan.jobs, lambda: calibrate(body, calibration, chosen.calibration_tokens)))
    for job, parts in encoded:
        install(body, [use.name for use in job.weight.uses], job.encoding, parts)
    if isinstance(body, PreTrainedModel):
        mark_quantized(body, plan.manifest(Origin()))
    return model


def transformer_of(model: Any) -> Any:
    """A SentenceTransformer saves its transformer by `save_pretrained`, so that is what must become a checkpoint."""
    if type(model).__module__.startswith("sentence_transformers."):
        inside = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
        return inside[0] if inside else model
    return model


def task_of(model: Any) -> Task:
    return task_for(model, getattr(model, "name_or_path", None))


def calibrate(model: Any, data: Any, tokens: int) -> Calibration:
    task = task_of(model)
    if data is not None:
        samples = Reader(task.inputs.modality).read(data)
    elif task.inputs.modality == "text" and task.inputs.processor is not None:
        samples = built_in_text("calibration")
    else:
        raise InputError("This recipe needs data for this model. Pass calibration=, with a hundred or so real inputs.")
    return Calibration(model, task, task.calibration_batches(samples, model, tokens))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
