"""Qwen 3.5, in which most blocks have the gated delta rule in place of attention, and attention has an output gate."""

from dataclasses import replace

from hfquant.architectures.base import LlamaCpp, MlxLm, Paths, Vllm
from hfquant.architectures.llama import ATTENTION, EXPERTS, LLAMA, MLP, NORMS, QUERY_KEY_NORMS
from hfquant.architectures.qwen import IN_SWITCH, SHARED_EXPERT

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
IN_LLAMA_CPP = LlamaCpp(
    "qwen35",
    partial_rope=True,
    keys={
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    },
    names={"mlp_norm": "post_attention_norm"},
    block_tensors={"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"},
    draft_blocks="mtp.layers",
    draft_tensors={
        "nextn.eh_proj.weight": "mtp.fc.weight",
        "nextn.enorm.weight": "mtp.pre_fc_norm_embedding.weight",
        "nextn.hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
        "nextn.shared_head_norm.weight": "mtp.norm.weight",
    },
)

QWEN3_5 = replace(
    LLAMA,
    model_type="qwen3_5_text",
    block={**NORMS, **MIXERS, **MLP},
    norm_offset=1.0,
    gates_attention=True,
    engine="hybrid",
    llama_cpp=IN_LLAMA_CPP,
    vllm=Vllm((*Vllm.float_roles, "delta_decay", "delta_strength")),  # these two have fewer rows than a kernel's tile
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    block={**NORMS, **MIXERS, **EXPERTS, **SHARED_EXPERT},
    llama_cpp=replace(IN_LLAMA_CPP, name="qwen35moe"),
)

QWEN3_5_IN_MLX = MlxLm(
    "qwen3_5_text",
    "qwen3_5",
    partial_rope=True,
    period_option="full_attention_interval",
    trunk="language_model.model",
    adds_norm_offset=True,
)
QWEN3_5_MOE_IN_MLX = replace(QWEN3_5_IN_MLX, model_type="qwen3_5_moe_text", name="qwen3_5_moe", paths=IN_SWITCH)
