"""Saving and restoring any quantized `nn.Module`, with no help from transformers."""

import json
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

from hfquant.checkpoint import rebuild
from hfquant.checkpoint.manifest import Manifest
from hfquant.checkpoint.reader import open_safetensors
from hfquant.checkpoint.verify import check_headers, check_values, stored_matrix
from hfquant.common.atomic import replacing
from hfquant.engine.attach import attach_engine
from hfquant.errors import CheckpointError, InputError, some
from hfquant.layers.find import distinct, tied_groups
from hfquant.layers.folding import KEPT
from hfquant.layers.swap import install, quantized_weights

Model = TypeVar("Model", bound=nn.Module)
MANIFEST_ATTRIBUTE = "_hfquant_manifest"  # where a model with no config keeps it


def keep_manifest(model: nn.Module, manifest: Manifest) -> None:
    """Records the manifest for `save`, and bars diffusers' own saving, whose files nothing could load."""
    vars(model)[MANIFEST_ATTRIBUTE] = manifest
    for module in model.modules():
        from_diffusers = any(base.__module__.startswith("diffusers.") for base in type(module).__mro__)
        if from_diffusers and hasattr(module, "save_pretrained") and any(quantized_weights(module)):
            vars(module)["save_pretrained"] = _refuse_to_save


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise InputError("diffusers cannot load a model that hfquant quantized. Use hfquant.save and hfquant.restore.")


def manifest_of(model: nn.Module) -> Manifest:
    if not any(quantized_weights(model)):
        raise InputError("This model has no quantized layer. Call hfquant.quantize first.")
    config = getattr(getattr(model, "config", None), "quantization_config", None)
    return getattr(config, "manifest", None) or vars(model).get(MANIFEST_ATTRIBUTE) or Manifest(weights={}, tensors=[])


def save(model: nn.Module, path: str | PathLike[str]) -> None:
    """Saves any quantized module as one safetensors file, with the manifest in its header. `restore` loads it.

    Args:
        model: A module with quantized layers, such as `quantize` returns.
        path: The file to write. An existing file is replaced atomically, and missing folders are made.

    Raises:
        InputError: The model has no quantized layer.
    """
    state, manifest = rebuild.state_to_save(model, manifest_of(model))
    with replacing(Path(path)) as partial:
        tensors = {name: tensor.contiguous().clone() for name, tensor in state.items()}
        save_file(tensors, partial, {"quantization_config": manifest.model_dump_json()})


def restore(model: Model, path: str | PathLike[str]) -> Model:
    """Turns a float module, in place, into the quantized one that `save` wrote.

    Args:
        model: A float instance of the architecture that was saved. Its weights' values do not matter.
        path: The file that `save` wrote.

    Returns:
        `model` itself, quantized.

    Raises:
        InputError: `path` is not a file.
        CheckpointError: The file is damaged, or was saved from another architecture. `model` is left untouched.
    """
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path} is not a file. hfquant.restore reads what hfquant.save wrote.")
    tensors = open_safetensors(path)
    with safe_open(path, "pt") as file:
        text = (file.metadata() or {}).get("quantization_config", "null")
    try:
        manifest = Manifest.parse(json.loads(text))
    except (json.JSONDecodeError, RecursionError):
        raise CheckpointError(f"The manifest in {path.name} is not valid JSON.") from None
    check_headers(manifest, tensors)
    _check_same_model(model, manifest, {name: tensors[name].shape for name in manifest.tensors})
    rebuild.check_plain_tensors(model, manifest, tensors, str)

    matches = rebuild.match_weights(model, manifest, str)
    matrices = {name: stored_matrix(name, encoding, tensors) for name, encoding in manifest.weights.items()}
    for name, matrix in matrices.items():
        check_values(name, matrix)
    rebuild.fold(model, manifest, str)
    for names, stored in matches:
        install(model, names, manifest.weights[stored], matrices[stored].parts)
    model.load_state_dict({name: tensors[name].load() for name in manifest.tensors}, strict=False)
    keep_manifest(model, manifest)
    attach_engine(model)
    return model


def _check_same_model(model: nn.Module, manifest: Manifest, shapes: dict[str, tuple[int, ...]]) -> None:
    state = model.state_dict()
    expected = {names[0]: tuple(state[names[0]].shape) for names in distinct(tied_groups(model))}
    for convolution, norm in manifest.folded.items():
        kept = {f"{norm}.{name}" for name in KEPT} & shapes.keys()
        expected = {name: shape for name, shape in expected.items() if name in kept or not name.startswith(f"{norm}.")}
        expected[f"{convolution}.bias"] = expected.get(f"{convolution}.weight", ())[:1]
    saved = shapes | {name: encoding.shape for name, encoding in manifest.weights.items()}
    if differing := sorted({name for name, _ in expected.items() ^ saved.items()}):
        raise CheckpointError(
            f"The file was saved from another model: {some(differing)} is absent or of another shape."
        )
