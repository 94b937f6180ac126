"""An embedder's GGUF file against its source: the cosine between their vectors, and the task's own metrics."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from hfquant.data.samples import Sample
from hfquant.errors import HfquantError, InputError
from hfquant.pipeline.gguf import llama_cpp
from hfquant.pipeline.gguf.fidelity import Probe, Quality
from hfquant.pipeline.source_model import SourceModel
from hfquant.tasks.base import is_ready
from hfquant.tasks.embedding import Embedding
from hfquant.tasks.outputs import Fidelity, Outputs
from hfquant.tasks.scores import Score


class EmbeddingProbe(Probe):
    program = llama_cpp.EMBEDDING
    figures = ("cosine", "single_speedup", "speedup")

    def __init__(self, source: SourceModel, pooling: list[str]) -> None:
        super().__init__(source)
        self.task, self.pooling = cast(Embedding, source.task), pooling

    @cached_property
    def texts(self) -> list[Sample]:
        """Those that fidelity is measured on, which are the ones that the task would choose for any other model."""
        if is_ready(self.samples):
            raise InputError(
                "llama.cpp does its own tokenizing, so a GGUF embedder is measured on texts, not token ids."
            )
        return [text for batch in self.task.batches(self.samples, self.source.skeleton) for text in batch.samples]

    def describe(self) -> str:
        return f"{len(self.texts):,} texts from {self.samples.name}"

    def source_scores(self) -> dict[str, Score]:
        return self._source[1]

    def in_llama_cpp(self, path: Path, scratch: Path, parts: bool) -> Quality:
        def vectors(texts: list[str]) -> Tensor:
            found = llama_cpp.embeddings(path, texts, self.limit, self.pooling, scratch)
            if (width := found.shape[1]) != (expected := self._source[0].shape[1]):
                raise HfquantError(f"{path.name} gives vectors of {width} values, and its source of {expected}.")
            return found

        return self._quality(vectors)

    def in_transformers(self, model: nn.Module, parts: bool) -> Quality:
        return self._quality(partial(self._vectors, model))

    def _vectors(self, model: nn.Module, texts: list[str]) -> Tensor:
        return self.task.embed(model, list(map(Sample, texts)))

    @cached_property
    def _source(self) -> tuple[Tensor, dict[str, Score]]:
        return self._measured(partial(self._vectors, self.source.bench.reference))

    def _quality(self, vectors: Callable[[list[str]], Tensor]) -> Quality:
        fidelity, (now, scores) = Fidelity(), self._measured(vectors)
        fidelity.add(Outputs(vectors=self._source[0]), Outputs(vectors=now))
        return Quality(fidelity.figures(), scores=scores)

    def _measured(self, vectors: Callable[[list[str]], Tensor]) -> tuple[Tensor, dict[str, Score]]:
        """The vectors of `texts`, and the task's scores. The two share many texts, and each is embedded once."""
        known: dict[str, Tensor] = {}

        def embed(samples: list[Sample]) -> Tensor:
            if new := list(dict.fromkeys(sample.value for sample in samples if sample.value not in known)):
                known.update(zip(new, vectors(list(map(self._shortened, new))), strict=True))
            return torch.stack([known[sample.value] for sample in samples])

        return embed(self.texts), self.task.scores_of(embed, self.samples) if self.source.bench.metric_names else {}

    def _shortened(self, text: str) -> str:
        """llama.cpp does not truncate, so both sides get a text that fits, with room for tokenizers that differ."""
        room, text = 0.9 * self.limit, text[: 32 * self.limit].replace(llama_cpp.SEPARATOR, " ")
        while text and (length := len(self.inputs.processor(text, verbose=False).input_ids)) > room:
            text = text[: int(len(text) * room / length)]
        return text
