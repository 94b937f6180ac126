"""The architectures that hfquant describes by itself: llama.cpp's name for each, and for each of its weights."""

from dataclasses import dataclass, field

SILU = ("silu", "swish")
# llama.cpp computes all of these by the tanh formula, which is within 5e-4 of the exact one.
GELU = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python", "gelu_python_tanh", "gelu_accurate")
ANY_ROPE = ("default", "dynamic", "linear", "yarn")


@dataclass(frozen=True)
class Family:
    """Modules are named as in the file, and map to their paths inside the base model or inside one layer."""

    architecture: str
    before: dict[str, str]  # the modules that precede the layers
    layers: str  # the path of the list of layers
    block: dict[str, str]
    after: dict[str, str] = field(default_factory=dict)
    biased: tuple[str, ...] | None = ()  # the modules whose bias llama.cpp adds; None for all
    activations: tuple[str, ...] = SILU
    rope_types: tuple[str, ...] = ()
    own_head: bool = True  # whether llama.cpp reads a head that is not the embedding
    interleaved_rope: bool = False  # llama.cpp rotates neighbouring channels, where transformers rotates halves
    norm_offset: float = 0.0


EMBEDDING, FINAL_NORM = {"token_embd": "embed_tokens"}, {"output_norm": "norm"}
LLAMA_BLOCK = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
GEMMA_BLOCK = LLAMA_BLOCK | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
PHI3_BLOCK = {
    "attn_norm": "input_layernorm",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_up": "mlp.gate_up_proj",
    "ffn_down": "mlp.down_proj",
}
GPT2_BLOCK = {
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
BERT_EMBEDDINGS = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
}
BERT_BLOCK = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}

LLAMA = Family(
    "llama",
    EMBEDDING,
    "layers",
    LLAMA_BLOCK,
    FINAL_NORM,
    biased=None,
    rope_types=(*ANY_ROPE, "llama3", "longrope"),
    interleaved_rope=True,
)
BERT = Family("bert", BERT_EMBEDDINGS, "encoder.layer", BERT_BLOCK, biased=None, activations=GELU, own_head=False)

FAMILIES = {  # by `model_type`
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": Family(
        "qwen2", EMBEDDING, "layers", LLAMA_BLOCK, FINAL_NORM, ("attn_q", "attn_k", "attn_v"), rope_types=ANY_ROPE
    ),
    "qwen3": Family("qwen3", EMBEDDING, "layers", LLAMA_BLOCK | HEAD_NORMS, FINAL_NORM, rope_types=ANY_ROPE),
    "gemma2": Family(
        "gemma2",
        EMBEDDING,
        "layers",
        GEMMA_BLOCK,
        FINAL_NORM,
        activations=GELU,
        rope_types=("default", "dynamic", "linear"),
        own_head=False,
        norm_offset=1.0,
    ),
    "gemma3_text": Family(
        "gemma3",
        EMBEDDING,
        "layers",
        GEMMA_BLOCK | HEAD_NORMS,
        FINAL_NORM,
        activations=GELU,
        rope_types=("default", "dynamic", "linear"),
        norm_offset=1.0,
    ),
    "phi3": Family("phi3", EMBEDDING, "layers", PHI3_BLOCK, FINAL_NORM, rope_types=("default", "longrope")),
    "gpt2": Family(
        "gpt2",
        {"token_embd": "wte", "position_embd": "wpe"},
        "h",
        GPT2_BLOCK,
        {"output_norm": "ln_f"},
        biased=None,
        activations=GELU,
    ),
    "bert": BERT,
    "xlm-roberta": BERT,
}
