"""Tiny models whose widths suit every scheme. It imports only torch and transformers, so other environments can too."""

import torch
import transformers as tf

SCHEMES = ("W4A16", "W8A16", "W8A8", "FP8", "FP8_BLOCK", "NVFP4", "NVFP4A16", "MXFP4")
SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1, "vocab_size": 320}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64, "initializer_range": 0.06}
ROUTED = SIZES | {"num_experts_per_tok": 2, "intermediate_size": 128}
MODELS = {
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES)),
    "qwen3_moe": lambda: tf.Qwen3MoeForCausalLM(tf.Qwen3MoeConfig(**ROUTED, num_experts=2, moe_intermediate_size=128)),
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**ROUTED, num_local_experts=2)),
    "granitemoe": lambda: tf.GraniteMoeForCausalLM(tf.GraniteMoeConfig(**ROUTED, num_local_experts=2)),
}


def build(kind, dtype=torch.float32):
    torch.manual_seed(0)
    return MODELS[kind]().eval().to(dtype)
