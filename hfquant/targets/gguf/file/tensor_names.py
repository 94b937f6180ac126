"""Gives each of a model's weights its name and its order of rows in the file, and finds any that is left out."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count, takewhile
from math import prod

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hfquant.architectures import language_model_of
from hfquant.architectures.base import Architecture, LlamaCpp, Role
from hfquant.loader.float_weights import FloatWeights
from hfquant.targets.gguf.file.contents import FileTensor
from hfquant.targets.gguf.file.header import NotInLlamaCppError
from hfquant.targets.gguf.file.hyperparameters import first_position, head_dim
from hfquant.targets.gguf.file.mixes import needs_float32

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
    "convolution_input": "shortconv.in_proj",
    "convolution": "ssm_conv1d",
    "delta_qkv": "attn_qkv",
    "delta_gate": "attn_gate",
    "delta_decay": "ssm_alpha",
    "delta_strength": "ssm_beta",
    "delta_norm": "ssm_norm",
    "mixer_output": "ssm_out",
    "attention_output_norm": "post_attention_norm",
    "attention_sum_norm": "attn_output_norm",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "gate_up": "ffn_up",
    "down": "ffn_down",
    "router": "ffn_gate_inp",
    "shared_gate": "ffn_gate_shexp",
    "shared_up": "ffn_up_shexp",
    "shared_down": "ffn_down_shexp",
    "shared_weight": "ffn_gate_inp_shexp",
    "mlp_output_norm": "post_ffw_norm",
    "mlp_sum_norm": "layer_output_norm",
    "final_norm": "output_norm",
}
BY_VALUE_HEAD = ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_conv1d", "ssm_a", "ssm_dt")  # a delta net's


class Weights:
    """Finds a model's weights by the paths of their modules."""

    def __init__(self, float_weights: FloatWeights) -> None:
        self.stored = float_weights.tensors
        self.keys = {key: key for key in self.stored}
        self.keys |= {name: names[0] for names in float_weights.groups for name in names}
        self.modules = dict(float_weights.model.named_modules())
        self.paths = {module: path for path, module in self.modules.items()}

    def tensor(self, name: str, parameter: str, transposed: bool = False) -> Iterator[FileTensor]:
        """Yields the parameter under this name in the file, if the model has it."""
        if (key := self.keys.get(parameter)) is not None:
            shape = self.stored[key].shape
            shape = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape or (1,)
            yield FileTensor(name, shape, key, transposed)

    def layer(self, stem: str, path: str, biased: bool = True) -> Iterator[FileTensor]:
        """Yields a module's weight and its bias, if the model has them."""
        yield from self.tensor(f"{stem}.weight", f"{path}.weight", isinstance(self.modules.get(path), Conv1D))
        yield from self.tensor(f"{stem}.bias", f"{path}.bias") if biased else ()

    def under(self, module: nn.Module, path: str) -> str:
        return f"{self.paths[module]}.{path}".lstrip(".")


def file_tensors(
    float_weights: FloatWeights, family: Architecture, runtime: LlamaCpp, has_head: bool
) -> list[FileTensor]:
    """The language model's tensors, in the order that it uses them."""
    tensors = _Namer(float_weights, family, runtime).tensors(has_head)
    return [replace(tensor, float32=needs_float32(tensor.name, tensor.shape)) for tensor in tensors]


