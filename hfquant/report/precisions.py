"""Measures how much a search loses when an embedder's vectors are stored as int8 or as bits."""

import torch

from hfquant.codec import PRECISIONS, EmbeddingCodec
from hfquant.recipes.figures import METRICS
from hfquant.report.results import Precision
from hfquant.tasks.metrics.scores import Score

NEIGHBOURS = 10


def precisions(codec: EmbeddingCodec, vectors: torch.Tensor, scores: dict[str, Score]) -> list[Precision]:
    """Returns, for each precision, the recall of the true nearest neighbours and its retrieval metrics in `scores`.

    Each of `vectors` [samples, dimensions] is a float query. The documents are the others, encoded and decoded again.
    """
    count = min(NEIGHBOURS, (len(vectors) - 1) // 2)

    def nearest(documents: torch.Tensor) -> torch.Tensor:
        return (vectors @ torch.nn.functional.normalize(documents).T).fill_diagonal_(-torch.inf).topk(count).indices

    found = []
    for name in PRECISIONS if count > 0 else ():
        codes = codec.encode(vectors, name)
        kept = (nearest(vectors)[:, :, None] == nearest(codec.decode(codes, name))[:, None]).any(2).float().mean()
        own = {metric: scores[f"{name}_{metric}"].value for metric in METRICS if f"{name}_{metric}" in scores}
        found.append(Precision(name=name, bytes_per_vector=codes[0].nbytes, neighbours_kept=float(kept), metrics=own))
    return found
