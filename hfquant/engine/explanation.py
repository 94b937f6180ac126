"""Implements `hfquant.explain`, which says whether a model runs in the engine, and if not, why."""

import os
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from hfquant import kernels
from hfquant.engine.families import runner_class_for
from hfquant.engine.forward import EngineForward
from hfquant.kernels.cpu.isolation import isolated
from hfquant.layers.swap import quantized_weights


class Line(NamedTuple):
    text: str
    is_native: bool


def explain(model: nn.Module) -> str:
    """Says whether a quantized model runs in the native engine or layer by layer, and why.

    Args:
        model: A quantized model, or a module that holds one, such as a SentenceTransformer or a PEFT model.

    Returns:
        A line for each transformers model inside it, such as "BertModel runs in the engine (avx2)." The answer is for
        calls under `torch.no_grad()`. If the latest call took the plain layers all the same, a sentence says why.
    """
    lines = _lines(model) or [_plain(model, "the engine runs only transformers models")]
    return "\n".join(line.text for line in lines)


def _lines(module: nn.Module) -> list[Line]:
    forward = vars(module).get("forward")
    forward = forward if isinstance(forward, EngineForward) else vars(module).get("_old_forward")  # under accelerate
    if isinstance(forward, EngineForward):
        isolated(lambda: bool(forward.current_verdict()))  # the verdict is kept, so the caller's modes must not sway it
        verdict = forward.current_verdict()
        if verdict.runner is not None:
            latest = f" Its latest call did not, because {forward.last_refusal}." if forward.last_refusal else ""
            text = f"{type(module).__name__} runs in the engine ({kernels.describe(module)}).{latest}"
            return [Line(text, is_native=True)]
        return [_plain(module, verdict.refusal), *(line for line in _lines_inside(module) if line.is_native)]
    if not isinstance(module, PreTrainedModel):
        return _lines_inside(module)
    return _lines_inside(module) or [_plain(module, _why_not_attached(module))]


def _why_not_attached(model: PreTrainedModel) -> str:
    if os.environ.get("HFQUANT_FUSE") == "0":
        return "HFQUANT_FUSE is 0"
    if runner_class_for(model) is None:
        return "the engine does not support this class"
    if not any(quantized_weights(model)):
        return "it has no quantized layer"
    if model.device.type != "cpu":
        return "the engine runs only on a CPU"
    return "it was loaded without the engine, as a model on a GPU is. Load it again, on the CPU"


def _lines_inside(module: nn.Module) -> list[Line]:
    return [line for child in module.children() for line in _lines(child)]


def _plain(module: nn.Module, reason: str) -> Line:
    text = f"{type(module).__name__} runs layer by layer ({kernels.describe(module)}), because {reason}."
    return Line(text, is_native=False)
