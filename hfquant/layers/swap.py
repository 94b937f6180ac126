"""Replaces a model's float weights with quantized ones, in place."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from hfquant.errors import InputError
from hfquant.formats import Parts
from hfquant.layers.base import QuantizedLayer, quantized_class
from hfquant.layers.convolution import QuantizedConv1d, QuantizedConv2d
from hfquant.layers.embedding import QuantizedEmbedding
from hfquant.layers.experts import QuantizedExperts, has_standard_experts
from hfquant.layers.geometry import Encoding, part_name
from hfquant.layers.linear import QuantizedConv1D, QuantizedLinear
from hfquant.layers.recurrent import QuantizedRecurrent

# The quantized forward for each float class. Any other module keeps its own forward, and reads WeightViews.
BEHAVIOURS: dict[type[nn.Module], type[QuantizedLayer]] = {
    nn.Linear: QuantizedLinear,
    Conv1D: QuantizedConv1D,
    nn.Embedding: QuantizedEmbedding,
    nn.Conv1d: QuantizedConv1d,
    nn.Conv2d: QuantizedConv2d,
    nn.RNNBase: QuantizedRecurrent,
}


def install(model: nn.Module, names: list[str], encoding: Encoding, parts: Parts | None = None) -> None:
    """Replaces the tied parameters `names` with one quantized weight.

    Without `parts`, its tensors are left on the meta device for a loader to fill.
    """
    shared: dict[str, nn.Parameter] = {}
    for name in names:
        path, _, attribute = name.rpartition(".")
        module: Any = model.get_submodule(path)
        if not shared:
            shared = _parameters(encoding, parts, like=getattr(module, attribute))
        if not isinstance(module, QuantizedLayer):
            default = QuantizedExperts if has_standard_experts(module) else QuantizedLayer
            behaviour: Any = next((new for old, new in BEHAVIOURS.items() if isinstance(module, old)), default)
            module.__class__ = quantized_class(module.__class__, behaviour)
            _run_experts_one_by_one(module)
        assert isinstance(module, QuantizedLayer)
        module.hold(attribute, encoding, shared)
    _redeclare_ties(model, names, encoding)


def _parameters(encoding: Encoding, parts: Parts | None, like: torch.Tensor) -> dict[str, nn.Parameter]:
    parameters = {}
    for name, slot in encoding.layout.items():
        dtype = like.dtype if slot.dtype == torch.float32 else slot.dtype
        tensor = parts[name].to(like.device, dtype) if parts else torch.empty(slot.shape, dtype=dtype, device="meta")
        parameters[name] = nn.Parameter(tensor.contiguous(), requires_grad=False)
    return parameters


def _run_experts_one_by_one(module: nn.Module) -> None:
    """Selects transformers' loop as the experts' fallback. Its grouped matmuls would decode them all on every call."""
    if hasattr(module, "num_experts") and hasattr(config := getattr(module, "config", None), "_experts_implementation"):
        config._experts_implementation = "eager"  # type: ignore[union-attr]


def quantized_weights(model: nn.Module) -> Iterator[tuple[str, QuantizedLayer, str]]:
    """Yields the full name, layer and attribute of each quantized weight, once for each of its uses."""
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QuantizedLayer):
            for attribute in module.encodings:
                yield f"{path}.{attribute}" if path else attribute, module, attribute


def dequantize(model: nn.Module) -> None:
    """Turns every quantized weight float. They are trainable, unless some float parameter of the model is frozen."""
    weights = list(quantized_weights(model))
    if any(layer.is_offloaded for _, layer, _ in weights):
        raise InputError("An offloaded model cannot be dequantized. Load it without offloading.")
    parts = {part_name(name, part): name for name, layer, own in weights for part in layer.encodings[own].layout}
    trainable = all(parameter.requires_grad for name, parameter in model.named_parameters() if name not in parts)
    for _, layer, attribute in weights:
        if attribute in vars(layer).get("encodings", ()):  # if not, it turned float with a weight that it is tied to
            layer.make_float(attribute).requires_grad_(trainable)
    ties = getattr(model, "all_tied_weights_keys", {})
    for target in parts.keys() & ties.keys():
        source = ties.pop(target)
        ties[parts[target]] = parts.get(source, source)


def _redeclare_ties(model: nn.Module, names: list[str], encoding: Encoding) -> None:
    """Updates transformers' record of tied parameters, so that it ties the quantized parts in place of the weight."""
    ties = getattr(model, "all_tied_weights_keys", None)
    if ties is None:
        return
    for target, source in list(ties.items()):
        if target in names or source in names:
            del ties[target]
    ties |= {part_name(name, part): part_name(names[0], part) for name in names[1:] for part in encoding.layout}
