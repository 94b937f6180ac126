"""A reranker's GGUF file against its source: the correlation between their scores, and the task's own metrics."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import torch
from gguf import Keys
from torch import Tensor, nn

from hfquant.data.samples import Sample
from hfquant.errors import InputError
from hfquant.targets.gguf.file.contents import setting
from hfquant.targets.gguf.file.reader import read_gguf
from hfquant.targets.gguf.file.reranker import GIVES_PROBABILITIES
from hfquant.targets.gguf.runtime import llama_cpp
from hfquant.targets.gguf.runtime.fidelity import Probe, Quality
from hfquant.targets.gguf.runtime.server import pooled_options, serving
from hfquant.tasks.base import Batch
from hfquant.tasks.metrics.scores import Score
from hfquant.tasks.outputs import Fidelity, Outputs
from hfquant.tasks.retrieval.reranking import Reranking

QUERY_SHARE, DOCUMENT_SHARE = 0.2, 0.55  # of the model's limit. The rest is for a template
LARGEST_LOGIT = 16.0  # whose sigmoid float32 still tells from 1

Scorer = Callable[[list[Sample]], Tensor]  # from pairs to their logits


class RerankingProbe(Probe):
    program = llama_cpp.SERVER
    figures = ("correlation", "single_speedup", "speedup")

    @property
    def task(self) -> Reranking:
        return cast(Reranking, self.source.task)

    @cached_property
    def batches(self) -> list[Batch]:
        batches = self.task.batches(self.samples, self.source.skeleton)
        if not all(batch.samples and all(pair.second for pair in batch.samples) for batch in batches):
            raise InputError("A GGUF reranker is measured on pairs of texts. Give --eval-data queries with passages.")
        return batches

    def describe(self) -> str:
        return self.task.describe(self.samples, self.batches)

    def source_scores(self) -> dict[str, Score]:
        return self._source[1]

    def in_llama_cpp(self, path: Path, scratch: Path, parts: bool) -> Quality:
        metadata = read_gguf(path).metadata
        with serving(path, pooled_options(metadata, self.limit)) as server:

            def score(pairs: list[Sample]) -> Tensor:
                by_query = groupby(pairs, lambda pair: pair.value)
                scores = torch.cat(
                    [server.scores(query, [str(pair.second) for pair in own]) for query, own in by_query]
                )
                is_probability = setting(metadata, Keys.General.ARCHITECTURE) == GIVES_PROBABILITIES
                return scores.logit() if is_probability else scores

            return self._quality(score)

    def in_transformers(self, model: nn.Module, parts: bool) -> Quality:
        return self._quality(partial(self._logits, model))

    def _logits(self, model: Any, pairs: list[Sample]) -> Tensor:
        return self.task.logits(model, self.task.batch(pairs)).flatten()

    @cached_property
    def _source(self) -> tuple[Tensor, dict[str, Score]]:
        return self._measured(partial(self._logits, self.source.bench.reference))

    def _quality(self, score: Scorer) -> Quality:
        fidelity, (logits, scores) = Fidelity(), self._measured(score)
        fidelity.add(Outputs(scores=self._source[0]), Outputs(scores=logits))
        return Quality(fidelity.figures(), scores=scores)

    def _measured(self, score: Scorer) -> tuple[Tensor, dict[str, Score]]:
        """The logits of `batches`, and the task's scores, for which `score` stands in for the model."""

        def logits(model: Any, batch: Batch) -> Tensor:
            pairs = [
                replace(
                    pair,
                    value=self.shortened(pair.value, QUERY_SHARE),
                    second=self.shortened(str(pair.second), DOCUMENT_SHARE),
                )
                for pair in batch.samples
            ]
            return score(pairs).clamp(-LARGEST_LOGIT, LARGEST_LOGIT).float()[:, None]

        task = copy(self.task)
        vars(task)["logits"] = logits
        scores = task.scores(self.source.skeleton, self.samples) if self.source.bench.metric_names else {}
        return torch.cat([logits(None, batch) for batch in self.batches]).flatten(), scores
