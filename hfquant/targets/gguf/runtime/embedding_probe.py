"""An embedder's GGUF file against its source: the cosine between their vectors, and the task's own metrics."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import cast

import gguf
import torch
from torch import Tensor, nn

from hfquant.data.samples import Sample
from hfquant.errors import InputError
from hfquant.source.texts import overlong_text
from hfquant.targets.gguf.file.contents import Metadata, setting
from hfquant.targets.gguf.file.reader import read_gguf
from hfquant.targets.gguf.runtime import llama_cpp
from hfquant.targets.gguf.runtime.fidelity import Probe, Quality
from hfquant.targets.gguf.runtime.server import Server, pooled_options, serving
from hfquant.tasks.base import Batch, is_ready
from hfquant.tasks.inputs.modalities import Processor, Text
from hfquant.tasks.metrics.scores import Score
from hfquant.tasks.outputs import Fidelity, Outputs
from hfquant.tasks.retrieval.embedding import Embedding

Embed = Callable[[list[Sample]], Tensor]  # to [samples, width]


class EmbeddingProbe(Probe):
    program = llama_cpp.SERVER
    figures = ("cosine", "single_speedup", "speedup")

    @property
    def task(self) -> Embedding:
        return cast(Embedding, self.source.task)

    @cached_property
    def texts(self) -> list[Sample]:
        """The texts that fidelity is measured on: the ones that the task would choose for any other target."""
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
        metadata = read_gguf(path).metadata
        with serving(path, pooled_options(metadata, self.limit)) as server:
            found = self._quality(lambda texts: self._vectors(server, [text.value for text in texts]))
        return replace(found, parts=self._long_in_llama_cpp(path, metadata)) if parts else found

    def in_transformers(self, model: nn.Module, parts: bool) -> Quality:
        found = self._quality(partial(self.task.embed, model))
        if not parts:
            return found
        [batch] = self.task.probe_batches(self.samples)
        return replace(found, parts=self._long_figures(batch, self.task.outputs(model, batch)))

    @cached_property
    def _source(self) -> tuple[Tensor, dict[str, Score]]:
        return self._measured(partial(self.task.embed, self.source.bench.reference))

    def _vectors(self, server: Server, texts: list[str]) -> Tensor:
        if (vectors := server.embeddings(texts)).shape != (len(texts), width := self._source[0].shape[1]):
            raise server.failure(f"gave no vectors of {width} values, as its source does")
        return vectors

    def _long_in_llama_cpp(self, path: Path, metadata: Metadata) -> dict[str, float]:
        """The file's cosine on a text beyond the model's limit.

        The source's client cuts a long text itself. For llama.cpp it is cut where the file says, as Ollama would.
        """
        task = self.task.at_full_length()
        limit = cast(Text, task.inputs).limit
        is_declared = task.sentence and task.sentence.max_length == limit
        length = setting(metadata, gguf.Keys.LLM.CONTEXT_LENGTH) if is_declared else limit
        whole, cut = _with_clean_cut(self.inputs.processor, overlong_text(self.inputs.processor, limit), length)
        with serving(path, pooled_options(metadata, length)) as server:
            vectors = self._vectors(server, [cut])
        return self._long_figures(task.batch([Sample(whole)]), Outputs(vectors=vectors))

    def _long_figures(self, batch: Batch, found: Outputs) -> dict[str, float]:
        fidelity = Fidelity()
        fidelity.add(self.task.outputs(self.source.bench.reference, batch), found)
        return {f"long_{name}": value for name, value in fidelity.figures().items()}

    def _quality(self, embed: Embed) -> Quality:
        fidelity, (vectors, scores) = Fidelity(), self._measured(embed)
        fidelity.add(Outputs(vectors=self._source[0]), Outputs(vectors=vectors))
        return Quality(fidelity.figures(), scores=scores)

    def _measured(self, embed: Embed) -> tuple[Tensor, dict[str, Score]]:
        """The vectors of `texts`, and the task's scores. The two share many texts, and each is embedded once."""
        known: dict[str, Tensor] = {}

        def remembering(texts: list[Sample]) -> Tensor:
            if new := {text.value: text for text in texts if text.value not in known}:
                shortened = [replace(text, value=self.shortened(text.value)) for text in new.values()]
                known.update(zip(new, embed(shortened), strict=True))
            return torch.stack([known[text.value] for text in texts])

        scores = self.task.scores_of(remembering, self.samples) if self.source.bench.metric_names else {}
        return remembering(self.texts), scores


def _with_clean_cut(tokenizer: Processor, text: str, length: int) -> tuple[str, str]:
    """A long text, and the part of it that has exactly the `length` tokens which truncation keeps.

    llama.cpp takes text and not tokens, and half a word may be tokenized anew. So words are dropped from both ends
    until the cut falls well.
    """
    words = text.split(" ")
    for dropped in range(len(words) // 8 + 1):
        whole = " ".join(words[dropped : len(words) - dropped])
        kept = tokenizer(whole, truncation=True, max_length=length, return_offsets_mapping=True)
        starts, ends = zip(*(span for span in kept.offset_mapping if span[1]), strict=True)  # a special token has none
        cut = whole[min(starts) : max(ends)]
        if tokenizer(cut, verbose=False).input_ids == kept.input_ids:
            return whole, cut
    while len(tokenizer(cut, verbose=False).input_ids) > length:
        cut = cut[:-1]
    return whole, cut
