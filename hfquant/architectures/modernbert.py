"""ModernBERT, an encoder with RoPE, a gated MLP, no biases, and a window in most layers."""

from hfquant.architectures.base import GELU, Architecture, LlamaCpp

MODERNBERT = Architecture(
    "modernbert",
    before={"embedding": "embeddings.tok_embeddings", "embedding_norm": "embeddings.norm"},
    blocks="layers",
    block={
        "attention_norm": "attn_norm",  # an identity in the first block
        "qkv": "attn.Wqkv",
        "attention_output": "attn.Wo",
        "mlp_norm": "mlp_norm",
        "gate_up": "mlp.Wi",
        "down": "mlp.Wo",
    },
    after={"final_norm": "final_norm"},
    window="by_layer_type",
    engine="modernbert",
    llama_cpp=LlamaCpp(
        "modern-bert",
        GELU,
        rope_types=("default",),
        head="never",
        causal=False,
        derives_head_dim=True,
        global_layers="first",
        scorer={"cls": "head.dense", "cls.norm": "head.norm", "cls.output": "classifier"},
    ),
)
