"""Qwen 3.5, in which most blocks have the gated delta rule in place of attention, and attention has an output gate."""

from dataclasses import replace

from hfquant.architectures.base import Paths
from hfquant.architectures.llama import ATTENTION, EXPERTS, LLAMA, MLP, NORMS, QUERY_KEY_NORMS
from hfquant.architectures.qwen import SHARED_EXPERT

MIXERS: Paths = {
    **ATTENTION,
    **QUERY_KEY_NORMS,
    "delta_qkv": "linear_attn.in_proj_qkv",
    "delta_gate": "linear_attn.in_proj_z",
    "delta_decay": "linear_attn.in_proj_a",
    "delta_strength": "linear_attn.in_proj_b",
    "convolution": "linear_attn.conv1d",
    "delta_norm": "linear_attn.norm",
    "mixer_output": "linear_attn.out_proj",
}

QWEN3_5 = replace(
    LLAMA,
    model_type="qwen3_5_text",
    block={**NORMS, **MIXERS, **MLP},
    norm_offset=1.0,
    gates_attention=True,
    engine="hybrid",
    llama_cpp=None,
)
QWEN3_5_MOE = replace(QWEN3_5, model_type="qwen3_5_moe_text", block={**NORMS, **MIXERS, **EXPERTS, **SHARED_EXPERT})
