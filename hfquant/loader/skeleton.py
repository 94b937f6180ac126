"""Builds a model's skeleton: its modules, without their weights."""

from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from transformers import PreTrainedConfig, PreTrainedModel

from hfquant.errors import InputError
from hfquant.loader import internals


def model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """Returns the class that the checkpoint was saved from, or the Auto class that resolves its remote code."""
    name = next(iter(config.architectures or ()), "")
    remote = {auto: code for auto, code in getattr(config, "auto_map", {}).items() if auto.startswith("AutoModel")}
    built_in: Any = getattr(transformers, name, None) if name.isidentifier() else None
    is_model = isinstance(built_in, type) and issubclass(built_in, PreTrainedModel)
    if is_model and type(config).__module__.startswith("transformers."):
        return built_in
    if remote and not type(config).__module__.startswith("transformers."):
        auto = next((auto for auto, code in remote.items() if str(code).endswith(f".{name}")), next(iter(remote)))
        return getattr(transformers, auto, transformers.AutoModel)
    if is_model:
        return built_in
    if config.model_type == "timm_wrapper":
        return transformers.AutoModelForImageClassification
    # Classes that have since been renamed, such as T5WithLMHeadModel.
    if name.endswith(("LMHeadModel", "LMHead", "ForCausalLM", "ForConditionalGeneration")):
        for mapping in map(internals.auto_classes, ("SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM")):
            if type(config) in mapping:
                return mapping[type(config)]
    return transformers.AutoModel


def read_config(folder: Path, trust_remote_code: bool, changes: dict[str, Any] | None = None) -> PreTrainedConfig:
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code, **changes or {})
    except ImportError as error:
        raise _missing_package(error) from None
    except Exception as error:  # config classes validate in many ways, and raise many types
        if "trust_remote_code" in str(error):
            raise InputError("This model runs its own code. Read that code, then pass --trust-remote-code.") from None
        reason = " ".join(str(error).split("\n\n")[0].split())[:300]
        raise InputError(f"transformers {transformers.__version__} cannot read this config.json: {reason}") from None


def build_skeleton(config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    """Builds a float32 model with its parameters on the meta device. Buffers are real, since checkpoints omit many."""
    cls = model_class(config)
    try:
        with init_empty_weights(include_buffers=False):
            if issubclass(cls, PreTrainedModel):
                model = internals.from_config(cls, config, torch.float32)
            else:
                model = cls.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
    except ImportError as error:
        raise _missing_package(error) from None
    return model.eval()


def _missing_package(error: ImportError) -> InputError:
    return InputError(f"This model needs a package that is not installed. {' '.join(str(error).split())}")
