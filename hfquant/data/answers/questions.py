"""Questions about contexts, with their answers: SQuAD's JSON, or its rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from hfquant.data.cells import structure
from hfquant.data.columns import LABEL_NAMES, Columns, as_text, is_blank
from hfquant.data.samples import Sample, Samples
from hfquant.data.schema import Schema
from hfquant.data.tables import Table, first_rows, holds_anything, rest_unread
from hfquant.errors import InputError

if TYPE_CHECKING:
    from hfquant.data import Reader

QUESTION_NAMES, CONTEXT_NAMES = ("question", "query"), ("context", "passage", "paragraph")
GOLD_NAMES = ("answers", "answer", "answers.text", "answertext")


@dataclass(frozen=True)
class Answers:
    texts: tuple[str, ...]  # any one of them is right. With none, the context holds no answer


class QuestionSchema(Schema):
    def read_table(self, table: Table, name: str, reader: "Reader") -> Samples | None:
        if "paragraphs" in table.columns or "qas" in table.columns:
            table = _flattened(table, name)
            if not table.rows:
                return Samples(name, [])
        columns = Columns(table.columns, table.rows, name)
        inputs = columns.chosen(reader.column) or columns.named(QUESTION_NAMES)[:1] + columns.named(CONTEXT_NAMES)[:1]
        if len(inputs) != 2:
            return None
        gold = columns.find_or(reader.label_column, GOLD_NAMES)
        if gold is None and (gold := columns.remaining(inputs)) is None and columns.named(LABEL_NAMES):
            return None  # labels of another kind, which are then reported as unused
        impossible, samples = columns.first(["isimpossible"]), list[Sample | None]()
        for number, row in enumerate(table.rows, 1):
            texts = None if gold is None else _answer_texts(row[gold], f"{name}, row {number}")
            if impossible is not None and str(row[impossible]).casefold() in ("true", "1", "1.0"):
                texts = []
            if (question := as_text(row[inputs[0]])) and (context := as_text(row[inputs[1]])):
                samples.append(Sample(question, context, None if texts is None else Answers(tuple(texts))))
            else:
                samples.append(None)
        origin = f"questions from {table.titles(inputs[0])}; contexts from {table.titles(inputs[1])}"
        origin += "" if gold is None else f"; answers from {table.titles(gold)}"
        return table.samples(name, samples, origin, [*inputs, gold, impossible])


def _flattened(table: Table, name: str) -> Table:
    """Returns a table with a row for each question. SQuAD nests questions in `qas`, in `paragraphs`, in articles."""

    beside: dict[str, None] = {}  # the other fields of articles and paragraphs, such as `title`

    def members(record: Mapping[str, Any], key: str) -> list[Mapping[str, Any]]:
        beside.update(
            {other: None for other in record if other not in (key, "context") and holds_anything(record[other])}
        )
        found = [] if is_blank(record.get(key)) else structure(record[key])
        if not isinstance(found, list) or not all(isinstance(member, Mapping) for member in found):
            raise InputError(f"{name} is not in SQuAD's form: {key!r} must be a list of objects.")
        return found

    def questions() -> Iterator[dict[str, Any]]:
        for row in table.rows:
            record = dict(zip(table.columns, row, strict=False))
            for paragraph in members(record, "paragraphs") if "paragraphs" in record else [record]:
                yield from ({"context": paragraph.get("context"), **each} for each in members(paragraph, "qas"))

    kept, is_cut = first_rows(questions())
    dropped = tuple(f"the field {key!r:.60}" for key in beside)
    return replace(Table.of_records(kept, table.notes or rest_unread(is_cut)), dropped=dropped)


def _answer_texts(cell: Any, place: str) -> list[str] | None:
    """Returns a cell's gold answers: [] for an unanswerable question, and None for a missing label."""
    if is_blank(cell):
        return None
    found = structure(cell)
    if isinstance(cell, str) and isinstance(found, list) and not all(isinstance(x, str | Mapping) for x in found):
        return [cell.strip()]  # an answer such as [1]
    if isinstance(found, Mapping):
        if "text" not in found:
            raise InputError(f"{place} has an answer with no 'text'.")
        text = found["text"]
        return ([text.strip()] if text.strip() else []) if isinstance(text, str) else _answer_texts(text, place) or []
    if isinstance(found, list):
        return [text for each in found for text in _answer_texts(each, place) or []]
    if isinstance(found, str) and found.lstrip().startswith(("{'", '{"', "[{")):
        raise InputError(f"{place} has answers that are neither plain text nor valid JSON.")
    return [str(int(found) if isinstance(found, float) and found.is_integer() else found).strip()]
