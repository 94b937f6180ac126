"""Nomic BERT, which is BERT with RoPE, a gated MLP and no biases in its matrices."""

from hfquant.architectures.base import Architecture, LlamaCpp
from hfquant.architectures.llama import ATTENTION, MLP

NOMIC_BERT = Architecture(
    "nomic_bert",
    before={
        "embedding": "embeddings.word_embeddings",
        "token_type_embedding": "embeddings.token_type_embeddings",
        "embedding_norm": "embeddings.LayerNorm",
    },
    blocks="layers",
    block={**ATTENTION, "attention_sum_norm": "post_attention_layernorm", **MLP, "mlp_sum_norm": "post_mlp_layernorm"},
    engine=None,
    llama_cpp=LlamaCpp("nomic-bert", biased="all", head="never", causal=False, joins_qkv=True, derives_head_dim=True),
)
