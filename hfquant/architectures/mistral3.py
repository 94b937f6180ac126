"""Mistral 3, whose language model scales its queries up with their position, and whose tower is Pixtral's."""

from dataclasses import replace

from hfquant.architectures.base import SILU, LlamaCpp, MlxLm, MlxVlm, VisionTower
from hfquant.architectures.llama import MISTRAL

MINISTRAL3 = replace(
    MISTRAL, model_type="ministral3", engine="ministral3", llama_cpp=LlamaCpp("mistral3", interleaved_rope=True)
)
MISTRAL3_TOWER = VisionTower(
    ("mistral3",),
    "pixtral",
    outer={
        "v.patch_embd": "vision_tower.patch_conv",
        "v.pre_ln": "vision_tower.ln_pre",
        "mm.input_norm": "multi_modal_projector.norm",
        "mm.patch_merger": "multi_modal_projector.patch_merger.merging_layer",
        "mm.1": "multi_modal_projector.linear_1",
        "mm.2": "multi_modal_projector.linear_2",
    },
    blocks="vision_tower.transformer.layers",
    block={
        "ln1": "attention_norm",
        "attn_q": "attention.q_proj",
        "attn_k": "attention.k_proj",
        "attn_v": "attention.v_proj",
        "attn_out": "attention.o_proj",
        "ln2": "ffn_norm",
        "ffn_gate": "feed_forward.gate_proj",
        "ffn_up": "feed_forward.up_proj",
        "ffn_down": "feed_forward.down_proj",
    },
    mlx=MlxVlm(paths={"vision_tower": "vision_tower.vision_model"}, activations=SILU),
)

MINISTRAL3_IN_MLX = MlxLm("ministral3", "ministral3")
