"""GPT-2, with learned positions, layer norms and no gate."""

from hfquant.architectures.base import GELU, Architecture, LlamaCpp, MlxLm

GPT2 = Architecture(
    "gpt2",
    before={"embedding": "wte", "position_embedding": "wpe"},
    blocks="h",
    block={
        "attention_norm": "ln_1",
        "qkv": "attn.c_attn",
        "attention_output": "attn.c_proj",
        "mlp_norm": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    },
    after={"final_norm": "ln_f"},
    engine="gpt2",
    llama_cpp=LlamaCpp(
        "gpt2",
        GELU,
        rope_types=(),
        biased="all",
        fixed_options={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    ),
)

GPT2_IN_MLX = MlxLm(
    "gpt2",
    "gpt2",
    GELU,
    head="never",
    fixed_options={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "n_inner": None},
    options={"n_ctx": "n_positions"},
)
