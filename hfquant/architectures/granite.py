"""Dense Granite, which is Llama with a multiplier on the embedding, attention's scores, each branch and the logits."""

from dataclasses import replace

from hfquant.architectures.base import LlamaCpp, Multipliers
from hfquant.architectures.llama import LLAMA

GRANITE = replace(
    LLAMA,
    model_type="granite",
    multipliers=Multipliers("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"),
    llama_cpp=LlamaCpp("granite", biased="all", interleaved_rope=True),
)
