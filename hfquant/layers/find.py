"""Finds a model's weights by the structure of its modules, and which of them are tied."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import prod
from typing import Literal

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hfquant.layers.geometry import Axes, Geometry

Kind = Literal["linear", "embedding", "conv", "experts", "recurrent"]

LARGE_MODEL = 1_000_000_000  # weights


@dataclass(frozen=True)
class Use:
    """One place where a weight is a module's parameter."""

    layer: str
    module: nn.Module
    parameter: str
    kind: Kind

    @property
    def name(self) -> str:
        return f"{self.layer}.{self.parameter}" if self.layer else self.parameter


@dataclass(frozen=True)
class Weight:
    """A matrix that can be quantized. It has several uses if it is tied, and is stored under the first."""

    uses: tuple[Use, ...]
    geometry: Geometry
    is_sensitive: bool = False  # see `_sensitive`

    @property
    def name(self) -> str:
        return self.uses[0].name

    @property
    def layer(self) -> str:
        return self.uses[0].layer

    @property
    def kinds(self) -> set[Kind]:
        return {use.kind for use in self.uses}

    @property
    def in_attention(self) -> bool:
        return "attn" in self.name or "attention" in self.name


def classify(module: nn.Module, name: str, parameter: Tensor) -> tuple[Kind, Axes] | str:
    """Returns a parameter's kind and axes, or the reason why it stays float."""
    if not parameter.is_floating_point() or parameter.ndim < 2 or not parameter.numel():
        return "not a matrix"
    if name == "weight" and isinstance(module, nn.Embedding):
        return ("embedding", "out_in") if module.max_norm is None else "max_norm rewrites the embedding as it runs"
    if name == "weight" and isinstance(module, nn.Conv1d | nn.Conv2d):
        return "conv", "conv"
    if name == "weight" and isinstance(module, nn.Linear | Conv1D) and parameter.ndim == 2:
        return "linear", "in_out" if isinstance(module, Conv1D) else "out_in"
    if name.endswith("proj_weight") and isinstance(module, nn.MultiheadAttention):
        return "linear", "out_in"
    if name.startswith("weight_") and isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return "recurrent", "out_in"
    if parameter.ndim == 3 and len(parameter) == getattr(module, "num_experts", None):
        # Unless the module says otherwise, assume [in, out]. That is right for experts that are multiplied by bmm, and
        # any other use decodes the whole tensor, which gives the right values under either layout.
        sizes = getattr(module, "output_size", None), getattr(module, "input_size", None)
        return "experts", "in_out" if getattr(module, "is_transposed", parameter.shape[1:] != sizes) else "out_in"
    return "no quantized form of this layer" if name == "weight" else "not the weight of a layer"


def tied_groups(model: nn.Module) -> dict[str, list[str]]:
    """Maps each name in the state dict to all the names of that tensor, with the base model's first."""
    by_tensor: dict[int, list[str]] = defaultdict(list)
    tensors = model.state_dict(keep_vars=True)
    for name, tensor in tensors.items():
        by_tensor[id(tensor)].append(name)
    groups = {name: names for names in by_tensor.values() for name in names}

    # While transformers loads a model, its ties are declared and not yet made.
    for target, source in getattr(model, "all_tied_weights_keys", {}).items():
        if target in groups and source in groups and groups[target] is not groups[source] and tensors[target].is_meta:
            merged = groups[source] + groups[target]
            groups.update(dict.fromkeys(merged, merged))
    base = f"{getattr(model, 'base_model_prefix', '')}."
    return {name: sorted(names, key=lambda name: not name.startswith(base)) for name, names in groups.items()}


def find_weights(model: nn.Module, groups: Iterable[list[str]]) -> tuple[list[Weight], dict[str, str]]:
    """Sorts groups of tied names into weights that can be quantized, and reasons why other matrices stay float."""
    weights, reasons = [], {}
    for names in groups:
        uses, geometries = [], set()
        for name in names:
            layer, _, attribute = name.rpartition(".")
            module = model.get_submodule(layer)
            parameter = module._parameters.get(attribute)
            if parameter is None or parameter.ndim < 2:
                break
            found = classify(module, attribute, parameter)
            if isinstance(found, str):
                reasons[names[0]] = found
                break
            uses.append(Use(layer, module, attribute, found[0]))
            geometries.add(Geometry(tuple(parameter.shape), found[1]))
        else:
            if len(geometries) == 1:
                weights.append(Weight(tuple(uses), geometries.pop()))
            else:
                reasons[names[0]] = "tied between layers that read it differently"
    sensitive = _sensitive(model, weights)
    return [replace(weight, is_sensitive=weight.name in sensitive) for weight in weights], reasons


def is_large(weights: Iterable[Weight]) -> bool:
    return sum(prod(weight.geometry.shape) for weight in weights) > LARGE_MODEL


def _sensitive(model: nn.Module, weights: list[Weight]) -> set[str]:
    """Names the weights that gain most from one more bit.

    In a mixture those are all but the experts, since every token passes through them. In a large dense model they are
    attention, the MLP's last layer and the head. In a small one, those are most of the size, so it has none.
    """
    if any("experts" in weight.kinds for weight in weights):
        return {weight.name for weight in weights if "experts" not in weight.kinds}
    if not is_large(weights):
        return set()
    head = getattr(model, "get_output_embeddings", lambda: None)()
    heads = {weight.name for weight in weights if any(use.module is head for use in weight.uses)}
    narrowing = {one.name for one in weights if one.kinds == {"linear"} and one.geometry.rows < one.geometry.columns}
    return {weight.name for weight in weights if weight.in_attention} | heads | narrowing


def distinct(groups: dict[str, list[str]]) -> list[list[str]]:
    """Returns each group of tied names once, given the result of `tied_groups`."""
    return [names for name, names in groups.items() if name == names[0]]
