"""Rebuilds quantized modules in a float model, ready to receive a checkpoint's tensors."""

from collections.abc import Callable

import torch
from torch import nn

from hfquant.checkpoint.manifest import Manifest
from hfquant.checkpoint.reader import Stored
from hfquant.checkpoint.verify import check_floats, check_values
from hfquant.checkpoint.writer import GUARD
from hfquant.engine.attach import attach_engine
from hfquant.errors import CheckpointError
from hfquant.layers.find import classify, distinct, tied_groups
from hfquant.layers.folding import remove_folded_norms
from hfquant.layers.geometry import Encoding, part_name
from hfquant.layers.lazy import materialized
from hfquant.layers.swap import quantized_weights


def match_weights(model: nn.Module, manifest: Manifest, rename: Callable[[str], str]) -> list[tuple[list[str], str]]:
    """Pairs each quantized weight's names in the model (several, if tied) with its name in the manifest.

    The model may have another head than the checkpoint. A stored head that is absent from it, or has another shape
    there, is skipped, so the new head stays float. A mismatch in the base model raises.
    """
    stored_as = {rename(name): name for name in manifest.weights}
    plain = {rename(name) for name in manifest.tensors}
    base = f"{getattr(model, 'base_model_prefix', '')}."
    matches = []
    for names in distinct(tied_groups(model)):
        own = [name for name in names if name in stored_as or name in plain]  # several if the tie was broken
        for first in own:
            if first not in stored_as:
                continue
            sharing = [name for name in names if name not in own] if first == own[0] else []
            encoding = manifest.weights[stored_as[first]]
            if all(_fits(model, name, encoding) for name in (first, *sharing)):
                matches.append(([first, *sharing], stored_as[first]))
            elif first.startswith(base) or getattr(model, "base_model", model) is model:
                raise CheckpointError(f"The checkpoint's {first}, of {list(encoding.shape)}, does not fit this model.")
    return matches


def _fits(model: nn.Module, name: str, encoding: Encoding) -> bool:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    parameter = module._parameters.get(attribute)
    if parameter is None or parameter.shape != encoding.shape:
        return False
    if isinstance(found := classify(module, attribute, parameter), str):  # the reason that it cannot be quantized
        return False
    return found[0] == "experts" or found[1] == encoding.axes  # experts use WeightView, which takes any axes


def fold(model: nn.Module, manifest: Manifest, rename: Callable[[str], str]) -> dict[str, str]:
    """Removes the batch norms that were folded into convolutions. Returns those pairs under this model's names."""
    modules, folded = dict(model.named_modules()), {}
    for convolution, norm in manifest.folded.items():
        pair = rename(f"{convolution}.weight").rpartition(".")[0], rename(f"{norm}.running_var").rpartition(".")[0]
        if pair[0] in modules:
            folded[pair[0]] = pair[1]
    try:
        remove_folded_norms(model, folded, set(map(rename, manifest.tensors)))
    except AttributeError as error:
        raise CheckpointError(f"The checkpoint's folded norms do not fit this model: {error}.") from None
    return folded


def check_plain_tensors(
    model: nn.Module, manifest: Manifest, tensors: dict[str, Stored], rename: Callable[[str], str]
) -> None:
    """Refuses values that are not finite, and integers for a float parameter, which loading would silently cast."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name in manifest.tensors:
        parameter = parameters.get(rename(name))
        if parameter is not None and parameter.is_floating_point() and not tensors[name].dtype.is_floating_point:
            raise CheckpointError(f"The checkpoint's {name} is {tensors[name].dtype}, but must be floating-point.")
    stored = {name: tensors[name] for name in manifest.tensors}
    check_floats(stored, {name for name in stored if rename(name) in parameters})


def finish_loading(model: nn.Module) -> None:
    """Freezes and validates the loaded codes and scales, then fuses the model's layers."""
    checked = set()
    for name, layer, attribute in quantized_weights(model):
        matrix = layer.matrix(attribute)
        for part in matrix.parts.values():
            part.requires_grad_(False)
        codes = matrix.parts["codes"]
        if id(codes) not in checked and not codes.is_meta:
            checked.add(id(codes))
            check_values(name, matrix)
    attach_engine(model)


def state_to_save(model: nn.Module, manifest: Manifest) -> tuple[dict[str, torch.Tensor], Manifest]:
    """Returns the state dict and the manifest to save for a model in its present state.

    Tied tensors appear once, and each quantized weight's own name holds a guard (see `writer.GUARD`).
    """
    groups = tied_groups(model)
    state = materialized({name: tensor for name, tensor in model.state_dict().items() if name in groups})
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    weights, parts = {}, set()
    for name, layer, attribute in quantized_weights(model):
        encoding = layer.encodings[attribute]
        parts |= {part_name(name, part) for part in encoding.layout}
        if groups[part_name(name, "codes")][0] == part_name(name, "codes"):
            weights[name] = encoding
    state = {name: tensor for name, tensor in state.items() if groups[name][0] == name and name not in unsaved}
    tensors = [name for name in state if name not in parts]
    kept_float = {name: reason for name, reason in manifest.kept_float.items() if name in state}
    kept_float |= {name: "edited after quantizing" for name in manifest.weights if name in state}
    state |= {name: torch.zeros(GUARD.shape, dtype=GUARD.dtype) for name in weights}
    return state, manifest.model_copy(update={"weights": weights, "tensors": tensors, "kept_float": kept_float})
