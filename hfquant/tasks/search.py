"""How a sentence-transformers repo is searched with: its prompts, and the similarity of a query to a document."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hfquant.data.samples import Sample

if TYPE_CHECKING:
    from hfquant.source.sentence_model import SentenceModel

DISTANCES = {"euclidean": 2.0, "manhattan": 1.0}  # each one's p
QUERIES_AT_ONCE = 64


@dataclass(frozen=True)
class SearchSettings:
    query_prompt: str = ""
    document_prompt: str = ""
    default_prompt: str = ""  # of `encode`, for a text that is neither
    similarity: str = "cosine"

    @classmethod
    def of(cls, sentence: "SentenceModel | None") -> "SearchSettings":
        """sentence-transformers fills in an empty `query` and `document`, so neither falls back on another prompt."""
        if sentence is None:
            return cls()
        query, document = (sentence.prompts.get(name, "") for name in ("query", "document"))
        return cls(query, document, sentence.default_prompt, sentence.client.similarity_fn_name)

    def query(self, text: str) -> Sample:
        return Sample(self.query_prompt + text, prompt=self.query_prompt)

    def document(self, text: str) -> Sample:
        return Sample(self.document_prompt + text, prompt=self.document_prompt)

    def text(self, sample: Sample) -> Sample:
        """Behind the default prompt, unless it has its own or is no text."""
        if sample.prompt is not None or not isinstance(sample.value, str):
            return sample
        return replace(sample, value=self.default_prompt + sample.value, prompt=self.default_prompt)

    def similarities(self, queries: Tensor, documents: Tensor) -> Iterator[Tensor]:
        """[documents], for each query. In float64, so that rounding here decides no near tie."""
        queries, documents = queries.cpu().double(), documents.cpu().double()
        if self.similarity not in ("dot", *DISTANCES):
            queries, documents = normalize(queries), normalize(documents)
        power = DISTANCES.get(self.similarity)
        for some in queries.split(QUERIES_AT_ONCE):
            yield from -torch.cdist(some, documents, power) if power else some @ documents.T
