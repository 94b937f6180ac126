"""Gemma, whose norms store their weights less one. Gemma 2 adds a norm after each branch, and Gemma 3 on each head."""

from dataclasses import replace

from hfquant.architectures.base import GELU, LlamaCpp, MlxLm, MlxVlm, VisionTower
from hfquant.architectures.llama import LLAMA, QUERY_KEY_NORMS
from hfquant.architectures.smolvlm import SIGLIP_BLOCK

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
    llama_cpp=LlamaCpp("gemma2", GELU, ROPE_TYPES, head="never", global_layers=2, wide_scale_at=46),
)
GEMMA3 = replace(
    GEMMA2,
    model_type="gemma3_text",
    block={**GEMMA2.block, **QUERY_KEY_NORMS},
    llama_cpp=LlamaCpp("gemma3", GELU, ROPE_TYPES, global_layers=6, wide_scale_at=62),
    llama_cpp_bidirectional=LlamaCpp("gemma-embedding", GELU, ROPE_TYPES, head="never", causal=False, global_layers=6),
)
GEMMA3_TOWER = VisionTower(
    ("gemma3",),
    "gemma3",
    outer={
        "v.patch_embd": "vision_tower.embeddings.patch_embedding",
        "v.position_embd": "vision_tower.embeddings.position_embedding",
        "v.post_ln": "vision_tower.post_layernorm",
        "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
        "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
    },
    blocks="vision_tower.encoder.layers",
    block=SIGLIP_BLOCK,
    mlx=MlxVlm(
        paths={"vision_tower": "vision_tower.vision_model"}, needs_head=True, text_options=("mm_tokens_per_image",)
    ),
)

GEMMA_IN_MLX = MlxLm(
    "gemma", "gemma", GELU, rope_types=("default",), head="never", fixed_options={"attention_bias": False}
)
GEMMA2_IN_MLX = replace(GEMMA_IN_MLX, model_type="gemma2", name="gemma2")
GEMMA3_IN_MLX = MlxLm(
    "gemma3_text",
    "gemma3_text",
    GELU,
    ROPE_TYPES,
    has_windows=True,
    fixed_options={"attention_bias": False, "final_logit_softcapping": None},
    period_option="sliding_window_pattern",
)
