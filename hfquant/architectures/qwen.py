"""Qwen 2, which is Llama with biases in attention, and Qwen 3, which has a norm on each head's queries and keys."""

from dataclasses import replace

from hfquant.architectures.base import LlamaCpp, MlxLm, MlxVlm, Paths, VisionTower
from hfquant.architectures.llama import EXPERTS, LLAMA, QUERY_KEY_NORMS

QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    window="by_layer_type",
    llama_cpp=LlamaCpp("qwen2", biased=("query", "key", "value"), derives_head_dim=True),
)
QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    block={**LLAMA.block, **QUERY_KEY_NORMS},
    llama_cpp=LlamaCpp("qwen3", scorer={"cls.output": "score"}),
)

SHARED_EXPERT: Paths = {
    "shared_gate": "mlp.shared_expert.gate_proj",
    "shared_up": "mlp.shared_expert.up_proj",
    "shared_down": "mlp.shared_expert.down_proj",
    "shared_weight": "mlp.shared_expert_gate",
}
# In both mixtures, a block has either the dense MLP or the experts. llama.cpp's all have experts.
ALL_SPARSE = {"mlp_only_layers": [], "decoder_sparse_step": 1}
QWEN2_MOE = replace(
    QWEN2,
    model_type="qwen2_moe",
    block={**QWEN2.block, **EXPERTS, **SHARED_EXPERT},
    llama_cpp=LlamaCpp(
        "qwen2moe",
        biased=("query", "key", "value"),
        head="required",
        derives_head_dim=True,
        fixed_options={**ALL_SPARSE, "norm_topk_prob": False},
    ),
)
QWEN3_MOE = replace(
    QWEN3,
    model_type="qwen3_moe",
    block={**QWEN3.block, **EXPERTS},
    window="always",
    llama_cpp=LlamaCpp("qwen3moe", fixed_options={**ALL_SPARSE, "norm_topk_prob": True}),
)

# The language models inside the vision-language ones. Their positions have three axes, which the rotary module shows.
QWEN2_VL = replace(QWEN2, model_type="qwen2_vl_text", llama_cpp=None)
QWEN2_5_VL = replace(QWEN2_VL, model_type="qwen2_5_vl_text")
QWEN3_VL = replace(QWEN3, model_type="qwen3_vl_text", window="never", engine="qwen3_vl", llama_cpp=LlamaCpp("qwen3vl"))
QWEN3_VL_MOE = replace(
    QWEN3_VL,
    model_type="qwen3_vl_moe_text",
    block=QWEN3_MOE.block,
    llama_cpp=LlamaCpp("qwen3vlmoe", fixed_options=ALL_SPARSE),
)
QWEN3_TOWER = VisionTower(
    ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    "qwen3vl_merger",
    outer={
        "v.patch_embd": "visual.patch_embed.proj",
        "v.position_embd": "visual.pos_embed",
        "v.post_ln": "visual.merger.norm",
        "mm.0": "visual.merger.linear_fc1",
        "mm.2": "visual.merger.linear_fc2",
    },
    blocks="visual.blocks",
    block={
        "ln1": "norm1",
        "attn_qkv": "attn.qkv",
        "attn_out": "attn.proj",
        "ln2": "norm2",
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
    },
    mlx=MlxVlm(paths={"visual": "vision_tower"}, shares_model_type=True),
)

UNBIASED = {"attention_bias": False}
IN_SWITCH = {"experts": "switch_mlp"}
QWEN2_IN_MLX = MlxLm("qwen2", "qwen2", derives_head_dim=True)
QWEN3_IN_MLX = MlxLm("qwen3", "qwen3", fixed_options=UNBIASED)
QWEN2_MOE_IN_MLX = MlxLm(
    "qwen2_moe",
    "qwen2_moe",
    rope_types=("default",),
    derives_head_dim=True,
    head="required",
    fixed_options={**ALL_SPARSE, "norm_topk_prob": False, "qkv_bias": True},
    paths=IN_SWITCH,
)
QWEN3_MOE_IN_MLX = MlxLm(
    "qwen3_moe",
    "qwen3_moe",
    rope_types=("default",),
    fixed_options=UNBIASED,
    options={"num_experts": "num_experts"},
    paths=IN_SWITCH,
)
QWEN3_VL_IN_MLX = replace(QWEN3_IN_MLX, model_type="qwen3_vl_text", name=None)
QWEN3_VL_MOE_IN_MLX = replace(QWEN3_MOE_IN_MLX, model_type="qwen3_vl_moe_text", name=None)
