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

DISTANCES = {"euclidean": 2.0, "manhattan": 1.0}  # the p of each distance's norm
QUERIES_AT_ONCE = 64


@dataclass(frozen=True)
class SearchSettings:
    query_prompt: str = ""
    document_prompt: str = ""
    default_prompt: str = ""  # what `encode` uses, for a text that is neither a query nor a document
    similarity: str = "cosine"

    @classmethod
    def of(cls, sentence: "SentenceModel | None") -> "SearchSettings":
        """Reads a repo's settings. A missing `query` or `document` prompt is empty, as in sentence-transformers."""
        if sentence is None:
            return cls()
        query, document = (sentence.prompts.get(name, "") for name in ("query", "document"))
        return cls(query, document, sentence.default_prompt, sentence.client.similarity_fn_name)

    def query(self, text: str) -> Sample:
        return Sample(self.query_prompt + text, prompt=self.query_prompt)

    def document(self, text: str) -> Sample:
        return Sample(self.document_prompt + text, prompt=self.document_prompt)

    def text(self, sample: Sample) -> Sample:
        """Puts the default prompt in front of a text. A sample that has a prompt, or is no text, is unchanged."""
        if sample.prompt is not None or not isinstance(sample.value, str):
            return sample
        return replace(sample, value=self.default_prompt + sample.value, prompt=self.default_prompt)

    def similarities(self, queries: Tensor, documents: Tensor) -> Iterator[Tensor]:
        """Yields each query's similarities as [documents], in float64 so that rounding decides no near tie."""
        queries, documents = queries.cpu().double(), documents.cpu().double()
        if self.similarity not in ("dot", *DISTANCES):
            queries, documents = normalize(queries), normalize(documents)
        power = DISTANCES.get(self.similarity)
        for some in queries.split(QUERIES_AT_ONCE):
            yield from -torch.cdist(some, documents, power) if power else some @ documents.T
