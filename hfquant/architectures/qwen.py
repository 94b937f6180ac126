"""Qwen 2, which is Llama with biases in attention, and Qwen 3, which has a norm on each head's queries and keys."""

from dataclasses import replace

from hfquant.architectures.base import LlamaCpp, Paths
from hfquant.architectures.llama import EXPERTS, LLAMA, QUERY_KEY_NORMS

QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    window="by_layer_type",
    llama_cpp=LlamaCpp("qwen2", biased=("query", "key", "value"), derives_head_dim=True),
)
QWEN3 = replace(QWEN2, model_type="qwen3", block={**LLAMA.block, **QUERY_KEY_NORMS}, llama_cpp=LlamaCpp("qwen3"))

SHARED_EXPERT: Paths = {
    "shared_gate": "mlp.shared_expert.gate_proj",
    "shared_up": "mlp.shared_expert.up_proj",
    "shared_down": "mlp.shared_expert.down_proj",
    "shared_weight": "mlp.shared_expert_gate",
}
# In both mixtures, a block has either the dense MLP or the experts.
QWEN2_MOE = replace(QWEN2, model_type="qwen2_moe", block={**QWEN2.block, **EXPERTS, **SHARED_EXPERT}, llama_cpp=None)
QWEN3_MOE = replace(QWEN3, model_type="qwen3_moe", block={**QWEN3.block, **EXPERTS}, window="always", llama_cpp=None)

# The language models inside the vision-language ones. Their positions have three axes, which the rotary module shows.
QWEN2_VL = replace(QWEN2, model_type="qwen2_vl_text", llama_cpp=None)
QWEN2_5_VL = replace(QWEN2_VL, model_type="qwen2_5_vl_text")
QWEN3_VL = replace(QWEN3, model_type="qwen3_vl_text", window="never", engine="qwen3_vl", llama_cpp=None)
QWEN3_VL_MOE = replace(QWEN3_VL, model_type="qwen3_vl_moe_text", block=QWEN3_MOE.block)
