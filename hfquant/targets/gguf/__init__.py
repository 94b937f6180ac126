"""GGUF files in llama.cpp's own types, for llama.cpp, Ollama and LM Studio.

`file` says what a model's file holds, `plan` gives each tensor a type, and `write` chooses the codes.
"""

from hfquant.targets import About, FileType

_CLOSE, _USABLE, _ROUGH = ("cosine>=0.98", "kl<=0.1"), ("cosine>=0.9", "kl<=0.6"), ("cosine>=0.7", "kl<=1.5")
GGUF_TYPES = {
    "F16": FileType("16-bit floats, not quantized. Needs no data.", _CLOSE),
    "BF16": FileType("bfloat16, which has float32's range, and holds most sources exactly. Needs no data.", _CLOSE),
    "Q8_0": FileType("8.5 bits a weight, and almost exact. It is rounded without GPTQ, and so is quick.", _CLOSE),
    "Q6_K": FileType("6.6 bits a weight.", _USABLE),
    "Q5_K_M": FileType("5.5 bits a weight, with more for the sensitive tensors.", _USABLE),
    "Q5_0": FileType("5.5 bits a weight, in blocks of 32.", _USABLE),
    "Q4_K_M": FileType("4.5 bits a weight, with more for the sensitive tensors. The default.", _USABLE),
    "Q4_K_S": FileType("4.5 bits a weight, with more for only a few tensors.", _USABLE),
    "IQ4_XS": FileType("4.25 bits a weight, on a non-uniform grid.", _USABLE),
    "IQ4_NL": FileType("4.5 bits a weight, on a non-uniform grid in blocks of 32.", _USABLE),
    "Q4_0": FileType("4.5 bits a weight, in blocks of 32.", _USABLE),
    "MXFP4": FileType("4.25 bits a weight in the experts, or in a dense model's blocks, and 8.5 elsewhere.", _USABLE),
    "Q3_K_M": FileType("3.4 bits a weight, with more for the sensitive tensors.", _ROUGH),
    "IQ3_M": FileType("3.4 bits a weight from a codebook, with more for the sensitive tensors.", _ROUGH),
    "IQ3_XXS": FileType("3.1 bits a weight, from a codebook.", _ROUGH),
    "Q2_K": FileType("2.6 bits a weight, with more for the sensitive tensors.", _ROUGH),
    "IQ2_M": FileType("2.6 bits a weight from a codebook, with more for only a few tensors.", _ROUGH),
    "auto": FileType("A type for each tensor, to fit --max-size or to meet a --require on fidelity.", _ROUGH),
}

ABOUT = About("GGUF", default_recipe="Q4_K_M", packages=("gguf",), types=GGUF_TYPES)
