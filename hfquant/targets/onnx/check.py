"""Runs a new graph beside its float model, at shapes and paddings other than the one that it was traced at.

An exporter can bake in a length, a batch size or the absence of padding. Such a graph is right on typical inputs and
wrong on others, so the card's averages would hide it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.func import functional_call

from hfquant.data import built_in_text
from hfquant.errors import HfquantError, InputError
from hfquant.targets.onnx.graph.trace import PREFIX, Exported
from hfquant.targets.onnx.session import Session
from hfquant.tasks import Batch, Task
from hfquant.tasks.inputs.modalities import Text
from hfquant.tasks.retrieval.embedding import Embedding

LONGEST = 2048  # tokens; attention's memory grows with the square of the length
IMAGE_COUNTS = (4, 1, 3)
# An error is one sample's RMS difference from float, over the RMS of that output. Rounding adds about as much at every
# shape, so the first, plain probe sets the bound for the others.
ALWAYS_ALLOWED, TIMES_THE_FIRST, MOST_AT_FIRST = 0.25, 3, 0.6


@dataclass(frozen=True)
class Probe:
    description: str
    arguments: dict[str, Tensor]
    expected: dict[str, Tensor]


@torch.no_grad()
def run_probes(model: nn.Module, task: Task, rounded: dict[str, Tensor], calibration: list[Batch]) -> list[Probe]:
    """The float model's answers. `rounded` replaces the weights whose error is known, and is too large to allow for."""
    is_text = isinstance(task.inputs, Text)
    probes, replaced = [], {PREFIX + name: weight for name, weight in rounded.items()}
    for description, arguments in _texts(task) if is_text else _images(task, calibration):
        exported = Exported(model, task, list(arguments))
        try:
            probes.append(Probe(description, arguments, functional_call(exported, replaced, tuple(arguments.values()))))
        except (RuntimeError, IndexError, ValueError) as error:
            if not probes:  # past the first, it is a shape that the source does not take either
                raise InputError(f"{type(model).__name__} cannot be exported, as a batch fails: {error}") from error
    return probes


def _texts(task: Task) -> Iterator[tuple[str, dict[str, Tensor]]]:
    tokenizer, paragraphs = task.inputs.processor, [sample.value for sample in built_in_text("probe").items]
    positions = getattr(task.config, "max_position_embeddings", None) or LONGEST
    longest = min(tokenizer.model_max_length, positions if positions > 0 else LONGEST, LONGEST)

    def encode(texts: list[str], length: int, seconds: list[str] | None = None, **options: str) -> dict[str, Tensor]:
        settings = {"padding": True, "truncation": True, "max_length": min(length, longest)} | options
        found = tokenizer(texts, seconds, return_tensors="pt", **settings)
        return {name: t for name, t in found.items() if name != "token_type_ids" or name in task.accepts}

    uneven = [paragraphs[0], "It rains.", "Is it far?", paragraphs[1][:90], "The boat sails at twelve."]
    whole = " ".join(paragraphs * 3)
    yield "a batch without padding", encode(paragraphs[:4], 24)
    yield "one short text", encode(uneven[1:2], 16)
    yield "a padded batch", encode(uneven, 61)
    yield "pairs of texts", encode(uneven[1:3], 40, paragraphs[2:4])
    if isinstance(task, Embedding):  # a classifier would read its answer from a padding token
        yield "a batch padded on the other side", encode(uneven, 33, padding_side=_other(tokenizer.padding_side))
    for length in (1, 2):
        yield f"a length of {length}", {name: t[:, :length] for name, t in encode(uneven[1:2], 16).items()}
    yield "one word", encode(["rain"], 16)
    # Where positions are numbered from 2, as in RoBERTa, the source refuses the longest that its config suggests.
    for length in dict.fromkeys([longest] if longest == tokenizer.model_max_length else [longest, longest - 2]):
        yield f"a length of {length}", encode([whole, uneven[-1]], length)


def _other(side: str) -> str:
    return "left" if side == "right" else "right"


def _images(task: Task, calibration: list[Batch]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Fixed ranges hold only for images like the calibration's. Otherwise smooth blotches stand in for photos."""
    if calibration:
        images = torch.cat([batch.arguments["pixel_values"].float() for batch in calibration[:1]])
    else:
        _, channels, *size = task.inputs.stand_in(1)["pixel_values"].shape  # type: ignore[index]
        noise = torch.randn(sum(IMAGE_COUNTS), channels, 6, 6, generator=torch.Generator().manual_seed(0))
        images = nn.functional.interpolate(noise, size, mode="bicubic")
    for start, count in enumerate(IMAGE_COUNTS):
        yield f"a batch of {count}", {"pixel_values": images[torch.arange(start, start + count) % len(images)]}


def check_graph(path: Path, task: Task, probes: list[Probe]) -> None:
    """Raises unless the file loads, and answers every probe as the float model did."""
    doing = "loading"
    try:
        session, answers = Session(path, task), []
        for probe in probes:
            doing = probe.description
            answers.append(session.outputs(probe.arguments))
    except Exception as error:  # ONNX Runtime's exceptions share no other base
        raise _not_kept(f"ONNX Runtime fails on {doing}: {str(error).strip()[:300]}") from error
    for name in probes[0].expected:
        errors = sample_errors(name, probes, answers)
        for probe, found in zip(probes, errors, strict=True):
            limit = MOST_AT_FIRST if probe is probes[0] else max(ALWAYS_ALLOWED, TIMES_THE_FIRST * errors[0])
            if not math.isfinite(found) or (found > limit and _holds_a_word(probe, task)):
                raise _not_kept(f"On {probe.description}, its {name} is off by {found:.0%} of its size")


def _holds_a_word(probe: Probe, task: Task) -> bool:
    """A sequence with no room for one is unlike any in training, and magnifies rounding: tenfold for BERT's [CLS]."""
    ids = probe.arguments.get("input_ids")
    return ids is None or ids.shape[1] > task.inputs.processor.num_special_tokens_to_add()


def sample_errors(name: str, probes: list[Probe], answers: list[dict[str, Tensor]]) -> list[float]:
    """For each probe, the error of its worst sample in the output `name`. Padding tokens are left out."""
    pairs = []
    for probe, answer in zip(probes, answers, strict=True):
        was, now, mask = probe.expected[name].double(), answer[name].double(), probe.arguments.get("attention_mask")
        if now.shape != was.shape:
            raise _not_kept(f"On {probe.description}, its {name} is {list(now.shape)} and not {list(was.shape)}")
        is_by_token = mask is not None and (was.ndim == 3 or name in ("start_logits", "end_logits"))
        kept = mask.bool() if mask is not None and is_by_token else [slice(None)] * len(was)
        pairs.append([(a[rows], b[rows]) for a, b, rows in zip(was, now, kept, strict=True)])
    # One size serves all the probes, since a single logit may lie near zero.
    size = torch.stack([was.square().mean() for samples in pairs for was, _ in samples]).mean().clamp(min=1e-30)
    worst = (torch.stack([(now - was).square().mean() for was, now in samples]).max() for samples in pairs)
    return [float((squared / size).sqrt()) for squared in worst]


def _not_kept(finding: str) -> HfquantError:
    return HfquantError(f"The ONNX graph does not match the float model, so it was not kept. {finding}.")
