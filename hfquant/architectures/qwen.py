"""Qwen 2, which is Llama with biases in attention, and Qwen 3, which has a norm on each head's queries and keys."""

from dataclasses import replace

from hfquant.architectures.base import LlamaCpp
from hfquant.architectures.llama import LLAMA, QUERY_KEY_NORMS

QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    window="by_layer_type",
    llama_cpp=LlamaCpp("qwen2", biased=("query", "key", "value"), derives_head_dim=True),
)
QWEN3 = replace(QWEN2, model_type="qwen3", block={**LLAMA.block, **QUERY_KEY_NORMS}, llama_cpp=LlamaCpp("qwen3"))
