"""Lays out a model's GGUF file from its config, its tokenizer and its weights' shapes. No weight is read."""

from math import prod

import gguf
from transformers import PreTrainedModel

from hfquant.architectures import architecture_of, architectures
from hfquant.architectures.base import Architecture, LlamaCpp
from hfquant.errors import InputError, some
from hfquant.loader.float_weights import FloatWeights
from hfquant.source.client import Client
from hfquant.targets.gguf.file.client_settings import is_embedder, with_client_settings
from hfquant.targets.gguf.file.contents import Contents
from hfquant.targets.gguf.file.header import Header, NotInLlamaCppError
from hfquant.targets.gguf.file.hyperparameters import add_hyperparameters
from hfquant.targets.gguf.file.rope import add_rope
from hfquant.targets.gguf.file.tensor_names import file_tensors, left_out
from hfquant.targets.gguf.file.tokenizer import add_tokenizer


def describe(float_weights: FloatWeights, client: Client, name: str) -> Contents:
    """The layout of a family that `architectures` describes. Refuses what llama.cpp would run differently."""
    model: PreTrainedModel = float_weights.model
    family, runtime = _family(model)
    header, embeds = Header(runtime.name), is_embedder(model, client)
    header.add_type(gguf.GGUFType.MODEL)

    add_hyperparameters(header, model.config, family)
    tensors = file_tensors(float_weights, family, embeds)
    if lost := left_out(float_weights, tensors, embeds):
        raise NotInLlamaCppError(f"llama.cpp has no place for {some(lost)}, which {type(model).__name__} uses")
    header.add_size_label(gguf.size_label(sum(prod(tensor.shape) for tensor in tensors), 0, 0, 0))
    tensors += add_rope(header, model.config, runtime)
    add_tokenizer(header, client, name)
    if embeds:
        header.add_pooling_type(gguf.PoolingType.MEAN)  # unless sentence-transformers' modules name another
    return with_client_settings(Contents(runtime.name, header.metadata, tensors, header.caveats), model, client)


def _family(model: PreTrainedModel) -> tuple[Architecture, LlamaCpp]:
    kind = model.config.model_type
    if kind == "gemma3":
        raise NotInLlamaCppError(
            "its vision tower would be lost", "Save its language model alone, as a Gemma3ForCausalLM, and convert that."
        )
    if (family := architecture_of(model)) is None or family.llama_cpp is None:
        is_stock = type(model).__module__.startswith("transformers.")
        known = ", ".join(name for name, other in architectures().items() if other.llama_cpp)
        raise InputError(
            f"hfquant has no GGUF layout for {kind if is_stock else 'a model with its own code'}, only for "
            f"{known}. If llama.cpp runs this model, give an F16, BF16 or F32 GGUF of it as --gguf-base."
        )
    return family, family.llama_cpp
