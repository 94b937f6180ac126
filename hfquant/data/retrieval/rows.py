"""Tells retrieval data from other pairs of texts, and reads rows of a query, a passage and its relevance."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hfquant.data import records
from hfquant.data.columns import LABEL_NAMES, Columns, as_text, is_blank, plain_name
from hfquant.data.retrieval import relevance
from hfquant.data.retrieval.beir import read_beir
from hfquant.data.samples import Sample, Samples, digest
from hfquant.data.schema import Schema
from hfquant.data.tables import Table, empty_rows
from hfquant.errors import InputError

if TYPE_CHECKING:
    from hfquant.data import Reader

QUERY_NAMES = ("query", "querytext", "searchquery", "searchterm", "question", "anchor", "q")
POSITIVE_NAMES = ("positive", "positives", "pos", "positivepassage", "positivepassages")
NEGATIVE_NAMES = ("negative", "negatives", "neg", "negativepassage", "negativepassages", "hardnegative")
PASSAGE_NAMES = (
    *("passage", "document", "context", *POSITIVE_NAMES, "passagetext", "documenttext", "doc", "paragraph"),
    *("passages", "documents", "docs", "answer", "text", "content"),
)
RELEVANCE_NAMES = ("relevance", "relevancescore", "relevant", "isrelevant", "rel", "grade", "isselected", "scores")

UNJUDGED = ("n/a", "#n/a", "na", "nan", "null", "none", "-", "?")


def read_retrieval(reader: "Reader", data: object, splits: tuple[str, ...], by_name: bool = True) -> Samples:
    """Reads `data` with `reader`, and sets `ids` on the samples that pair a query with a passage.

    Without `by_name`, only a column named `query` makes a table retrieval data, and `question` or `answer` does not.
    """
    samples = replace(reader, schema=_Retrieval("train" in splits, by_name)).read(data, splits)
    return samples if samples.columns else _by_layout(samples)  # tuples from Python have no columns


@dataclass(frozen=True)
class _Retrieval(Schema):
    is_calibration: bool
    by_name: bool

    def read_path(self, path: Path, reader: "Reader") -> Samples | None:
        return read_beir(path, reader.encoding, self.is_calibration) if path.is_dir() else None

    def read_table(self, table: Table, name: str, reader: "Reader") -> Samples | None:
        columns = Columns(table.columns, table.rows, name)
        if len(chosen := columns.chosen(reader.column)) == 1:
            return None
        pair = _query_and_passage(columns, chosen)
        if not pair or not (self.by_name or pair[:1] == columns.named(["query"])):
            # An inference set repeats each premise too, and its labels are no grades.
            if columns.pair() or (columns.has_header and not chosen):
                return None
            return _by_layout(
                records.text_samples(table, name, [table.columns[i] for i in chosen], reader.label_column)
            )
        label = columns.find_or(reader.label_column, LABEL_NAMES + RELEVANCE_NAMES)
        negatives = [i for i in _negatives(columns) if label is None and i not in pair]
        rows = [list(_row_judgements(row, pair, label, negatives, name)) for row in table.rows]
        items, notes = [sample for row in rows for sample in row], (*table.notes, *empty_rows(rows))
        origin = f"queries from {table.titles(pair[0])}, passages from {table.titles(pair[1])}"
        samples = Samples(name, items, columns=origin, notes=notes, unused=table.unused([*pair, label, *negatives]))
        if label is not None and not samples.labelled():
            return _unranked(samples, f"{table.titles(label)} is blank")
        if label is not None:
            origin += f"; relevance from {table.titles(label)}"
        elif negatives:
            origin += f"; negatives from {table.titles(negatives[0])}"
        elif (other := _possible_relevance(columns)) is not None:
            return _unranked(samples, f"{table.titles(other)} may be the relevance (name it with --label-column)")
        else:
            origin += ", all taken as relevant"
        return _with_notes(replace(samples, columns=origin))


def _unranked(samples: Samples, reason: str) -> Samples:
    items = [replace(sample, ids=None) for sample in samples.items]
    return replace(samples, items=items).noting(f"nothing is ranked, since {reason}")


def _query_and_passage(columns: Columns, chosen: list[int]) -> list[int]:
    """Finds the query's and the passage's columns by name. If the user chose two, one usual name is enough."""
    named = columns.named(QUERY_NAMES), columns.named(PASSAGE_NAMES)
    queries, passages = ([i for i in found if i not in columns.numeric] for found in named)
    pair = chosen or columns.pair() or queries[:1] + passages[:1]
    return pair if len(pair) == 2 and (pair[0] in queries or pair[1] in passages) else []


def _negatives(columns: Columns) -> list[int]:
    """Finds the columns of irrelevant passages, which may be numbered: `negative_1`, `negative_2`."""
    return [i for i, name in enumerate(columns.names) if plain_name(name).rstrip("0123456789") in NEGATIVE_NAMES]


def _possible_relevance(columns: Columns) -> int | None:
    """Finds a column that looks like grades under an unknown name, in which case not every row is relevant."""
    for i, (name, values) in enumerate(zip(columns.names, columns.values, strict=True)):
        grades = set(map(relevance.grade_of, values))
        is_numbering = len(grades) == len(values) > 2 and all(grade is None or grade.is_integer() for grade in grades)
        is_id = is_numbering or plain_name(name).endswith(("id", "idx", "index"))
        if len(grades) > 1 and None not in grades and not is_id:
            return i
    return None


def _row_judgements(
    row: list[Any], pair: list[int], label: int | None, negatives: list[int], source: str
) -> Iterator[Sample]:
    """Yields a sample for each passage of a row. If a cell lists passages, the label's cell may list their grades."""
    query, cell = as_text(row[pair[0]]), row[pair[1]]
    given = (1 if negatives else None) if label is None or is_blank(row[label]) else row[label]
    if isinstance(given, list):
        if len(given) != len(_listed(cell)):
            raise InputError(f"{source} has {len(given)} labels for the {len(_listed(cell))} passages of a query.")
        judged = list(zip(_listed(cell), given, strict=True))
    else:  # one label is for the whole cell, whose parts are then a single text
        judged = [(passage, given) for passage in (_listed(cell) if label is None else [cell])]
    judged += [(passage, 0) for i in negatives for passage in _listed(row[i])]
    for passage, grade in judged:
        if query and (text := as_text(passage)):
            grade = grade.strip() if isinstance(grade, str) else grade
            yield _judgement(query, text, None if str(grade).casefold() in UNJUDGED else grade)


def _listed(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]


def _judgement(query: str, passage: str, label: Any) -> Sample:
    """Makes a judged pair. Its ids are hashes, so that ties are not broken by row order, which often favours hits."""
    return Sample(query, passage, label, ids=(digest(query), digest(passage)))


def _by_layout(samples: Samples) -> Samples:
    """Treats unnamed pairs as judgements if their labels are whole grades and the first texts repeat, as queries do."""
    grades = (relevance.grade_of(s.label) if s.second and not s.turns else None for s in samples.items)
    if not all(grade is not None and grade.is_integer() for grade in grades):
        return samples
    if 2 * len({sample.value for sample in samples.items}) > len(samples):
        return samples
    return _with_notes(replace(samples, items=[_judgement(s.value, str(s.second), s.label) for s in samples.items]))


def _with_notes(samples: Samples) -> Samples:
    qrels, notes = relevance.collect(relevance.graded(relevance.judgements(samples)))
    total = len({document for grades in qrels.values() for document in grades})
    return samples.noting(*notes, *relevance.corpus_note(min(total, relevance.MAX_DOCUMENTS), total))
