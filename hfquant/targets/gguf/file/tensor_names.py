"""Gives each of a model's weights its name and its order of rows in the file, and finds any that is left out."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hfquant.architectures.base import Architecture, LlamaCpp, Role
from hfquant.loader.float_weights import FloatWeights
from hfquant.targets.gguf.file.contents import FileTensor
from hfquant.targets.gguf.file.header import NotInLlamaCppError
from hfquant.targets.gguf.file.hyperparameters import first_position, head_dim

FLOAT32_TABLES = ("position_embd.weight", "token_types.weight")
NAMES: dict[Role, str] = {  # llama.cpp's name for each role
    "embedding": "token_embd",
    "token_type_embedding": "token_types",
    "position_embedding": "position_embd",
    "embedding_norm": "token_embd_norm",
    "attention_norm": "attn_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "qkv": "attn_qkv",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "attention_output": "attn_output",
    "attention_output_norm": "post_attention_norm",
    "attention_sum_norm": "attn_output_norm",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "gate_up": "ffn_up",
    "down": "ffn_down",
    "mlp_output_norm": "post_ffw_norm",
    "mlp_sum_norm": "layer_output_norm",
    "final_norm": "output_norm",
}


def file_tensors(float_weights: FloatWeights, family: Architecture, is_embedder: bool) -> list[FileTensor]:
    model: PreTrainedModel = float_weights.model
    runtime = family.llama_cpp
    assert runtime is not None
    keys = {name: names[0] for names in float_weights.groups for name in names}
    paths = {module: path for path, module in model.named_modules()}
    tensors: list[FileTensor] = []
    for stem, role, module in _modules(model, family, runtime.head, is_embedder):
        has_bias = getattr(module, "bias", None) is not None and (runtime.biased == "all" or role in runtime.biased)
        for part in ("weight", "bias") if has_bias else ("weight",):
            if (key := keys.get(f"{paths[module]}.{part}")) is None:
                raise NotInLlamaCppError(f"its weights lack {paths[module]}.{part}")
            if role == "head" and key == tensors[0].source and runtime.head == "optional":
                continue
            name, shape = f"{stem}.{part}", float_weights.tensors[key].shape
            transposed = isinstance(module, Conv1D) and part == "weight"
            shape = shape[::-1] if transposed else shape
            rows = _rows(model, runtime, role, shape[0])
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


def _modules(
    model: PreTrainedModel, family: Architecture, head: str, is_embedder: bool
) -> Iterator[tuple[str, str, nn.Module]]:
    """Each module, after its name in the file, such as blk.0.attn_q, and its role."""
    trunk = model.base_model
    for role, path in family.before.items():
        yield NAMES[role], role, trunk.get_submodule(path)
    for index, block in enumerate(trunk.get_submodule(family.blocks)):
        for role, path in family.block.items():
            yield f"blk.{index}.{NAMES[role]}", role, block.get_submodule(path)
    for role, path in family.after.items():
        yield NAMES[role], role, trunk.get_submodule(path)
    own = None if is_embedder else model.get_output_embeddings()
    if head == "required" or (head == "optional" and own is not None):  # an embedder's is loaded and never used
        yield "output", "head", model.get_input_embeddings() if own is None else own


def _rows(model: PreTrainedModel, runtime: LlamaCpp, role: str, count: int) -> Tensor | None:
    if runtime.interleaved_rope and role in ("query", "key"):
        # Within each head, [2, head_dim / 2] becomes [head_dim / 2, 2].
        return torch.arange(count).view(-1, 2, head_dim(model.config) // 2).transpose(1, 2).flatten()
    if role == "position_embedding" and (first := first_position(model.config)):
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
