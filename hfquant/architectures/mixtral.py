"""Mixtral, which is Mistral with a mixture of experts for its MLP."""

from dataclasses import replace

from hfquant.architectures.llama import ATTENTION, EXPERTS, MISTRAL, NORMS

MIXTRAL = replace(MISTRAL, model_type="mixtral", block={**NORMS, **ATTENTION, **EXPERTS})
