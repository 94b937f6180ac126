"""Gemma, whose norms store their weights less one. Gemma 2 adds a norm after each branch, and Gemma 3 on each head."""

from dataclasses import replace

from hfquant.architectures.base import GELU, LlamaCpp
from hfquant.architectures.llama import LLAMA, QUERY_KEY_NORMS

ROPE_TYPES = ("default", "dynamic", "linear")

GEMMA = replace(LLAMA, model_type="gemma", norm_offset=1.0, engine="gemma", llama_cpp=None)
GEMMA2 = replace(
    GEMMA,
    model_type="gemma2",
    block={
        **LLAMA.block,
        "attention_output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    },
    window="by_layer_type",
    llama_cpp=LlamaCpp("gemma2", GELU, ROPE_TYPES, head="never", global_every=2, wide_scale_at=46),
)
GEMMA3 = replace(
    GEMMA2,
    model_type="gemma3_text",
    block={**GEMMA2.block, **QUERY_KEY_NORMS},
    llama_cpp=LlamaCpp("gemma3", GELU, ROPE_TYPES, global_every=6, wide_scale_at=62),
)
# The roles do not tell all of Gemma 4. Its last blocks may have no keys or values, its values pass a norm without a
# weight, and its runner adds each block's own input, and any experts beside the dense MLP.
GEMMA4 = replace(GEMMA3, model_type="gemma4_text", norm_offset=0.0, engine="gemma4", llama_cpp=None)
