"""Computes the key under which calibration statistics and training state are saved for reuse."""

import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hfquant.data.samples import digest
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.calibration.batches import Calibration, data_digest

LIBRARIES = ("torch", "transformers", "kernels", "timm")  # whose code a version number identifies


def fingerprint(float_weights: FloatWeights, calibration: Calibration, settings: object) -> str | None:
    """Returns a hash of all that decides what the model computes on the data, or None if that cannot be known.

    It can be known only for a model that hfquant built from files, out of the libraries' own classes. One that was
    handed over in memory, or that runs remote code, may depend on any Python object.
    """
    model, hooks = calibration.model, nn.modules.module
    is_from_files = any(parameter.is_meta for parameter in float_weights.model.parameters())  # it is a skeleton
    if not (is_from_files and is_library_code(model)) or hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return None
    versions = {name: str(getattr(sys.modules[name], "__version__", "")) for name in _libraries_of(model)}
    placement = sorted({f"{parameter.device.type} {parameter.dtype}" for parameter in model.parameters()})
    structure = repr(model), model.config.to_json_string(), dict(model.named_buffers()), placement  # type: ignore[union-attr, operator]
    code = _own_code(), versions, _activations(calibration)
    return digest((code, structure, weights_digest(float_weights), data_digest(calibration), settings))


def weights_digest(float_weights: FloatWeights) -> str:
    return digest({name: list(map(digest, stored.pieces())) for name, stored in float_weights.tensors.items()})


def is_library_code(model: nn.Module) -> bool:
    """Whether every module's class, and the `forward` that it now has, comes from one of LIBRARIES."""
    return _libraries_of(model) <= set(LIBRARIES)


def _libraries_of(model: nn.Module) -> set[str]:
    # A patch can copy a function's `__module__`, as functools.wraps does, but it keeps its own globals.
    names = {getattr(module.forward, "__globals__", {}).get("__name__", "") for module in model.modules()}
    return {name.partition(".")[0] for name in names | {type(module).__module__ for module in model.modules()}}


@cache
def _own_code() -> str:
    """Hashes hfquant's source, since installs from different commits can have the same version."""
    return digest(sorted(Path(__file__).parents[2].rglob("*.py")))


@torch.no_grad()
def _activations(calibration: Calibration) -> list[str]:
    """Hashes each layer's inputs and the result on one batch, to expose patched functions and numerical settings."""
    seen = []

    def record(*values: object) -> None:
        seen.append(digest([leaf for leaf in tree_leaves(values) if type(leaf) is Tensor]))

    with ExitStack() as cleanup:
        for module in calibration.model.modules():
            if not module._modules:
                cleanup.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        record(vars(calibration.run(calibration.batches[0])))
    return seen
