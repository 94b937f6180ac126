"""Stacked experts, which a compressed-tensors file holds as a linear layer for each projection of each expert."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hfquant.architectures import architecture_of, language_model_of
from hfquant.layers.experts import has_standard_experts
from hfquant.targets.decoded.file_names import published

PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def are_plain(module: Any) -> bool:
    """Whether the module holds gated experts as [experts, outputs, inputs], with the gate's rows first and no bias."""
    if not has_standard_experts(module):
        return False
    is_odd = module.has_bias or module.is_transposed or module.has_post_expert_norm
    return module.has_gate and module.is_concatenated and not is_odd


def is_stack(skeleton: nn.Module, name: str) -> bool:
    layer, _, parameter = name.rpartition(".")
    return parameter in PROJECTIONS and are_plain(skeleton.get_submodule(layer))


def published_layers(skeleton: PreTrainedModel, name: str) -> list[str]:
    """Returns a stack's layers in the order of its rows, or none if the published files keep it stacked."""
    experts, rows, _ = skeleton.get_parameter(name).shape
    numbers = torch.arange(experts * rows, device="cpu").view(experts, rows, 1)
    found = {key: own for key, own in published(skeleton, {name: numbers}).items() if own.shape[1:] == (1,)}
    return [key.removesuffix(".weight") for key in sorted(found, key=lambda key: int(found[key][0]))]


def expert_layers(skeleton: PreTrainedModel, name: str) -> list[str]:
    """Returns the names under which vLLM reads a stack's equal pieces, in the order of its rows, if any are known.

    Where a described family's published files keep the stack whole, vLLM also takes the names that Qwen's have.
    """
    if (layers := published_layers(skeleton, name)) or not architecture_of(language_model_of(skeleton)):
        return layers
    module, _, parameter = name.rpartition(".")
    count = len(skeleton.get_parameter(name))
    return [f"{module}.{expert}.{projection}" for expert in range(count) for projection in PROJECTIONS[parameter]]
