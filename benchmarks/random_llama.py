"""Writes a random Llama of 1.1 billion weights for hfquant and for llama.cpp, from the same weights.

FOLDER gets the bfloat16 `source`, the checkpoints `int8` and `int4`, and a GGUF file of each type that is asked for.
Another `--shape` gets no GGUF file: llama.cpp's own converter makes one from `source`.
"""

import argparse
import ctypes
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, LlamaConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import hfquant
from hfquant.checkpoint.writer import ShardWriter, Slot
from hfquant.loader.skeleton import build_skeleton

TINYLLAMA_SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4, "vocab_size": 32000}
SHAPES: dict[str, dict[str, Any]] = {  # the published configs' options, where they are not transformers' defaults
    "tinyllama": {"model_type": "llama", **TINYLLAMA_SHAPE, "num_hidden_layers": 22, "max_position_embeddings": 4096},
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "lfm2-350m": {
        "model_type": "lfm2",
        "hidden_size": 1024,
        "intermediate_size": 6656,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    # Gemma 4 E2B with two sevenths of its blocks and a quarter of its vocabulary, as the whole has 4.6 billion weights.
    "gemma4-e2b-cut": {
        "model_type": "gemma4_text",
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 10,
        "layer_types": 2 * [*4 * ["sliding_attention"], "full_attention"],
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 5,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
        "vocab_size": 65536,
        "vocab_size_per_layer_input": 65536,
    },
}
RECIPES = {  # GPTQ ("feedback") is off: it changes the codes, and not the kernels' work
    "int8": {"method": "int8"},
    "int4": {"method": "int4", "options": {"feedback": False}},
}


def shapes_of(config: PreTrainedConfig) -> dict[str, tuple[int, ...]]:
    model = build_skeleton(config, False)
    return {name: tuple(x.shape) for name, x in model.state_dict().items() if name not in model.all_tied_weights_keys}


def random_weights(config: PreTrainedConfig) -> Iterator[tuple[str, Tensor]]:
    """The same at every call. Each matrix is a window on one pool of noise, which is quicker than drawing them all."""
    shapes = {name: torch.Size(shape) for name, shape in shapes_of(config).items()}
    pool = max(shape.numel() for shape in shapes.values()) + len(shapes)
    noise = (0.02 * torch.randn(pool, generator=torch.Generator().manual_seed(0))).bfloat16()
    for start, (name, shape) in enumerate(shapes.items()):
        matrix = noise[start : start + shape.numel()].view(shape)
        scales_scores = config.model_type == "gemma4_text" and "k_norm" in name  # its attention has no scale of its own
        yield name, matrix if len(shape) > 1 else torch.full_like(matrix, len(matrix) ** -0.5 if scales_scores else 1)


def write_source(config: PreTrainedConfig, folder: Path) -> None:
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    config.save_pretrained(folder)
    writer = ShardWriter(folder, {name: Slot(shape, torch.bfloat16) for name, shape in shapes_of(config).items()})
    for name, tensor in random_weights(config):
        writer.write(name, tensor)


def write_gguf(config: LlamaConfig, path: Path) -> None:
    """In bfloat16, with no tokenizer."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in random_weights(config):
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers a head's two halves
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        gguf_name = gguf_names.get_name(name, try_suffixes=(".weight",))
        if tensor.ndim == 1:
            writer.add_tensor(gguf_name, tensor.float().numpy())
        else:
            writer.add_tensor(gguf_name, tensor.view(torch.int16).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize_gguf(source: Path, target: Path, kind: str) -> None:
    """The embedding and the head get the same type as the other matrices, as they do in hfquant."""
    import gguf
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = gguf.LlamaFileType[f"MOSTLY_{kind}"]
    settings.token_embedding_type = settings.output_tensor_type = gguf.GGMLQuantizationType[kind]
    settings.nthread = torch.get_num_threads()
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not quantize {source} to {kind}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="tinyllama")
    parser.add_argument("--layers", type=int, help="fewer than the shape has, to save time")
    parser.add_argument("--gguf", nargs="*", default=["Q8_0", "Q4_0"], metavar="TYPE", help="such as IQ4_NL")
    args = parser.parse_args()

    config = AutoConfig.for_model(**SHAPES[args.shape] | ({"num_hidden_layers": args.layers} if args.layers else {}))
    write_source(config, args.folder / "source")
    if args.gguf and isinstance(config, LlamaConfig):
        write_gguf(config, unquantized := args.folder / "BF16.gguf")
        for kind in args.gguf:
            quantize_gguf(unquantized, args.folder / f"{kind}.gguf", kind)
        unquantized.unlink()
    for name, recipe in RECIPES.items():
        hfquant.convert(args.folder / "source", {"name": name, **recipe}, args.folder / name, benchmark=False)


if __name__ == "__main__":
    main()
