"""Measures GGUF files against their source, in llama.cpp."""

from hfquant.targets.gguf.runtime.measure import LlamaCpp

RUNTIME = LlamaCpp
