"""Llama, which most other decoders are described as a change to, and Mistral, which adds a sliding window."""

from dataclasses import replace

from hfquant.architectures.base import USUAL_ROPE, Architecture, LlamaCpp, MlxLm, Paths

ATTENTION: Paths = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "attention_output": "self_attn.o_proj",
}
QUERY_KEY_NORMS: Paths = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
MLP: Paths = {"gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj"}
EXPERTS: Paths = {"router": "mlp.gate", "experts": "mlp.experts"}
NORMS: Paths = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}

LLAMA = Architecture(
    "llama",
    before={"embedding": "embed_tokens"},
    blocks="layers",
    block={"attention_norm": "input_layernorm", **ATTENTION, "mlp_norm": "post_attention_layernorm", **MLP},
    after={"final_norm": "norm"},
    llama_cpp=LlamaCpp("llama", rope_types=(*USUAL_ROPE, "llama3", "longrope"), biased="all", interleaved_rope=True),
)
MISTRAL = replace(LLAMA, model_type="mistral", window="always")

LLAMA_IN_MLX = MlxLm("llama", "llama")
MISTRAL_IN_MLX = MlxLm("mistral", "mistral")
