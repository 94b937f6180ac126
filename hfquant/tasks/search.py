"""How a sentence-transformers repo is searched with: its prompts, and the similarity of a query to a document."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hfquant.checkpoint.reader import sentence_modules
from hfquant.data.samples import Sample
from hfquant.tasks.pooling import read_settings

DISTANCES = {"euclidean": 2.0, "manhattan": 1.0}  # each one's p
QUERIES_AT_ONCE = 64


@dataclass(frozen=True)
class SearchSettings:
    query_prompt: str = ""
    document_prompt: str = ""
    default_prompt: str = ""  # of `encode`, for a text that is neither
    pools_prompt: bool = True
    similarity: str = "cosine"

    @classmethod
    def read(cls, folder: Path | None) -> "SearchSettings":
        """sentence-transformers fills in an empty `query` and `document`, so neither falls back on another prompt."""
        if folder is None:
            return cls()
        config = read_settings(folder / "config_sentence_transformers.json")
        given = config["prompts"] if isinstance(config.get("prompts"), dict) else {}
        names = ("query", "document", str(config.get("default_prompt_name")))
        query, document, default = (str(given.get(name) or "") for name in names)
        poolings = (folder / path for kind, path in sentence_modules(folder) if kind == "Pooling")
        pools_prompt = all(read_settings(path / "config.json").get("include_prompt", True) for path in poolings)
        return cls(query, document, default, pools_prompt, str(config.get("similarity_fn_name") or "cosine"))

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
        if self.similarity not in ("dot", "dot_product", *DISTANCES):
            queries, documents = normalize(queries), normalize(documents)
        power = DISTANCES.get(self.similarity)
        for some in queries.split(QUERIES_AT_ONCE):
            yield from -torch.cdist(some, documents, power) if power else some @ documents.T
