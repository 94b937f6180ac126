"""SmolVLM and Idefics 3: a SigLIP tower, whose neighbouring patches are stacked and then projected."""

from hfquant.architectures.base import MlxVlm, VisionTower

SIGLIP_BLOCK = {
    "ln1": "layer_norm1",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_out": "self_attn.out_proj",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}

SMOLVLM_TOWER = VisionTower(
    ("idefics3", "smolvlm"),
    "idefics3",
    outer={
        "v.patch_embd": "vision_model.embeddings.patch_embedding",
        "v.position_embd": "vision_model.embeddings.position_embedding",
        "v.post_ln": "vision_model.post_layernorm",
        "mm.model.fc": "connector.modality_projection.proj",
    },
    blocks="vision_model.encoder.layers",
    block=SIGLIP_BLOCK,
    mlx=MlxVlm("language_model", needs_head=True),
)
