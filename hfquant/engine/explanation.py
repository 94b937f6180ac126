"""Implements `hfquant.explain`, which says whether a model runs in the engine, and if not, why.

Of several causes it gives the most basic one, which would remain if the others were cured.
"""

import os
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from hfquant import kernels
from hfquant.engine.families import runner_class_for
from hfquant.engine.families.vision_language import VisionLanguage
from hfquant.engine.forward import EngineForward, Verdict
from hfquant.engine.program import why_no_kernels
from hfquant.kernels.cpu.isolation import isolated
from hfquant.layers.swap import quantized_weights

COMPILED = "torch.compile traces the plain layers. Call the model without it"


class Line(NamedTuple):
    text: str
    is_native: bool


def explain(model: nn.Module) -> str:
    """Says whether a quantized model runs in the native engine or layer by layer, why, and what to do about it.

    Args:
        model: A quantized model, or a module that holds one, such as a SentenceTransformer or a PEFT model.

    Returns:
        A line for each transformers model inside it, such as "BertModel runs in the engine (avx2)." The answer is for
        calls under `torch.no_grad()`. If the latest call took the plain layers all the same, a sentence says why.
    """
    lines = _lines(model, False) or [_plain(model, "the engine runs only transformers models")]
    return "\n".join(line.text for line in lines)


def _lines(module: nn.Module, is_compiled: bool) -> list[Line]:
    is_compiled = is_compiled or module._compiled_call_impl is not None or "_orig_mod" in module._modules
    if forward := _engine_of(module):
        isolated(lambda: bool(forward.current_verdict()))  # the verdict is kept, so the caller's modes must not sway it
        if (verdict := forward.current_verdict()).runner is None:
            inside = _lines_inside(module, is_compiled)
            return [_plain(module, verdict.refusal), *(line for line in inside if line.is_native)]
        return [_plain(module, COMPILED) if is_compiled else _native(module, forward, verdict)]
    lines = _lines_inside(module, is_compiled)
    if not isinstance(module, PreTrainedModel) or any(map(_engine_of, module.modules())):
        return lines
    return lines if lines and not runner_class_for(module) else [_plain(module, _why_not_attached(module))]


def _lines_inside(module: nn.Module, is_compiled: bool) -> list[Line]:
    return [line for child in module.children() for line in _lines(child, is_compiled)]


def _engine_of(module: nn.Module) -> EngineForward | None:
    forwards = map(vars(module).get, ("forward", "_old_forward"))  # accelerate keeps it under the second name
    return next((forward for forward in forwards if isinstance(forward, EngineForward)), None)


def _native(module: nn.Module, forward: EngineForward, verdict: Verdict) -> Line:
    text, refusal = f"{type(module).__name__} runs in the engine ({kernels.describe(module)}).", forward.last_refusal
    inner = next((engine for engine in map(_engine_of, module.modules()) if engine not in (None, forward)), None)
    if isinstance(verdict.runner, VisionLanguage):  # its own code is the usual way to its language model
        text += " That is its language model: the towers run layer by layer."
        refusal = inner.last_refusal if refusal and inner else refusal
    elif refusal and inner and inner.verdict and not inner.last_refusal and not forward.model.config.is_encoder_decoder:
        return Line(f"{text} In its latest call only {type(inner.model).__name__} did, because {refusal}.", True)
    return Line(f"{text} Its latest call did not, because {refusal}." if refusal else text, is_native=True)


def _why_not_attached(model: PreTrainedModel) -> str:
    if not type(model).__module__.startswith("transformers.models."):
        return "its class is not transformers' own, as with remote code or a subclass"
    if runner_class_for(model) is None:
        return "the engine does not support this class"
    if not any(quantized_weights(model)):
        return "it has no quantized layer. Quantize it with hfquant.quantize"
    if model.device.type != "cpu":
        return f"it is on {model.device}, and the engine runs only on a CPU"
    if reason := why_no_kernels():
        return reason
    if os.environ.get("HFQUANT_FUSE") == "0":
        return "HFQUANT_FUSE is 0. Unset it, and load the model again"
    if "forward" in vars(model):
        return "its forward is replaced. The engine runs only if the new one calls the one that it replaced"
    return "it was loaded without the engine, as a model on a GPU is. Load it again, on the CPU"


def _plain(module: nn.Module, reason: str) -> Line:
    text = f"{type(module).__name__} runs layer by layer ({kernels.describe(module)}), because {reason}."
    return Line(text, is_native=False)
