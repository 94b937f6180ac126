"""A file for each way of wiring a model, whose `RUNNERS` has a runner for each class that the engine can run."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from transformers import PreTrainedModel

from hfquant.architectures import architecture_of
from hfquant.engine.runner import Runner

# The families that only the engine knows, by their folder in transformers.models. The others are described.
UNDESCRIBED = ("distilbert", "mpnet", "modernbert", "vit", "whisper", "t5", "resnet")


def runner_class_for(model: PreTrainedModel) -> Callable[[Any], Runner] | Any:
    """Returns the model's runner class, or None for an unknown class, such as a user's subclass or remote code."""
    package, _, rest = type(model).__module__.partition(".models.")
    architecture, family = architecture_of(model), rest.partition(".")[0]
    if package != "transformers" or not (architecture or family in UNDESCRIBED):
        return None
    name, module = type(model).__name__, import_module(f"{__name__}.{architecture.engine if architecture else family}")
    return module.runner_named(name) if hasattr(module, "runner_named") else module.RUNNERS.get(name)
