"""A GGUF file's fidelity to the float32 source: in llama.cpp, or else with its weights decoded into transformers.

Both ways score the same tokens or texts, so their figures can be compared.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from hfquant.common.atomic import require_space
from hfquant.common.progress import track
from hfquant.data.columns import as_number
from hfquant.data.samples import Sample
from hfquant.errors import HfquantError, InputError
from hfquant.pipeline.gguf import llama_cpp
from hfquant.pipeline.source_model import SourceModel
from hfquant.tasks import Batch
from hfquant.tasks.base import EVALUATED, is_ready
from hfquant.tasks.causal import EVALUATED_WINDOWS, CausalLanguage
from hfquant.tasks.embedding import Embedding
from hfquant.tasks.inputs import Text
from hfquant.tasks.metrics import spearman
from hfquant.tasks.outputs import Fidelity, Outputs, token_losses


class Probe(ABC):
    """The evaluation data for one kind of model, with the source's outputs on it, which all files share.

    Its figures are the fidelity, and also the task's own metric where `source_metrics` has one.
    """

    program: str  # of llama.cpp
    figures: tuple[str, ...]  # those a requirement may name

    def __init__(self, source: SourceModel) -> None:
        if source.evaluation_samples is None:
            raise InputError(f"{source.files.name} cannot run in llama.cpp, because {source.task.inputs.missing}.")
        self.source, self.samples = source, source.evaluation_samples
        self.limit = cast(Text, source.task.inputs).limit  # the most tokens that the model is given

    @abstractmethod
    def describe(self) -> str:
        """The data, in words. Raises if it cannot be measured on. It needs no weights."""

    @abstractmethod
    def source_metrics(self) -> dict[str, float]: ...

    @abstractmethod
    def in_llama_cpp(self, path: Path, scratch: Path) -> dict[str, float]: ...

    @abstractmethod
    def in_transformers(self, model: nn.Module) -> dict[str, float]: ...


class LanguageProbe(Probe):
    program = llama_cpp.PERPLEXITY
    figures = (*CausalLanguage.figures, "speedup")
    _base: Path | None = None

    @cached_property
    def windows(self) -> Tensor:
        """Token ids [windows, width], each starting with BOS if the tokenizer adds one.

        llama-perplexity scores only the second half of each, so those of a short text overlap.
        """
        start = cast(Text, self.source.task.inputs).start_ids
        tokens: list[int] = []
        for batch in self.source.task.batches(self.samples, self.source.skeleton):
            ids = batch.arguments["input_ids"]
            for row, real in zip(ids, batch.masks[0] if batch.masks else torch.ones_like(ids).bool(), strict=True):
                row = row[real].tolist()
                tokens += row[len(start) :] if row[: len(start)] == start else row
        width = min(self.limit, len(start) + len(tokens))
        room, scored = width - len(start), len(range(width)[llama_cpp.scored_positions(width)])
        count = min(EVALUATED_WINDOWS, (len(tokens) - room) // max(1, scored) + 1)
        if count * scored < llama_cpp.FEWEST_SCORED_TOKENS:
            raise InputError(
                f"{self.samples.name} gives {count * scored} tokens to score, and a GGUF file is measured on at least "
                f"{llama_cpp.FEWEST_SCORED_TOKENS}. Give --eval-data a longer text."
            )
        offsets = [(len(tokens) - room) * i // max(1, count - 1) for i in range(count)]
        return torch.tensor([start + tokens[offset : offset + room] for offset in offsets])

    def describe(self) -> str:
        width = self.windows.shape[1]
        count = self.windows[:, llama_cpp.scored_positions(width)].numel()
        return f"{count:,} tokens of {self.samples.name}, each with at least {width // 2} before it"

    def _outputs(self, model: nn.Module) -> Iterator[Outputs]:
        scored = llama_cpp.scored_positions(self.windows.shape[1])
        for window in track(self.windows, "Running the model in transformers"):
            logits = Batch({"input_ids": window[None]}).run(model, use_cache=False).logits
            yield Outputs(logits=logits[0, scored].float(), targets=window[1:][scored])

    @cached_property
    def _source_perplexity(self) -> float:
        return _perplexity(list(map(_losses, self._outputs(self.source.bench.reference))))

    def source_metrics(self) -> dict[str, float]:
        return {} if self.samples.built_in else {"perplexity": self._source_perplexity}

    def _write_base(self, path: Path) -> Path:
        losses: list[Tensor] = []
        with path.open("wb") as file:
            for outputs in self._outputs(self.source.bench.reference):
                assert outputs.logits is not None
                if not losses:
                    require_space(path.parent, 2 * len(self.windows) * outputs.logits.numel(), "the source's logits")
                    llama_cpp.write_base_header(file, self.windows, outputs.logits.shape[1])
                for rows in outputs.logits.split(32):
                    llama_cpp.write_base_rows(file, rows)
                losses.append(_losses(outputs))
        self._source_perplexity = _perplexity(losses)  # the file clips rare tokens, so llama.cpp's own would be low
        return path

    def in_llama_cpp(self, path: Path, scratch: Path) -> dict[str, float]:
        self._base = self._base or self._write_base(scratch / "source-logits.bin")
        kl, agreement, perplexity = llama_cpp.divergence(path, self._base, self.windows.shape[1])
        return self._with_metric(
            {"kl": kl, "agreement": agreement, "perplexity_ratio": perplexity / self._source_perplexity}
        )

    def in_transformers(self, model: nn.Module) -> dict[str, float]:
        fidelity = Fidelity()
        for was, now in zip(self._outputs(self.source.bench.reference), self._outputs(model), strict=True):
            fidelity.add(was, now)
        return self._with_metric(fidelity.figures())

    def _with_metric(self, figures: dict[str, float]) -> dict[str, float]:
        return figures | {name: was * figures["perplexity_ratio"] for name, was in self.source_metrics().items()}


class EmbeddingProbe(Probe):
    program = llama_cpp.EMBEDDING
    figures = ("cosine", "single_speedup", "speedup")

    def __init__(self, source: SourceModel, pooling: list[str]) -> None:
        super().__init__(source)
        self.task, self.pooling = cast(Embedding, source.task), pooling

    @cached_property
    def _pairs(self) -> list[Sample]:
        """Those that have a similarity for a label, if they are enough for a rank correlation."""
        items = self.samples.at_most(EVALUATED["text"]).items
        pairs = [sample for sample in items if sample.second and as_number(sample.label) is not None]
        return pairs if len({as_number(pair.label) for pair in pairs}) > 1 else []

    @cached_property
    def texts(self) -> list[str]:
        """With labelled pairs, all their first texts and then all their second ones."""
        if is_ready(self.samples):
            raise InputError(
                "llama.cpp does its own tokenizing, so a GGUF embedder is measured on texts, not token ids."
            )
        items = self._pairs or self.task.inputs.arrange(self.samples.at_most(EVALUATED["text"]))
        return list(map(self._shortened, [*(s.value for s in items), *(s.second for s in items if s.second)]))

    def _shortened(self, text: str) -> str:
        """llama.cpp does not truncate, so both sides get a text that fits, with room for tokenizers that differ."""
        room, text = 0.9 * self.limit, text[: 32 * self.limit].replace(llama_cpp.SEPARATOR, " ")
        while text and (length := len(self.task.inputs.processor(text, verbose=False).input_ids)) > room:
            text = text[: int(len(text) * room / length)]
        return text

    def describe(self) -> str:
        return f"{len(self.texts):,} texts from {self.samples.name}"

    def _vectors(self, model: nn.Module) -> Tensor:
        return self.task.embed(model, list(map(Sample, self.texts)))

    @cached_property
    def _source_vectors(self) -> Tensor:
        return self._vectors(self.source.bench.reference)

    def _metrics(self, vectors: Tensor) -> dict[str, float]:
        if not self._pairs:
            return {}
        gold = torch.tensor([as_number(pair.label) for pair in self._pairs])
        firsts, seconds = vectors.chunk(2)
        return {"spearman": spearman(torch.cosine_similarity(firsts, seconds), gold)}

    def source_metrics(self) -> dict[str, float]:
        return self._metrics(self._source_vectors)

    def _compared(self, vectors: Tensor) -> dict[str, float]:
        fidelity = Fidelity()
        fidelity.add(Outputs(vectors=self._source_vectors), Outputs(vectors=vectors))
        return fidelity.figures() | self._metrics(vectors)

    def in_llama_cpp(self, path: Path, scratch: Path) -> dict[str, float]:
        vectors = llama_cpp.embeddings(path, self.texts, self.limit, self.pooling, scratch)
        if (width := vectors.shape[1]) != (expected := self._source_vectors.shape[1]):
            raise HfquantError(f"{path.name} gives vectors of {width} values, and its source of {expected}.")
        return self._compared(vectors)

    def in_transformers(self, model: nn.Module) -> dict[str, float]:
        return self._compared(self._vectors(model))


def _losses(outputs: Outputs) -> Tensor:
    assert outputs.logits is not None and outputs.targets is not None
    return token_losses(outputs.logits, outputs.targets)


def _perplexity(losses: list[Tensor]) -> float:
    return math.exp(torch.cat(losses).double().mean())
