"""Phi-3, which is Mistral with fused matrices."""

from dataclasses import replace

from hfquant.architectures.base import LlamaCpp, MlxLm
from hfquant.architectures.llama import MISTRAL

PHI3 = replace(
    MISTRAL,
    model_type="phi3",
    block={
        "attention_norm": "input_layernorm",
        "qkv": "self_attn.qkv_proj",
        "attention_output": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "gate_up": "mlp.gate_up_proj",
        "down": "mlp.down_proj",
    },
    llama_cpp=LlamaCpp("phi3", rope_types=("default", "longrope"), partial_rope=True, derives_head_dim=True),
)

PHI3_IN_MLX = MlxLm("phi3", "phi3", rope_types=("default", "longrope"), partial_rope=True, derives_head_dim=True)