class _Namer:
    def __init__(self, float_weights: FloatWeights, family: Architecture, runtime: LlamaCpp) -> None:
        self.model: PreTrainedModel = float_weights.model
        self.weights, self.family, self.runtime = Weights(float_weights), family, runtime
        self.trunk = language_model_of(self.model)
        self.config = self.trunk.config

    def tensors(self, has_head: bool) -> Iterator[FileTensor]:
        weights, family, runtime = self.weights, self.family, self.runtime
        for role, path in family.before.items():
            yield from self._role("", role, weights.under(self.trunk, path))
        for name, path in runtime.tensors.items():
            yield from weights.tensor(name, weights.under(self.trunk, path))
        blocks = [weights.paths[block] for block in self.trunk.get_submodule(family.blocks)]
        drafts = self._draft_blocks() if has_head else []
        for index, block in enumerate([*blocks, *drafts]):
            yield from self._block(f"blk.{index}.", block)
        for name, path in runtime.draft_tensors.items() if drafts else ():
            for tensor in weights.tensor(f"blk.{len(blocks)}.{name}", path):
                yield replace(tensor, offset=family.norm_offset * (len(tensor.shape) == 1))
        for role, path in family.after.items():
            yield from self._role("", role, weights.under(self.trunk, path))
        yield from self._head(has_head)

    def _draft_blocks(self) -> list[str]:
        """llama.cpp takes one block of multi-token prediction, and only with the tensors that join it to the model."""
        runtime, keys = self.runtime, self.weights.keys
        is_whole = runtime.draft_blocks and all(path in keys for path in runtime.draft_tensors.values())
        return [f"{runtime.draft_blocks}.0"] if is_whole else []

    def _head(self, has_head: bool) -> Iterator[FileTensor]:
        """An embedder has no head. Where llama.cpp requires one, it loads the embedding again and never uses it."""
        weights, table = self.weights, self.trunk.get_input_embeddings()
        own = self.model.get_output_embeddings() if has_head else None
        is_tied = (
            own is None
            or weights.keys.get(weights.under(own, "weight")) == weights.keys[weights.under(table, "weight")]
        )
        if self.runtime.head == "required" or (self.runtime.head == "optional" and not is_tied):
            path = weights.paths[table if own is None else own]
            if not (found := list(weights.layer("output", path, self.runtime.biased == "all"))):
                raise NotInLlamaCppError(f"its weights lack {path}.weight")
            yield from found

    def _block(self, prefix: str, block: str) -> Iterator[FileTensor]:
        tensors: list[FileTensor] = []
        for role, path in self.family.block.items():
            if role == "experts":
                tensors += self._experts(prefix, f"{block}.{path}")
            elif role == "shared_gate_up":
                for fused in self.weights.layer(f"{prefix}ffn_gate_up_shexp", f"{block}.{path}", biased=False):
                    tensors += _gate_and_up(fused, interleaved=False)
            else:
                tensors += self._role(prefix, role, f"{block}.{path}")
        if self.runtime.joins_qkv:
            tensors[:3] = [_joined(f"{prefix}attn_qkv.weight", tensors[:3])]
        for name, path in self.runtime.block_tensors.items():
            tensors += self.weights.tensor(prefix + name, f"{block}.{path}")
        yield from map(self._with_tiled_value_heads, tensors) if "delta_qkv" in self.family.block else tensors

    def _role(self, prefix: str, role: Role, path: str) -> Iterator[FileTensor]:
        runtime = self.runtime
        stem, biased = runtime.names.get(role) or NAMES[role], runtime.biased == "all" or role in runtime.biased
        for tensor in self.weights.layer(prefix + stem, path, biased):
            shape, rows = tensor.shape, self._rows(role, tensor.shape[0])
            if role in ("convolution", "shared_weight"):  # [channels, 1, taps] and [1, width]
                shape = (*shape[:-2], shape[-1])
            yield replace(
                tensor,
                shape=shape if rows is None else (len(rows), *shape[1:]),
                rows=rows,
                offset=self.family.norm_offset if role.endswith("norm") and role != "delta_norm" else 0.0,
            )

    def _rows(self, role: Role, size: int) -> Tensor | None:
        if self.runtime.interleaved_rope and role in ("query", "key"):
            return interleaved_halves(size, head_dim(self.config))
        if role == "position_embedding" and (first := first_position(self.config)):
            return torch.arange(first, size)
        return None

    def _experts(self, prefix: str, path: str) -> Iterator[FileTensor]:
        weights, module = self.weights, self.weights.modules.get(path)
        transposed, interleaved = getattr(module, "is_transposed", False), not getattr(module, "is_concatenated", True)
        for part, suffix in (("weight", ""), ("bias", "_bias")):
            is_moved = transposed and part == "weight"
            for fused in weights.tensor(f"{prefix}ffn_gate_up_exps.{part}", f"{path}.gate_up_proj{suffix}", is_moved):
                yield from _gate_and_up(fused, interleaved)
            yield from weights.tensor(f"{prefix}ffn_down_exps.{part}", f"{path}.down_proj{suffix}", is_moved)
        for kind in ("gate", "up", "down"):  # a draft block's experts are as the files have them, often one by one
            name = f"{prefix}ffn_{kind}_exps.weight"
            each = (next(weights.tensor(name, f"{path}.{index}.{kind}_proj.weight"), None) for index in count())
            if pieces := tuple(filter(None, takewhile(bool, each))):
                yield FileTensor(name, (len(pieces), *pieces[0].shape), pieces=pieces)

    def _with_tiled_value_heads(self, tensor: FileTensor) -> FileTensor:
        """transformers puts the value heads of one key head side by side. llama.cpp cycles through the key heads."""
        config, stem = self.config, tensor.name.split(".")[2]
        keys, values = config.linear_num_key_heads, config.linear_num_value_heads
        tensor = replace(tensor, is_decay=stem == "ssm_a")
        if keys == values or stem not in (*BY_VALUE_HEAD, "ssm_out"):
            return tensor
        size = tensor.shape[stem == "ssm_out"]
        first = 2 * keys * config.linear_key_head_dim if stem in ("attn_qkv", "ssm_conv1d") else 0
        tiled = torch.arange(first, size).view(keys, values // keys, -1).transpose(0, 1).flatten()
        order = torch.cat([torch.arange(first), tiled])
        return replace(tensor, columns=order) if stem == "ssm_out" else replace(tensor, rows=order)


def interleaved_halves(size: int, head_size: int) -> Tensor:
    """Returns the rows that turn each head's [2, head_size / 2] into [head_size / 2, 2]."""
    return torch.arange(size).view(-1, 2, head_size // 2).transpose(1, 2).flatten()


def _joined(name: str, pieces: list[FileTensor]) -> FileTensor:
    return FileTensor(name, (sum(piece.shape[0] for piece in pieces), pieces[0].shape[1]), pieces=tuple(pieces))


def _gate_and_up(fused: FileTensor, interleaved: bool) -> Iterator[FileTensor]:
    """Cuts apart a fused weight of [..., 2 * width, columns], or a fused bias of [experts, 2 * width]."""
    is_bias = fused.name.endswith(".bias")
    axis = len(fused.shape) - (1 if is_bias else 2)
    width = fused.shape[axis] // 2
    shape = (*fused.shape[:axis], width, *fused.shape[axis + 1 :])
    outputs = torch.arange(2 * width if is_bias else prod(fused.shape[:-1]))
    halves = outputs.view(-1, width, 2).unbind(2) if interleaved else outputs.view(-1, 2, width).unbind(1)
    for kind, half in zip(("gate", "up"), halves, strict=True):
        named = replace(fused, name=fused.name.replace("gate_up", kind), shape=shape)
        yield replace(named, columns=half.flatten()) if is_bias else replace(named, rows=half.flatten())


def text_modules(model: PreTrainedModel, with_head: bool) -> list[nn.Module]:
    """The modules that a text goes through: no tower for images or sound, and no pooler unless a head reads it."""
    trunk, has_head = language_model_of(model), with_head and model.base_model is not model
    own = [child for name, child in trunk.named_children() if has_head or name != "pooler"]
    return [*own, *(child for child in model.children() if has_head and child is not model.base_model)]


def left_out(float_weights: FloatWeights, tensors: Iterable[FileTensor], users: Iterable[nn.Module]) -> list[str]:
    """The parameters of the `users` that the file lacks."""
    written = {leaf.source for tensor in tensors for leaf in tensor.leaves}
    inside = {id(parameter) for user in users for parameter in user.parameters()}
    named = float_weights.model.named_parameters(remove_duplicate=False)
    used = {name for name, parameter in named if id(parameter) in inside}
    return [names[0] for names in float_weights.groups if names[0] not in written and used.intersection(names)]
