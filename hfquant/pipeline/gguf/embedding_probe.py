"""An embedder's GGUF file against its source: the cosine between their vectors, and the task's own metrics."""

from collections.abc import Callable
from dataclasses import replace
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

Embed = Callable[[list[Sample]], Tensor]  # to [samples, width]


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
        def embed(texts: list[Sample]) -> Tensor:
            vectors = llama_cpp.embeddings(path, [text.value for text in texts], self.limit, self.pooling, scratch)
            if (width := vectors.shape[1]) != (expected := self._source[0].shape[1]):
                raise HfquantError(f"{path.name} gives vectors of {width} values, and its source of {expected}.")
            return vectors

        return self._quality(embed)

    def in_transformers(self, model: nn.Module, parts: bool) -> Quality:
        return self._quality(partial(self.task.embed, model))

    @cached_property
    def _source(self) -> tuple[Tensor, dict[str, Score]]:
        return self._measured(partial(self.task.embed, self.source.bench.reference))

    def _quality(self, embed: Embed) -> Quality:
        fidelity, (vectors, scores) = Fidelity(), self._measured(embed)
        fidelity.add(Outputs(vectors=self._source[0]), Outputs(vectors=vectors))
        return Quality(fidelity.figures(), scores=scores)

    def _measured(self, embed: Embed) -> tuple[Tensor, dict[str, Score]]:
        """The vectors of `texts`, and the task's scores. The two share many texts, and each is embedded once."""
        known: dict[str, Tensor] = {}

        def remembering(texts: list[Sample]) -> Tensor:
            if new := {text.value: text for text in texts if text.value not in known}:
                shortened = [replace(text, value=self._shortened(text.value)) for text in new.values()]
                known.update(zip(new, embed(shortened), strict=True))
            return torch.stack([known[text.value] for text in texts])

        scores = self.task.scores_of(remembering, self.samples) if self.source.bench.metric_names else {}
        return remembering(self.texts), scores

    def _shortened(self, text: str) -> str:
        """llama.cpp does not truncate, so both sides get a text that fits, with room for tokenizers that differ."""
        room, text = 0.9 * self.limit, text[: 32 * self.limit].replace(llama_cpp.SEPARATOR, " ")
        while text and (length := len(self.inputs.processor(text, verbose=False).input_ids)) > room:
            text = text[: int(len(text) * room / length)]
        return text
