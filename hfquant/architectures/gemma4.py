"""Gemma 4, of which the roles do not tell all.

Its last blocks may have no keys or values, its values pass a norm without a weight, and each block may add an input of
its own, and experts beside the dense MLP.
"""

from dataclasses import replace

from hfquant.architectures.base import GELU, LlamaCpp, MlxLm, MlxVlm, VisionTower
from hfquant.architectures.gemma import GEMMA3

GEMMA4 = replace(
    GEMMA3,
    model_type="gemma4_text",
    norm_offset=0.0,
    engine="gemma4",
    llama_cpp_bidirectional=None,
    llama_cpp=LlamaCpp(
        "gemma4",
        GELU,
        rope_types=("default", "proportional"),
        global_layers="listed",
        keys={
            "attention.shared_kv_layers": "num_kv_shared_layers",
            "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        },
        tensors={
            "per_layer_token_embd.weight": "embed_tokens_per_layer.weight",
            "per_layer_model_proj.weight": "per_layer_model_projection.weight",
            "per_layer_proj_norm.weight": "per_layer_projection_norm.weight",
        },
        block_tensors={
            "ffn_gate_inp.weight": "router.proj.weight",
            "ffn_gate_inp.scale": "router.scale",
            "ffn_gate_up_exps.weight": "experts.gate_up_proj",
            "ffn_down_exps.weight": "experts.down_proj",
            "ffn_down_exps.scale": "router.per_expert_scale",
            "pre_ffw_norm_2.weight": "pre_feedforward_layernorm_2.weight",
            "post_ffw_norm_1.weight": "post_feedforward_layernorm_1.weight",
            "post_ffw_norm_2.weight": "post_feedforward_layernorm_2.weight",
            "inp_gate.weight": "per_layer_input_gate.weight",
            "proj.weight": "per_layer_projection.weight",
            "post_norm.weight": "post_per_layer_input_norm.weight",
            "layer_output_scale.weight": "layer_scalar",
        },
        printed_tokens=(
            *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
            *("<|tool_response>", "<tool_response|>", '<|"|>'),
        ),
    ),
)
GEMMA4_TOWER = VisionTower(
    ("gemma4",),
    "gemma4v",
    outer={
        "v.patch_embd": "vision_tower.patch_embedder.input_proj",
        "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
        "v.std_bias": "vision_tower.std_bias",
        "v.std_scale": "vision_tower.std_scale",
        "mm.input_projection": "embed_vision.embedding_projection",
    },
    blocks="vision_tower.encoder.layers",
    block={
        "ln1": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_out": "self_attn.o_proj",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
        "ffn_post_norm": "post_feedforward_layernorm",
    },
    mlx=MlxVlm(),
)

GEMMA4_IN_MLX = MlxLm(
    "gemma4_text",
    "gemma4_text",
    GELU,
    ("default", "proportional"),
    partial_rope=True,
    has_flat_rope=False,
    has_windows=True,
    fixed_options={"attention_bias": False},
    options={"global_head_dim": "head_dim", "num_global_key_value_heads": "num_key_value_heads"},
    paths={"experts": "experts.switch_glu"},
)
