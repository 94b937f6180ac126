"""gpt-oss, a mixture of experts with biases and a clamped gate, whose attention has a sink for each head."""

from dataclasses import replace

from hfquant.architectures.base import LlamaCpp, MlxLm, Vllm
from hfquant.architectures.llama import ATTENTION, LLAMA, NORMS

FIXED_OPTIONS = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "attention_bias": True}
GPT_OSS = replace(
    LLAMA,
    model_type="gpt_oss",
    block={**NORMS, **ATTENTION, "router": "mlp.router", "experts": "mlp.experts"},
    window="by_layer_type",
    vllm=Vllm(quantizes_head=False),
    llama_cpp=LlamaCpp(
        "gpt-oss",
        biased="all",
        head="required",
        fixed_options=FIXED_OPTIONS,
        global_layers=2,
        names={"mlp_norm": "post_attention_norm"},
        block_tensors={"attn_sinks.weight": "self_attn.sinks"},
    ),
)

GPT_OSS_IN_MLX = MlxLm("gpt_oss", "gpt_oss", has_windows=True, head="required", fixed_options=FIXED_OPTIONS)
