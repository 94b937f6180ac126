"""nDCG, MRR and recall of the first ten results, as trec_eval defines them."""

import math
from collections.abc import Iterable
from functools import partial
from random import Random
from statistics import fmean

import torch
from torch import Tensor

from hfquant.data.retrieval.relevance import Collection, Query, wrong_label
from hfquant.data.samples import Samples
from hfquant.tasks.metrics.scores import Score

DEPTH = 10  # the cutoff k of nDCG@k, MRR@k and recall@k
METRICS = ("ndcg", "mrr", "recall")
LABELS_NEEDED = (
    "a BEIR folder, or rows of query, passage and relevance (name other columns with --column and --label-column). "
    "For spearman, give pairs of texts with a score"
)


def measurable(collection: Collection) -> tuple[str, ...]:
    """Returns the metrics that are defined on this collection, and that can tell a good ranking from a bad one."""
    reasons = _obstacles(collection)
    return tuple(name for name in METRICS if name not in reasons)


def why_unmeasurable(samples: Samples, collection: Collection) -> str:
    """Tells the user why a ranking metric cannot be measured, or returns "" if the samples are not retrieval data."""
    if (label := wrong_label(samples)) is not None:
        return f"The relevance {label!r:.100} is not a number."
    if not any(sample.ids for sample in samples.items):
        return ""
    return " ".join(dict.fromkeys(_obstacles(collection).values())) or "For spearman, give pairs of texts with a score."


def _obstacles(collection: Collection) -> dict[str, str]:
    if not collection.queries:
        return dict.fromkeys(METRICS, "No query has a relevant passage.")
    counts, seen = [], []  # for each query, how many documents it ranks, and which grades they have
    for query in collection.queries:
        counts.append(len(collection.documents) if query.candidates is None else len(query.candidates))
        seen.append({*query.grades.values(), *([0.0] if counts[-1] > len(query.grades) else [])})
    if all(len(grades) == 1 for grades in seen):
        return dict.fromkeys(METRICS, "All of a query's passages are equally relevant, so any ranking is perfect.")
    if not all(grade.is_integer() for grades in seen for grade in grades):
        return dict.fromkeys(METRICS[1:], "mrr and recall need whole grades, with 0 for an irrelevant passage.")
    if not any(0 in grades for grades in seen):
        return dict.fromkeys(METRICS[1:], "mrr and recall need irrelevant passages too, with a relevance of 0.")
    return {} if max(counts) > DEPTH else {"recall": f"recall needs more than {DEPTH} passages for a query."}


def scores(collection: Collection, similarities: Iterable[Tensor]) -> dict[str, Score]:
    """Scores each measurable metric. `similarities` has a tensor for each query: [candidates], or [documents]."""
    rows = [_metrics(query, _best(query, row)) for query, row in zip(collection.queries, similarities, strict=True)]
    return {
        name: Score.of([row[name] for row in rows], guess=partial(_ranked_at_random, collection, name))
        for name in measurable(collection)
    }


def _ranked_at_random(collection: Collection, metric: str, random: Random) -> float:
    def first_results(query: Query) -> list[int]:
        places = range(len(collection.documents)) if query.candidates is None else query.candidates
        return [place for place in random.sample(places, min(DEPTH + 1, len(places))) if place != query.own][:DEPTH]

    return fmean(_metrics(query, first_results(query))[metric] for query in collection.queries)


def _best(query: Query, similarities: Tensor) -> list[int]:
    """Returns the indices of a query's top ten documents. A tie goes to the one earlier in the collection."""
    similarities = similarities.nan_to_num(-math.inf)
    last = similarities.topk(min(DEPTH + 1, len(similarities))).values[-1]
    near = torch.where(similarities >= last)[0]
    order = near[similarities[near].argsort(descending=True, stable=True)][: DEPTH + 1].tolist()
    places = order if query.candidates is None else [query.candidates[i] for i in order]
    return [place for place in places if place != query.own][:DEPTH]


def _metrics(query: Query, ranked: list[int]) -> dict[str, float]:
    gains = [query.grades.get(place, 0) for place in ranked]
    hits = [rank for rank, gain in enumerate(gains, 1) if gain > 0]
    return {
        "ndcg": _discounted(gains) / _discounted(sorted(query.grades.values(), reverse=True)[:DEPTH]),
        "mrr": 1 / hits[0] if hits else 0,
        "recall": len(hits) / sum(grade > 0 for grade in query.grades.values()),
    }


def _discounted(gains: list[float]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains, 1))
