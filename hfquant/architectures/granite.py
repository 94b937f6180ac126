"""Granite, dense or a mixture: Llama with multipliers on the embedding, the scores, each branch and the logits."""

from dataclasses import replace

from hfquant.architectures.base import LlamaCpp, MlxLm, Multipliers
from hfquant.architectures.llama import ATTENTION, LLAMA, NORMS

GRANITE = replace(
    LLAMA,
    model_type="granite",
    multipliers=Multipliers("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"),
    llama_cpp=LlamaCpp("granite", biased="all", interleaved_rope=True),
)
GRANITE_MOE = replace(
    GRANITE,
    model_type="granitemoe",
    block={**NORMS, **ATTENTION, "router": "block_sparse_moe.router", "experts": "block_sparse_moe.experts"},
    llama_cpp=LlamaCpp("granitemoe", biased="all", interleaved_rope=True),
)
GRANITE_MOE_SHARED = replace(
    GRANITE_MOE,
    model_type="granitemoeshared",
    block={**GRANITE_MOE.block, "shared_gate_up": "shared_mlp.input_linear", "shared_down": "shared_mlp.output_linear"},
)

GRANITE_IN_MLX = MlxLm("granite", "granite", derives_head_dim=True)
GRANITE_MOE_IN_MLX = MlxLm(
    "granitemoe", "granitemoe", derives_head_dim=True, paths={"experts": "switch_mlp", "router": "router.layer"}
)
