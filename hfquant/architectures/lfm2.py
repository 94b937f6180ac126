"""LFM2, in which most blocks have a gated short convolution in place of attention."""

from dataclasses import replace

from hfquant.architectures.base import LlamaCpp, MlxLm
from hfquant.architectures.llama import ATTENTION, LLAMA

LFM2 = replace(
    LLAMA,
    model_type="lfm2",
    block={
        "attention_norm": "operator_norm",
        **ATTENTION,
        "query_norm": "self_attn.q_layernorm",
        "key_norm": "self_attn.k_layernorm",
        "attention_output": "self_attn.out_proj",
        "convolution_input": "conv.in_proj",
        "convolution": "conv.conv",
        "mixer_output": "conv.out_proj",
        "mlp_norm": "ffn_norm",
        "gate": "feed_forward.w1",
        "up": "feed_forward.w3",
        "down": "feed_forward.w2",
    },
    after={"final_norm": "embedding_norm"},
    activation="silu",
    engine="hybrid",
    llama_cpp=LlamaCpp(
        "lfm2",
        derives_head_dim=True,
        keys={"shortconv.l_cache": "conv_L_cache"},
        names={"convolution": "shortconv.conv", "mixer_output": "shortconv.out_proj", "final_norm": "token_embd_norm"},
    ),
)

LFM2_IN_MLX = MlxLm(
    "lfm2",
    "lfm2",
    rope_types=("default",),
    derives_head_dim=True,
    head="never",
    options={"block_dim": "hidden_size", "block_ff_dim": "intermediate_size"},
)
