"""The passages that a reranker ranks for each query. No model chooses them, so every model ranks the same ones."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hfquant.data.retrieval.relevance import Collection, Query
from hfquant.data.samples import Samples

RETRIEVED = 20  # a query's candidates are this many from BM25, and up to this many judged documents
MAX_PAIRS = 5000
K1, B = 0.9, 0.4  # BM25's parameters in Anserini, with which BEIR's baseline was run
TERM = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")  # a word, or a CJK character


def with_candidates(samples: Samples) -> tuple[Collection, list[str]]:
    """Returns the queries that fit in MAX_PAIRS, each with its candidates, and notes on how those were chosen.

    Rows give each query its passages. A corpus does not, nor do rows of positives alone, so BM25 finds them.
    """
    whole = Collection.of(samples)
    is_given = not samples.corpus and any(len(set(query.grades.values())) > 1 for query in whole.queries)
    found = (set(query.grades) for query in whole.queries) if is_given else _retrieved(whole)
    queries: list[Query] = []
    pairs = 0
    for query, places in zip(whole.queries, found, strict=True):
        pairs += len(places)
        if queries and pairs > MAX_PAIRS:
            break
        queries.append(replace(query, candidates=sorted(places)))
    notes = [] if is_given or not queries else [f"each query reranks BM25's top {RETRIEVED} and its judged passages"]
    if len(queries) < len(whole.queries):
        notes.append(f"reranking stops at {MAX_PAIRS:,} pairs, which is {len(queries):,} of the queries")
    return replace(whole, queries=queries), notes


def _retrieved(collection: Collection) -> Iterator[set[int]]:
    for query, scores in zip(collection.queries, bm25(collection), strict=True):
        best = [place for place in np.argsort(-scores, kind="stable")[: RETRIEVED + 1].tolist() if place != query.own]
        judged = sorted(query.grades, key=lambda place: (-query.grades[place], place))
        yield {*best[:RETRIEVED], *judged[:RETRIEVED]}


def bm25(collection: Collection) -> Iterator[np.ndarray]:
    """Yields, for each query, the BM25 score of every document, as [documents]."""
    asked = [TERM.findall(query.text.casefold()) for query in collection.queries]
    wanted, total = {term for terms in asked for term in terms}, len(collection.documents)
    postings, lengths = defaultdict[str, list[int]](list), np.zeros(total)
    for place, text in enumerate(collection.documents):
        terms = TERM.findall(text.casefold())
        lengths[place] = len(terms)
        for term, count in Counter(filter(wanted.__contains__, terms)).items():
            postings[term] += place, count
    damping = K1 * (1 - B + B * lengths * total / max(1, lengths.sum()))
    index = {term: np.reshape(found, (-1, 2)).T for term, found in postings.items()}
    for terms in asked:
        scores = np.zeros(total)
        for places, counts in (index[term] for term in terms if term in index):
            rarity = math.log(1 + (total - len(places) + 0.5) / (len(places) + 0.5))
            scores[places] += rarity * counts / (counts + damping[places])
        yield scores
