"""Gives each of a model's weights its name and its order of rows in the file, and refuses to leave one out."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hfquant.errors import some
from hfquant.exports.gguf.families import Family
from hfquant.exports.gguf.hyperparameters import first_position, head_width
from hfquant.exports.gguf.layout import FileTensor
from hfquant.exports.gguf.refusal import NotInLlamaCppError
from hfquant.loader.float_weights import FloatWeights

FLOAT32_TABLES = ("position_embd.weight", "token_types.weight")


def file_tensors(float_weights: FloatWeights, family: Family, is_embedder: bool = False) -> list[FileTensor]:
    model: PreTrainedModel = float_weights.model
    keys = {name: names[0] for names in float_weights.groups for name in names}
    paths = {module: path for path, module in model.named_modules()}
    tensors: list[FileTensor] = []
    for prefix, role, module in _modules(model, family, is_embedder):
        has_bias = getattr(module, "bias", None) is not None and (family.biased is None or role in family.biased)
        for part in ("weight", "bias") if has_bias else ("weight",):
            if (key := keys.get(f"{paths[module]}.{part}")) is None:
                raise NotInLlamaCppError(f"its weights lack {paths[module]}.{part}")
            if role == "output" and key == tensors[0].source:  # without a head, llama.cpp uses the embedding
                continue
            name, shape = f"{prefix}{role}.{part}", float_weights.tensors[key].shape
            transposed = isinstance(module, Conv1D) and part == "weight"
            shape = shape[::-1] if transposed else shape
            rows = _rows(model, family, role, shape[0])
            tensors.append(
                FileTensor(
                    name,
                    shape if rows is None else (len(rows), *shape[1:]),
                    key,
                    transposed,
                    rows,
                    offset=family.norm_offset if role.endswith("norm") else 0.0,
                    float32=len(shape) == 1 or name in FLOAT32_TABLES,
                )
            )
    return tensors


def _modules(model: PreTrainedModel, family: Family, is_embedder: bool) -> Iterator[tuple[str, str, nn.Module]]:
    """Each module, after the two halves of its name in the file: "blk.0." and "attn_q"."""
    base = model.base_model
    for role, path in family.before.items():
        yield "", role, base.get_submodule(path)
    for index, layer in enumerate(base.get_submodule(family.layers)):
        for role, path in family.block.items():
            yield f"blk.{index}.", role, layer.get_submodule(path)
    for role, path in family.after.items():
        yield "", role, base.get_submodule(path)
    if family.own_head and not is_embedder and (head := model.get_output_embeddings()) is not None:
        yield "", "output", head


def _rows(model: PreTrainedModel, family: Family, role: str, count: int) -> Tensor | None:
    if family.interleaved_rope and role in ("attn_q", "attn_k"):
        # Within each head, [2, width / 2] becomes [width / 2, 2].
        return torch.arange(count).view(-1, 2, head_width(model.config) // 2).transpose(1, 2).flatten()
    if role == "position_embd" and (first := first_position(model.config)):
        return torch.arange(first, count)
    return None


def left_out(float_weights: FloatWeights, tensors: Iterable[FileTensor], is_embedder: bool) -> list[str]:
    """The parameters that the model uses and the file lacks. An embedder uses neither a pooler nor a head."""
    model: PreTrainedModel = float_weights.model
    written = {tensor.source for tensor in tensors}
    users = model.base_model if is_embedder else model
    inside = {id(parameter) for parameter in users.parameters()}
    used = {
        name
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if id(parameter) in inside and not (is_embedder and "pooler" in name.split("."))
    }
    return [names[0] for names in float_weights.groups if names[0] not in written and used.intersection(names)]


def require_every_weight(float_weights: FloatWeights, tensors: list[FileTensor], is_embedder: bool) -> None:
    if lost := left_out(float_weights, tensors, is_embedder):
        kind = type(float_weights.model).__name__
        raise NotInLlamaCppError(f"llama.cpp has no place for {some(lost)}, which {kind} uses")
