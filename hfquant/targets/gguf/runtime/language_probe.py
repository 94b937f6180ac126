"""A language model's GGUF file against its source: on the user's text, and on each kind of text in the probe."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn

from hfquant.common.atomic import require_space
from hfquant.common.progress import track
from hfquant.errors import InputError
from hfquant.targets.gguf.runtime import llama_cpp
from hfquant.targets.gguf.runtime.fidelity import Probe, Quality
from hfquant.targets.gguf.runtime.llama_cpp import Divergence
from hfquant.tasks import Batch
from hfquant.tasks.language.causal import EVALUATED_WINDOWS, CausalLanguage
from hfquant.tasks.language.probe import probe_note, probe_tokens
from hfquant.tasks.metrics.scores import Score
from hfquant.tasks.outputs import Fidelity, Outputs, token_losses
from hfquant.workbench.source_model import SourceModel

PROBE_WIDTH = 256  # about a passage's length: a wider window would add only other passages to a token's context
PROBE_TOKENS = 2048  # that are run for each kind of text, of which half are scored


@dataclass
class Windows:
    """One text as llama-perplexity takes it: in windows of one width, of which it scores only the second halves."""

    source: SourceModel
    name: str
    ids: Tensor  # [windows, width], each starting with BOS if the tokenizer adds one
    _base: Path | None = None  # the source's logits, once written

    @property
    def scored(self) -> int:
        return self.ids[:, llama_cpp.scored_positions(self.ids.shape[1])].numel()

    @cached_property
    def source_losses(self) -> list[float]:
        """The source's mean cross-entropy on each window.

        llama.cpp's own figure would be too low, since the file of the source's logits clips rare tokens.
        """
        return list(map(_mean_loss, self._outputs(self.source.bench.reference)))

    def in_llama_cpp(self, path: Path, scratch: Path) -> Divergence:
        self._base = self._base or self._write_base(scratch / f"source-logits-{self.name}.bin")
        return llama_cpp.divergence(path, self._base, self.ids.shape[1])

    def in_transformers(self, model: nn.Module) -> Divergence:
        fidelity, losses = Fidelity(), []
        for was, now in zip(self._outputs(self.source.bench.reference), self._outputs(model), strict=True):
            fidelity.add(was, now)
            losses.append((_mean_loss(was), _mean_loss(now)))
        self.source_losses, figures = [was for was, _ in losses], fidelity.figures()
        return Divergence(figures["kl"], figures["agreement"], [now for _, now in losses])

    def _outputs(self, model: nn.Module) -> Iterator[Outputs]:
        scored = llama_cpp.scored_positions(self.ids.shape[1])
        for window in track(self.ids, f"Running {self.name} in transformers"):
            logits = Batch({"input_ids": window[None]}).run(model, use_cache=False).logits
            yield Outputs(logits=logits[0, scored].float(), targets=window[1:][scored])

    def _write_base(self, path: Path) -> Path:
        losses: list[float] = []
        with path.open("wb") as file:
            for outputs in self._outputs(self.source.bench.reference):
                assert outputs.logits is not None
                if not losses:
                    require_space(path.parent, 2 * len(self.ids) * outputs.logits.numel(), "the source's logits")
                    llama_cpp.write_base_header(file, self.ids, outputs.logits.shape[1])
                for rows in outputs.logits.split(32):
                    llama_cpp.write_base_rows(file, rows)
                losses.append(_mean_loss(outputs))
        self.source_losses = losses
        return path


class LanguageProbe(Probe):
    program = llama_cpp.PERPLEXITY
    figures = (*CausalLanguage.figures, "speedup")

    def __init__(self, source: SourceModel) -> None:
        super().__init__(source)
        self.task = source.task  # which batches the text

    @cached_property
    def kinds(self) -> list[Windows]:
        """The windows of each kind of text in the probe.

        A kind's passages are joined in a ring, so that the first has a context too, and is scored.
        """
        found, width = [], min(self.limit, PROBE_WIDTH)
        for kind, rows in probe_tokens(self.inputs).items():
            tokens = [token for row in rows for token in row]
            count = min(PROBE_TOKENS // width, len(tokens) // max(1, _scored(width))) if len(tokens) >= width else 0
            offsets = [len(tokens) * i // count for i in range(count)]
            found += [self._windows(kind, 2 * tokens, offsets, width)] if _is_enough(count, width) else []
        return found

    @cached_property
    def evaluated(self) -> list[Windows]:
        """What the main figures are on: the user's text, whose windows overlap if it is short, or else every kind."""
        if self.samples.built_in and self.kinds:
            return self.kinds
        start = self.inputs.start_ids
        tokens: list[int] = []
        for batch in self.task.batches(self.samples, self.source.skeleton):
            ids = batch.arguments["input_ids"]
            for row, real in zip(ids, batch.masks[0] if batch.masks else torch.ones_like(ids).bool(), strict=True):
                row = row[real].tolist()
                tokens += row[len(start) :] if row[: len(start)] == start else row
        width = min(self.limit, len(start) + len(tokens))
        spare = len(start) + len(tokens) - width
        count = min(EVALUATED_WINDOWS, spare // max(1, _scored(width)) + 1)
        if not _is_enough(count, width):
            raise InputError(
                f"{self.samples.name} gives {count * _scored(width)} tokens to score, and a GGUF file is measured on "
                f"at least {llama_cpp.FEWEST_SCORED_TOKENS}. Give --eval-data a longer text."
            )
        return [self._windows("text", tokens, [spare * i // max(1, count - 1) for i in range(count)], width)]

    def _windows(self, name: str, tokens: list[int], offsets: list[int], width: int) -> Windows:
        start = self.inputs.start_ids
        rows = [start + tokens[offset : offset + width - len(start)] for offset in offsets]
        return Windows(self.source, name, torch.tensor(rows))

    def describe(self) -> str:
        count, width = sum(text.scored for text in self.evaluated), self.evaluated[0].ids.shape[1]
        return f"{count:,} tokens of {self.samples.name}, each with at least {width // 2} before it"

    def notes(self) -> list[str]:
        return [probe_note(self.samples)] if self.kinds and not self.samples.built_in else []

    def source_scores(self) -> dict[str, Score]:
        return self._scores([loss for text in self.evaluated for loss in text.source_losses])

    def _scores(self, losses: list[float]) -> dict[str, Score]:
        """The perplexity on the user's text, if there is any.

        The samples to resample are whole windows, since llama-perplexity reports nothing finer.
        """
        return {} if self.samples.built_in else {"perplexity": Score.of(losses, lambda rows: float(rows.mean().exp()))}

    def in_llama_cpp(self, path: Path, scratch: Path, parts: bool) -> Quality:
        return self._quality(lambda text: text.in_llama_cpp(path, scratch), parts)

    def in_transformers(self, model: nn.Module, parts: bool) -> Quality:
        return self._quality(lambda text: text.in_transformers(model), parts)

    def _quality(self, compare: Callable[[Windows], Divergence], parts: bool) -> Quality:
        texts = {text.name: text for text in (*self.evaluated, *(self.kinds if parts else ()))}
        found = {name: compare(text) for name, text in texts.items()}
        main, weights = [found[text.name] for text in self.evaluated], [text.scored for text in self.evaluated]
        before = [loss for text in self.evaluated for loss in text.source_losses]
        after = [loss for one in main for loss in one.losses]  # these windows are all of one width
        fidelity = {
            "kl": _mean([one.kl for one in main], weights),
            "agreement": _mean([one.agreement for one in main], weights),
            "perplexity_ratio": math.exp(fmean(after) - fmean(before)),
        }
        by_kind = {f"{text.name}_kl": found[text.name].kl for text in self.kinds if text.name in found}
        return Quality(fidelity, by_kind, self._scores(after))


def _scored(width: int) -> int:
    return len(range(width)[llama_cpp.scored_positions(width)])


def _is_enough(windows: int, width: int) -> bool:
    return windows * _scored(width) >= llama_cpp.FEWEST_SCORED_TOKENS


def _mean(values: list[float], weights: list[int]) -> float:
    return sum(value * weight for value, weight in zip(values, weights, strict=True)) / sum(weights)


def _mean_loss(outputs: Outputs) -> float:
    assert outputs.logits is not None and outputs.targets is not None
    return float(token_losses(outputs.logits, outputs.targets).double().mean())
