"""Queries, the documents that they search, and how relevant each is, cut to a size that can be measured."""

import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hfquant.data.columns import as_number, plain_name
from hfquant.data.samples import Sample, Samples, counted

MAX_QUERIES = 1000
MAX_DOCUMENTS = 10_000
WORDS = {
    **dict.fromkeys(("true", "yes", "y", "relevant", "positive"), 1.0),
    **dict.fromkeys(("false", "no", "n", "irrelevant", "notrelevant", "nonrelevant", "negative"), 0.0),
}

Qrels = dict[str, dict[str, float]]  # qrels[query id][document id] is the relevance grade


@dataclass(frozen=True)
class Query:
    text: str
    grades: dict[int, float]  # each judged document's relevance, by its index in the collection
    own: int | None = None  # the document that is the query itself, as in ArguAna, which is not ranked
    candidates: Sequence[int] | None = None  # the sorted indices of the documents to rank, or None for all


@dataclass(frozen=True)
class Collection:
    """The queries and the documents that ranking is measured on, within `MAX_QUERIES` and `MAX_DOCUMENTS`."""

    queries: list[Query]  # each has a relevant document
    documents: list[str]  # sorted by descending id, which is how trec_eval breaks ties

    @classmethod
    def of(cls, samples: Samples) -> "Collection":
        judged = judgements(samples)
        qrels, texts = collect(graded(judged))[0], {sample.ids[0]: sample.value for sample in judged if sample.ids}
        chosen = chosen_queries(qrels)
        documents = samples.corpus or {sample.ids[1]: str(sample.second) for sample in judged if sample.ids}
        needed = {name for query in chosen for name in qrels[query]}
        others = sorted(documents.keys() - needed)
        others = random.Random(0).sample(others, max(0, min(len(others), MAX_DOCUMENTS - len(needed))))
        places = {name: i for i, name in enumerate(sorted([*needed, *others], reverse=True))}

        def query(name: str) -> Query:
            is_copy = name in places and qrels[name].get(name, 0) <= 0 and documents[name].endswith(texts[name])
            grades = {places[document]: grade for document, grade in qrels[name].items()}
            return Query(texts[name], grades, places[name] if is_copy else None)

        return cls(list(map(query, chosen)), [documents[name] for name in places])


def grade_of(label: Any) -> float | None:
    """Returns a label as a relevance grade, or None if it is not one. As in trec_eval, a negative one counts as 0."""
    number = as_number(label)
    return WORDS.get(plain_name(str(label))) if number is None else max(0.0, number)


def judgements(samples: Samples) -> list[Sample]:
    """Returns the query-passage pairs to rank by: the labelled ones, or all if none has a label.

    If any label is not a relevance grade, no pair is returned.
    """
    pairs = [sample for sample in samples.items if sample.ids]
    return [] if wrong_label(samples) is not None else [pair for pair in pairs if pair.has_label] or pairs


def wrong_label(samples: Samples) -> Any:
    return next((s.label for s in samples.items if s.ids and s.has_label and grade_of(s.label) is None), None)


def chosen_queries(qrels: Mapping[str, Mapping[str, float]]) -> list[str]:
    """Returns a seeded sample of the queries with a relevant document, whose judged documents fit in the limit."""
    answered = sorted(query for query, grades in qrels.items() if any(grades.values()))
    random.Random(0).shuffle(answered)
    chosen: list[str] = []
    documents: set[str] = set()
    for query in answered[:MAX_QUERIES]:
        documents.update(qrels[query])
        if chosen and len(documents) > MAX_DOCUMENTS:
            break
        chosen.append(query)
    return chosen


def collect(rows: Iterable[tuple[str, str, float]]) -> tuple[Qrels, list[str]]:
    """Builds qrels from rows of (query id, document id, grade), with notes on what ranking will leave out."""
    qrels: Qrels = defaultdict(dict)
    disputed = set()
    for query, document, grade in rows:
        if (earlier := qrels[query].setdefault(document, grade)) != grade:
            qrels[query][document] = max(earlier, grade)
            disputed.add((query, document))
    answered, chosen = sum(any(grades.values()) for grades in qrels.values()), len(chosen_queries(qrels))
    notes = [f"the highest relevance counts for {counted(len(disputed), 'pair')} judged twice"] if disputed else []
    if answered < len(qrels):
        notes.append(f"no passage is relevant to {len(qrels) - answered:,} of the queries, which ranking leaves out")
    if chosen < answered:
        notes.append(f"ranking takes a seeded sample of {chosen:,} of the {answered:,} queries")
    return dict(qrels), notes


def graded(judged: Iterable[Sample]) -> Iterable[tuple[str, str, float]]:
    return ((*s.ids, (grade_of(s.label) or 0.0) if s.has_label else 1.0) for s in judged if s.ids)


def corpus_note(kept: int, total: int) -> list[str]:
    note = f"the corpus of {total:,} documents is cut to {kept:,}: the judged ones, and a seeded sample of the rest"
    return [note] if kept < total else []
