"""Checks the tensor names of a `--gguf-base` file. llama.cpp finds tensors by name, so a wrong name ruins a file."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from math import prod

import gguf
from gguf import MODEL_TENSOR, TENSOR_NAMES, TensorNameMap

from hfquant.errors import InputError, some
from hfquant.loader.float_weights import FloatWeights
from hfquant.targets.gguf.file.contents import FileTensor

LAYER = re.compile(r"(?<![^.])(0|[1-9][0-9]*)(?=\.)")
PART = re.compile(r"\.(weight|bias|scale)$")
ROPE_TENSORS = {  # by `rope_type`. llama.cpp loads a file without them, and then rotates by other angles
    "llama3": (MODEL_TENSOR.ROPE_FREQS,),
    "longrope": (MODEL_TENSOR.ROPE_FACTORS_LONG, MODEL_TENSOR.ROPE_FACTORS_SHORT),
}
# Tensors that llama.cpp's converter writes, and that the gguf package's latest release does not list yet.
NEWER = {"blk.{bid}.attn_qkv_gate", "blk.{bid}.ssm_beta_alpha"}
NEWER |= {f"blk.{{bid}}.nextn.{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head_norm")}


def spellings(name: str, prefix: str) -> list[str]:
    """The gguf package's possible names for a weight: as in a language model alone, with or without a head."""
    alone = re.sub(r"(?<![^.])(language|text)_model\.", "", name)
    return [alone, alone.removeprefix(f"{prefix}."), f"{prefix}.{alone}"]


def require_known_names(names: Iterable[str], architecture: str, file: str) -> None:
    known = {re.sub(r"\{\w+\}", "{bid}", TENSOR_NAMES[role]) for role in _roles(architecture)} | NEWER
    if unknown := [ascii(name[:80]) for name in names if LAYER.sub("{bid}", PART.sub("", name)) not in known]:
        raise InputError(
            f"{file} holds {some(unknown)}, which the gguf package does not know in a {architecture[:80]!a} model. "
            "Either the file is damaged, so fetch or make it again, or it is newer: pip install --upgrade gguf."
        )


def require_right_names(tensors: list[FileTensor], float_weights: FloatWeights, architecture: str, file: str) -> None:
    """Refuses a weight that is under another tensor's name. `tensors` have been traced to their sources by value."""
    allowed = _allowed_names(float_weights, architecture)
    for tensor in tensors:
        if tensor.source and (names := allowed[tensor.source]) and tensor.name not in names:
            is_whole = prod(tensor.shape) == prod(float_weights.tensors[tensor.source].shape)
            if is_whole:  # a converter names the pieces of a fused weight by itself
                raise InputError(
                    f"{file} holds {tensor.source} as {tensor.name}, and llama.cpp reads that weight as "
                    f"{' or '.join(sorted(names))}. Fetch or make the file again."
                )


def missing_tensors(tensors: list[FileTensor], float_weights: FloatWeights, architecture: str) -> list[str]:
    """What llama.cpp needs and the file lacks, even if it has a tensor for each weight."""
    rope = getattr(getattr(float_weights.model, "config", None), "rope_parameters", None) or {}
    needed = {MODEL_TENSOR.TOKEN_EMBD, *ROPE_TENSORS.get(rope.get("rope_type", ""), ())} & set(_roles(architecture))
    absent = {f"{TENSOR_NAMES[role]}.weight" for role in needed} - {tensor.name for tensor in tensors}
    held = Counter[str]()
    for tensor in (leaf for whole in tensors for leaf in whole.leaves):
        if tensor.source and LAYER.search(tensor.name):  # outside the layers, a table may leave out unused rows
            held[tensor.source] += prod(tensor.shape)
    partial = [f"part of {key}" for key, count in held.items() if count < prod(float_weights.tensors[key].shape)]
    return [*sorted(absent), *partial]


def _roles(architecture: str) -> list[MODEL_TENSOR]:
    """The kinds of tensor that llama.cpp reads in this architecture.

    An architecture that is newer than the `gguf` package may use any role that the package knows.
    """
    known = {gguf.MODEL_ARCH_NAMES[kind]: roles for kind, roles in gguf.MODEL_TENSORS.items()}
    return known.get(architecture, list(TENSOR_NAMES))


def _allowed_names(float_weights: FloatWeights, architecture: str) -> dict[str, set[str]]:
    """Every name that the `gguf` package has for each weight. Its own map keeps only one, and some norms have two."""
    tables = [TensorNameMap.mappings_cfg, TensorNameMap.block_mappings_cfg]
    tables += TensorNameMap.arch_block_mappings_cfg.values()
    templates: dict[str, set[str]] = defaultdict(set)
    for role in _roles(architecture):
        for spelling in (spelling for table in tables for spelling in table.get(role, ())):
            templates[spelling].add(TENSOR_NAMES[role])
    prefix = getattr(float_weights.model, "base_model_prefix", "")
    allowed: dict[str, set[str]] = defaultdict(set)
    for names in float_weights.groups:
        for name in names:
            module, layer = PART.sub("", name), LAYER.search(name)
            generic, part = LAYER.sub("{bid}", module, 1), name.removeprefix(module)
            # A converter adds an ending to some parameters that have none, such as fused experts and `expert_bias`.
            endings = [part] if part else ["", ".bias" if name.endswith("bias") else ".weight"]
            for spelling in spellings(generic, prefix):
                stems = {template.replace("{bid}", layer[0] if layer else "") for template in templates[spelling]}
                allowed[names[0]] |= {stem + ending for stem in stems for ending in endings}
    return allowed
