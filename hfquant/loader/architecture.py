"""Finds the class of a model whose config.json does not name one, from the tensors that its files hold."""

from copy import deepcopy

import torch
from accelerate import init_empty_weights
from transformers import PreTrainedConfig, PreTrainedModel

from hfquant.checkpoint.reader import Stored
from hfquant.errors import InputError, some
from hfquant.layers.find import distinct, tied_groups
from hfquant.loader import internals
from hfquant.loader.naming import under_model_names

LANGUAGE_HEADS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "CAUSAL_LM")
OTHER_HEADS = (
    "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLASSIFICATION",
    "QUESTION_ANSWERING",
    "MULTIPLE_CHOICE",
    "IMAGE_CLASSIFICATION",
    "OBJECT_DETECTION",
    "SEMANTIC_SEGMENTATION",
    "AUDIO_CLASSIFICATION",
    "CTC",
)


def infer_head_class(base: PreTrainedModel, tensors: dict[str, Stored], generates: bool) -> str | None:
    """Returns the name of the class with a head that these tensors were saved from, or None for the bare `base`."""
    if not _may_have_head(base, tensors, generates):
        return None
    config = base.config
    language = LANGUAGE_HEADS[::-1] if _is_decoder(config) else LANGUAGE_HEADS
    fitting = {cls: used for cls in _classes(config, language) if (used := _tensors_used(cls, config, tensors))}
    fitting = dict(list(fitting.items())[:1])  # a masked and a causal head hold the same tensors
    fitting |= {cls: used for cls in _classes(config, OTHER_HEADS) if (used := _tensors_used(cls, config, tensors))}
    best = [cls.__name__ for cls, used in fitting.items() if used == max(fitting.values())]
    if len(best) > 1:
        raise InputError(
            f"config.json has no usable `architectures`, and the weights fit {some(best)} alike. "
            f'Add the right one, such as "architectures": ["{best[0]}"].'
        )
    return best[0] if best else None


def language_model_class(trunk: PreTrainedModel) -> type[PreTrainedModel] | None:
    """Returns the causal LM class for this base model if it is a decoder such as Llama, and otherwise None."""
    config = trunk.config
    if getattr(config, "is_encoder_decoder", False) or _classes(config, ("MASKED_LM",)):
        return None
    return next(iter(_classes(config, ("CAUSAL_LM",))), None) if trunk.main_input_name == "input_ids" else None


def saved_with_head(
    trunk: PreTrainedModel, head: type[PreTrainedModel], tensors: dict[str, Stored], generates: bool
) -> bool:
    """Whether tensors whose config.json names the bare `trunk` were really saved from the class `head`."""
    return _may_have_head(trunk, tensors, generates) and holds_all_of(head, trunk.config, tensors)


def holds_all_of(cls: type[PreTrainedModel], config: PreTrainedConfig, tensors: dict[str, Stored]) -> bool:
    """Whether the tensors include every matrix that the class needs."""
    return bool(_tensors_used(cls, config, tensors))


def _may_have_head(base: PreTrainedModel, tensors: dict[str, Stored], generates: bool) -> bool:
    """Whether the tensors may have been saved from a model with a head.

    A language head that is tied to the embedding has no tensor of its own. It shows only in the prefix on the base
    model's names, or in other signs that the model generates, such as a generation_config.json.
    """
    prefix = f"{base.base_model_prefix}."
    return generates or any(name.startswith(prefix) for name in tensors) or _has_extra_matrix(base, tensors)


def _is_decoder(config: PreTrainedConfig) -> bool:
    return bool(getattr(config, "is_decoder", False)) and not getattr(config, "is_encoder_decoder", False)


def _classes(config: PreTrainedConfig, kinds: tuple[str, ...]) -> list[type[PreTrainedModel]]:
    found = [mapping[type(config)] for mapping in map(internals.auto_classes, kinds) if type(config) in mapping]
    return [cls for classes in found for cls in (classes if isinstance(classes, tuple) else [classes])]


def _has_extra_matrix(model: PreTrainedModel, tensors: dict[str, Stored]) -> bool:
    known = model.state_dict()
    return any(len(t.shape) == 2 and name not in known for name, t in under_model_names(model, tensors).items())


def _tensors_used(cls: type[PreTrainedModel], config: PreTrainedConfig, tensors: dict[str, Stored]) -> int:
    """Returns how many of the tensors the class has a place for, or zero if it needs a matrix that they lack."""
    try:
        with init_empty_weights(include_buffers=False):
            model = internals.from_config(cls, deepcopy(config), torch.float32)
    except (ValueError, AttributeError, AssertionError):  # the config lacks what this head needs
        return 0
    named, state = under_model_names(model, tensors), model.state_dict()
    used = {name for name, tensor in named.items() if name in state and tensor.shape == state[name].shape}
    needed = [names for names in distinct(tied_groups(model)) if state[names[0]].is_meta and state[names[0]].ndim > 1]
    return len(used) if all(used.intersection(names) for names in needed) else 0
