"""OLMo 2, which has its norms after each branch and not before it, and one over all heads' queries and keys."""

from dataclasses import replace

from hfquant.architectures.base import LlamaCpp, MlxLm
from hfquant.architectures.llama import ATTENTION, LLAMA, MLP, QUERY_KEY_NORMS

OLMO2 = replace(
    LLAMA,
    model_type="olmo2",
    block={
        **ATTENTION,
        **QUERY_KEY_NORMS,
        "attention_output_norm": "post_attention_layernorm",
        **MLP,
        "mlp_output_norm": "post_feedforward_layernorm",
    },
    llama_cpp=LlamaCpp("olmo2", head="required", derives_head_dim=True),
)

OLMO2_IN_MLX = MlxLm("olmo2", "olmo2")
