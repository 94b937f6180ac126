"""The runtimes that `--to` can name, and the names of the GGUF types. Importing this loads no heavy package."""

from typing import NamedTuple

from hfquant.errors import InputError, suggest

DEFAULT_RECIPES = {  # of each target; None is hfquant's own checkpoint
    None: "int8-dynamic",
    "gguf": "Q4_K_M",
    "onnx": "int8-dynamic",
    "compressed-tensors": "cuda-int8-weight-only",  # its codes are copied as they are, and it needs no data
}
TARGETS = tuple(name for name in DEFAULT_RECIPES if name)


class GgufType(NamedTuple):
    description: str
    expect: tuple[str, ...]  # loose bounds, which only a ruined file misses


_CLOSE, _USABLE, _ROUGH = ("cosine>=0.98", "kl<=0.1"), ("cosine>=0.9", "kl<=0.6"), ("cosine>=0.7", "kl<=1.5")
GGUF_TYPES = {
    "F16": GgufType("16-bit floats, not quantized. Needs no data.", _CLOSE),
    "Q8_0": GgufType("8.5 bits a weight, and almost exact. It is rounded without GPTQ, and so is quick.", _CLOSE),
    "Q6_K": GgufType("6.6 bits a weight.", _USABLE),
    "Q5_K_M": GgufType("5.5 bits a weight, with more for the sensitive tensors.", _USABLE),
    "Q5_0": GgufType("5.5 bits a weight, in blocks of 32.", _USABLE),
    "Q4_K_M": GgufType("4.5 bits a weight, with more for the sensitive tensors. The default.", _USABLE),
    "Q4_K_S": GgufType("4.5 bits a weight, with more for only a few tensors.", _USABLE),
    "IQ4_XS": GgufType("4.25 bits a weight, on a non-uniform grid.", _USABLE),
    "IQ4_NL": GgufType("4.5 bits a weight, on a non-uniform grid in blocks of 32.", _USABLE),
    "Q4_0": GgufType("4.5 bits a weight, in blocks of 32.", _USABLE),
    "Q3_K_M": GgufType("3.4 bits a weight, with more for the sensitive tensors.", _ROUGH),
    "Q2_K": GgufType("2.6 bits a weight, with more for the sensitive tensors.", _ROUGH),
    "auto": GgufType("A type for each tensor, to fit --max-size or to meet a --require on fidelity.", _ROUGH),
}


def target_named(name: object) -> str:
    if (target := str(name).strip().lower()) not in TARGETS:
        raise InputError(f"hfquant cannot convert to {name!r}. {suggest(target, TARGETS)}")
    return target


def gguf_type(name: str) -> str | None:
    """The key of `GGUF_TYPES` that `name` spells in any letter case."""
    return next((key for key in GGUF_TYPES if key.lower() == name.strip().lower()), None)


def are_gguf_types(text: str) -> bool:
    """Whether `text` is a GGUF type, or several with commas."""
    names = [name for name in text.split(",") if name.strip()]
    return bool(names) and all(map(gguf_type, names))
