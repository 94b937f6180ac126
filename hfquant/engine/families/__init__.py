"""A file for each way of wiring a model, whose `RUNNERS` has a runner for each class that the engine can run."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from transformers import PreTrainedModel

from hfquant.architectures import architecture_of, language_model_of
from hfquant.engine.runner import Runner

# The families that only the engine knows, by their folder in transformers.models. The others are described.
UNDESCRIBED = ("distilbert", "mpnet", "vit", "whisper", "t5", "resnet")
# The models that wrap a language model, and add nothing to it and its head in a call without images or sound.
VISION_LANGUAGE = (
    *("idefics3", "smolvlm", "llava", "mistral3", "lfm2_vl", "gemma3", "gemma4"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
)


def runner_class_for(model: PreTrainedModel) -> Callable[[Any], Runner] | Any:
    """Returns the model's runner class, or None for an unknown class, such as a user's subclass or remote code."""
    package, _, rest = type(model).__module__.partition(".models.")
    architecture, family = architecture_of(model), rest.partition(".")[0]
    name = type(model).__name__
    if package == "transformers" and family in VISION_LANGUAGE and name.endswith("ForConditionalGeneration"):
        is_known = architecture_of(language_model := language_model_of(model)) and runner_class_for(language_model)
        return import_module(f"{__name__}.vision_language").VisionLanguage if is_known else None
    file = architecture.engine if architecture else family if family in UNDESCRIBED else None
    if package != "transformers" or file is None:
        return None
    module = import_module(f"{__name__}.{file}")
    return module.runner_named(name) if hasattr(module, "runner_named") else module.RUNNERS.get(name)
