"""Every private part of transformers that loading rests on. Each has a test in tests/loader/test_internals.py.

A release of transformers may rename any of them. Left alone, that would give an obscure AttributeError, or worse, set
an attribute that nothing reads. Here it gives an error that names the part and a version that works.
"""

import inspect
import re
from collections.abc import Iterable
from importlib import import_module
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from hfquant.errors import HfquantError

TESTED_VERSION = "5.27.1"

Transform = Any  # a WeightRenaming, which maps one name to another, or a WeightConverter, which also fuses or splits


def _lacking(part: str) -> HfquantError:
    return HfquantError(
        f"hfquant needs {part}, which transformers {transformers.__version__} does not have. "
        f"Upgrade hfquant, or run `pip install 'transformers=={TESTED_VERSION}'`."
    )


def _attribute(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise _lacking(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
    return getattr(owner, name)


def _imported(module: str, name: str) -> Any:
    try:
        return _attribute(import_module(f"transformers.{module}"), name)
    except ImportError:
        raise _lacking(f"transformers.{module}") from None


# Names of tensors


def default_transforms(model: PreTrainedModel) -> list[Transform]:
    """Returns the rules by which transformers maps the tensors in this model's files to its parameters."""
    return list(_imported("conversion_mapping", "get_model_conversion_mapping")(model))


def split_transforms(transforms: Iterable[Transform]) -> tuple[list[Transform], list[Transform]]:
    """Separates transforms into the renamings and the converters."""
    transforms = list(transforms)
    renaming, converter = (_imported("core_model_loading", name) for name in ("WeightRenaming", "WeightConverter"))
    return [t for t in transforms if isinstance(t, renaming)], [t for t in transforms if isinstance(t, converter)]


def rename_key(
    key: str, renamings: list[Transform], converters: list[Transform], prefix: str, state: dict[str, Tensor]
) -> tuple[str, str | None]:
    """Returns the model's name for a file's key, and the pattern of the converter that it goes through, if any."""
    return _imported("core_model_loading", "rename_source_key")(key, renamings, converters, prefix, state)


def in_loading_order(keys: Iterable[str]) -> list[str]:
    """Sorts keys naturally, with expert 2 before expert 10, which is the order in which a converter stacks them."""
    return sorted(keys, key=_imported("core_model_loading", "dot_natural_key"))


def file_names(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Renames and splits tensors from the model's names to those of the architecture's published files."""
    return _imported("core_model_loading", "revert_weight_conversion")(model, tensors)


def save_under_model_names(model: PreTrainedModel) -> None:
    """Stops `save_pretrained` from turning names back to those of the source's files."""
    model._weight_conversions = []


def ignore_unexpected(model: PreTrainedModel, names: Iterable[str]) -> None:
    """Keeps these tensors, which the model has no place for, out of the loading report."""
    patterns = _attribute(model, "_keys_to_ignore_on_load_unexpected") or ()
    model._keys_to_ignore_on_load_unexpected = {*patterns, *(f"^{re.escape(name)}$" for name in names)}


def optional_patterns(model: PreTrainedModel) -> list[str]:
    """Returns regular expressions for the tensors that a checkpoint of this model need not hold."""
    return list(_attribute(model, "_keys_to_ignore_on_load_missing") or ())


def require_declared_ties(model: PreTrainedModel) -> None:
    """Raises unless the model has the dict that declares its ties during loading, which quantized layers update."""
    _attribute(model, "all_tied_weights_keys")


# Building and loading


def auto_classes(kind: str) -> Any:
    """Returns the Auto classes' mapping from config class to model class for one kind of head, such as CAUSAL_LM."""
    return _imported("models.auto.modeling_auto", f"MODEL_FOR_{kind}_MAPPING")


def from_config(cls: type[PreTrainedModel], config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    return _attribute(cls, "_from_config")(config, dtype=dtype)


def require_quantizer_hooks() -> None:
    """Raises if HfQuantizer has lost a hook that hfquant overrides, since the override would silently never run."""
    base = _imported("quantizers", "HfQuantizer")
    for hook in (
        "_process_model_before_weight_loading",
        "_process_model_after_weight_loading",
        "get_state_dict_and_metadata",
        "remove_quantization_config",
        "update_attn_implementation",
        "update_device_map",
        "update_weight_conversions",
    ):
        _attribute(base, hook)


def hub_arguments_of_current_load() -> dict[str, Any]:
    """Returns the token, revision, cache folder and so on of the `from_pretrained` call that is running.

    transformers hands none of them to a quantizer, so they are read from that call's frame.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "from_pretrained" and "download_kwargs" in frame.f_locals:
            found = frame.f_locals["download_kwargs"]
            names = ("token", "revision", "subfolder", "cache_dir", "local_files_only", "proxies")
            return {name: found[name] for name in names if found.get(name) not in (None, "")}
        frame = frame.f_back
    raise _lacking("the download_kwargs of PreTrainedModel.from_pretrained")
