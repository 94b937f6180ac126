"""gpt-oss, a mixture of experts with biases and a clamped gate, whose attention has a sink for each head."""

from dataclasses import replace

from hfquant.architectures.llama import ATTENTION, LLAMA, NORMS

GPT_OSS = replace(
    LLAMA,
    model_type="gpt_oss",
    block={**NORMS, **ATTENTION, "router": "mlp.router", "experts": "mlp.experts"},
    window="by_layer_type",
    llama_cpp=None,
)
