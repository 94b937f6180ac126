"""Lays out a model's GGUF file from its config, its tokenizer and its weights' shapes. No weight is read."""

from dataclasses import replace
from math import prod

import gguf
from transformers import PreTrainedModel

from hfquant.architectures import architecture_of, architectures, language_model_of
from hfquant.architectures.base import Architecture, LlamaCpp
from hfquant.errors import InputError, some
from hfquant.loader.float_weights import FloatWeights
from hfquant.source.client import Client
from hfquant.source.quantized import Mxfp4Experts
from hfquant.targets.gguf.file.client_settings import generates, is_reranker, with_client_settings
from hfquant.targets.gguf.file.contents import Contents, FileTensor
from hfquant.targets.gguf.file.embedder import dense_tensors
from hfquant.targets.gguf.file.header import USE_A_BASE_FILE, Header, NotInLlamaCppError
from hfquant.targets.gguf.file.hyperparameters import add_hyperparameters, check_options
from hfquant.targets.gguf.file.projector import with_projector
from hfquant.targets.gguf.file.reranker import as_reranker, scorer_tensors
from hfquant.targets.gguf.file.rope import add_rope
from hfquant.targets.gguf.file.tensor_names import file_tensors, left_out, text_modules
from hfquant.targets.gguf.file.tokenizer import add_tokenizer


def describe(float_weights: FloatWeights, client: Client, name: str) -> Contents:
    """The layout of a family that `architectures` describes. Refuses what llama.cpp would run differently."""
    model: PreTrainedModel = float_weights.model
    trunk, has_head, reranks = language_model_of(model), generates(model, client), is_reranker(model, client)
    family, runtime = _family(model, has_head)
    header = Header(runtime.name)
    header.add_type(gguf.GGUFType.MODEL)

    check_options(trunk.config, family, runtime)
    tensors = file_tensors(float_weights, family, runtime, has_head)
    add_hyperparameters(header, trunk.config, family, runtime, tensors)
    if reranks:
        tensors += scorer_tensors(header, float_weights, client, runtime)
    elif client.sentence:
        tensors += dense_tensors(header, client.sentence)
    runs_whole = has_head or (reranks and not (client.sentence and client.sentence.head))
    if lost := left_out(float_weights, tensors, text_modules(model, runs_whole)):
        raise NotInLlamaCppError(
            f"hfquant knows no place in llama.cpp's {runtime.name} for {some(lost)}, which {type(model).__name__} uses"
        )
    if layers := getattr(getattr(model.config, "vision_config", None), "deepstack_visual_indexes", None):
        header.add_num_deepstack_layers(len(layers))
    header.add_size_label(gguf.size_label(sum(prod(tensor.shape) for tensor in tensors), 0, 0, 0))
    tensors += add_rope(header, trunk.config, runtime, trunk)
    add_tokenizer(header, client, name, runtime)
    if not has_head:
        header.add_pooling_type(gguf.PoolingType.MEAN)  # unless sentence-transformers' modules name another
    tensors = [_in_its_source_s_type(tensor, float_weights) for tensor in tensors]
    layout = with_client_settings(Contents(runtime.name, header.metadata, tensors, header.caveats), model, client)
    return with_projector(as_reranker(layout, client) if reranks else layout, float_weights, client, name)


def _in_its_source_s_type(tensor: FileTensor, float_weights: FloatWeights) -> FileTensor:
    """Experts that were published in MXFP4 stay in it, since rounding them again could only lose."""
    is_mxfp4 = isinstance(float_weights.tensors.get(str(tensor.source)), Mxfp4Experts)
    return replace(tensor, fixed_type="MXFP4") if is_mxfp4 else tensor


def _family(model: PreTrainedModel, has_head: bool) -> tuple[Architecture, LlamaCpp]:
    trunk, is_stock = language_model_of(model), type(model).__module__.startswith("transformers.")
    if not is_stock or (family := architecture_of(trunk)) is None or family.llama_cpp is None:
        known = ", ".join(name for name, other in architectures().items() if other.llama_cpp)
        kind = trunk.config.model_type if is_stock else "a model with its own code"
        raise InputError(f"hfquant has no GGUF layout for {kind}, only for {known}. {USE_A_BASE_FILE}")
    is_bidirectional = not has_head and getattr(trunk.config, "use_bidirectional_attention", None) is True
    return family, (family.llama_cpp_bidirectional if is_bidirectional else None) or family.llama_cpp
