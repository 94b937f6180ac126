"""Pairs of texts written for hfquant: queries with passages for a reranker, and questions with their contexts."""

from pathlib import Path

from hfquant.data.samples import Sample, Samples


def built_in_pairs() -> Samples:
    """Pairs each query with its answer, a related passage that is no answer, and the next query's two passages."""
    text = Path(__file__).with_name("pairs.txt").read_text(encoding="utf-8")
    rows = [line.split("\t") for line in text.splitlines()]
    pairs = zip(rows, rows[1:] + rows[:1], strict=True)
    items = [Sample(row[0], passage) for row, following in pairs for passage in row[1:] + following[1:]]
    return Samples("hfquant's probe queries", items)  # not `built_in`, which would have them split into sentences


def built_in_questions() -> Samples:
    """Pairs each question with its context. A line of the file is a context and its questions, split by tabs."""
    lines = Path(__file__).with_name("questions.txt").read_text(encoding="utf-8").splitlines()
    rows = (line.split("\t") for line in lines)
    return Samples("hfquant's probe questions", [Sample(question, row[0]) for row in rows for question in row[1:]])
