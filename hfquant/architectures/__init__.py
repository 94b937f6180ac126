"""A file for each family of models, which says what its modules are for. These are data, and run nothing.

The engine, the GGUF and MLX writers, channel scales and the rules for vLLM all read them. A model that none
describes still converts to a checkpoint, since its layers are found by their structure.
"""

import pkgutil
from functools import cache
from importlib import import_module
from typing import Any

from hfquant.architectures.base import Architecture, MlxLm, VisionTower


def _defined(kind: type) -> list[Any]:
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return [value for module in modules for value in vars(module).values() if isinstance(value, kind)]


@cache
def architectures() -> dict[str, Architecture]:
    """By `model_type`: every `Architecture` that a file of this package defines."""
    return dict(sorted({architecture.model_type: architecture for architecture in _defined(Architecture)}.items()))


@cache
def vision_towers() -> dict[str, VisionTower]:
    """By the whole model's `model_type`: every `VisionTower` that a file of this package defines."""
    return {model_type: tower for tower in _defined(VisionTower) for model_type in tower.model_types}


@cache
def mlx_ports() -> dict[str, MlxLm]:
    """By `model_type`: every `MlxLm` that a file of this package defines."""
    return {port.model_type: port for port in _defined(MlxLm)}


def architecture_of(model: Any) -> Architecture | None:
    """None for a family with no file here, and for a model with its own code, which may be wired in any way."""
    if not type(model).__module__.startswith("transformers."):
        return None
    return architectures().get(model.config.model_type)


def language_model_of(model: Any) -> Any:
    """Returns the language model inside a model that also sees or hears, or else the model itself, without its head."""
    base = model.base_model
    return getattr(base, "language_model", None) or getattr(base, "text_model", None) or base
