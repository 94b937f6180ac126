"""Queries and passages written for hfquant, to measure a reranker on when the user gives none."""

from pathlib import Path

from hfquant.data.samples import Sample, Samples


def built_in_pairs() -> Samples:
    """Each query with its answer, a passage on its subject that does not answer it, and two of the next query's."""
    text = Path(__file__).with_name("pairs.txt").read_text(encoding="utf-8")
    rows = [line.split("\t") for line in text.splitlines()]
    pairs = zip(rows, rows[1:] + rows[:1], strict=True)
    items = [Sample(row[0], passage) for row, following in pairs for passage in row[1:] + following[1:]]
    return Samples("hfquant's probe queries", items)  # not `built_in`, which would have them split into sentences
