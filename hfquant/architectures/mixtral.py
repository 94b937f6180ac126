"""Mixtral, which is Mistral with a mixture of experts for its MLP."""

from dataclasses import replace

from hfquant.architectures.base import MlxLm
from hfquant.architectures.llama import ATTENTION, EXPERTS, MISTRAL, NORMS

MIXTRAL = replace(MISTRAL, model_type="mixtral", block={**NORMS, **ATTENTION, **EXPERTS})

MIXTRAL_IN_MLX = MlxLm(
    "mixtral",
    "mixtral",
    rope_types=("default",),
    derives_head_dim=True,
    paths={"mlp.experts": "block_sparse_moe.switch_mlp", "mlp.gate": "block_sparse_moe.gate"},
)
