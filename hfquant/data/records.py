"""Turns a table's rows into samples of text, conversations, token ids or media."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hfquant.data.chats.conversations import Conversation, find_layout
from hfquant.data.columns import LABEL_NAMES, TRANSCRIPT_NAMES, Columns, as_text, is_blank
from hfquant.data.files.folders import file_finder
from hfquant.data.samples import Sample, Samples, counted, plain_text
from hfquant.data.tables import Table, rest_unread
from hfquant.data.tokens import token_samples

MAX_SEQUENCES = 1024  # the most rows of token ids that are read, since each is a batch of its own
TOKEN_COLUMNS = ("input_ids", "attention_mask", "token_type_ids")


def text_samples(table: Table, name: str, wanted: list[str], wanted_label: str | None) -> Samples:
    columns = Columns(table.columns, table.rows, name)
    label = columns.find_or(wanted_label, LABEL_NAMES)
    chosen = [columns.find(column) for column in wanted]
    pair = [] if wanted else columns.pair()
    candidates = chosen or [i for i in range(len(table.columns)) if i != label]
    layout = None if len(chosen) > 1 else find_layout(columns, candidates)
    conversations = layout.read(table.rows) if layout else []
    if layout and not pair:
        samples = [
            _of_conversation(each, label_in(row, label), label is not None)
            for each, row in zip(conversations, table.rows, strict=True)
        ]
        return with_unused_parts(collect(table, name, samples, "conversations", layout.positions, label), conversations)
    if "input_ids" in table.columns and (wanted == ["input_ids"] or not (wanted or pair or columns.known_text(label))):
        return _token_samples(table, name, label)

    inputs = chosen or pair or columns.text(label)
    label = columns.remaining(inputs) if label is None else label
    samples = []
    for number, row in enumerate(table.rows):
        first, second = as_text(row[inputs[0]]), as_text(row[inputs[1]]) if inputs[1:] else None
        sample = Sample(first, second, label_in(row, label))
        if conversations:  # a question about a context has its answer, for a language model
            sample = replace(
                sample, turns=conversations[number].turns, template_arguments=conversations[number].template_arguments
            )
        # A row with only half of a pair is a spreadsheet's note or total.
        samples.append(sample if first and second != "" else None)
    found = collect(
        table, name, samples, "pairs" if inputs[1:] else "text", inputs, label, layout.positions if layout else ()
    )
    return with_unused_parts(found, conversations)


def media_samples(table: Table, name: str, wanted: list[str], wanted_label: str | None, folder: Path) -> Samples:
    """Makes a sample of each row's image or clip. File names in the table are relative to `folder`."""
    columns = Columns(table.columns, table.rows, name)
    position = columns.find(wanted[0]) if wanted else columns.media()
    label = columns.find_or(wanted_label, LABEL_NAMES + TRANSCRIPT_NAMES)
    label = columns.remaining([position]) if label is None else label
    find_file = file_finder(folder)
    values = (media_in(row[position], find_file) for row in table.rows)
    samples = [
        None if value is None else Sample(value, label=label_in(row, label))
        for value, row in zip(values, table.rows, strict=True)
    ]
    return collect(table, name, samples, "files", [position], label)


def _of_conversation(conversation: Conversation, label: Any, is_scored: bool) -> Sample | None:
    turns, arguments, _ = conversation
    if not turns:
        return None
    if is_scored and len(turns) == 2:  # a scored answer, which a reranker takes as a pair
        return Sample(plain_text(turns[:1], arguments), turns[1].text, label, turns, template_arguments=arguments)
    return Sample(plain_text(turns, arguments), None, label, turns, template_arguments=arguments)


def with_unused_parts(samples: Samples, conversations: list[Conversation]) -> Samples:
    """Adds to `samples.unused` each part that the conversations left out, with its number of rows."""
    counts = Counter(part for conversation in conversations for part in sorted(conversation.unused))
    parts = (f"{part} in {counted(count, 'row')}" for part, count in counts.items())
    return replace(samples, unused=(*parts, *samples.unused))


def _token_samples(table: Table, name: str, label: int | None) -> Samples:
    positions = [table.columns.index(column) for column in TOKEN_COLUMNS if column in table.columns]
    samples: list[Sample | None] = []
    for row in table.rows[:MAX_SEQUENCES]:
        fields = {table.columns[i]: row[i] for i in positions} | {"labels": label_in(row, label)}
        samples += token_samples(fields) or [None]
    table = replace(table, notes=table.notes or rest_unread(len(table.rows) > MAX_SEQUENCES))
    return collect(table, name, samples, "token ids", positions, label)


def collect(
    table: Table,
    name: str,
    samples: list[Sample | None],
    kind: str,
    inputs: list[int],
    label: int | None,
    others: Sequence[int] = (),
) -> Samples:
    """Gathers the rows' samples, where None is an empty row, and records which columns they came from.

    `kind` names the inputs, such as "pairs". `inputs`, `label` and `others` are the columns that were used.
    """
    origin = f"{kind} from {table.titles(*inputs)}"
    if label is not None:
        blank = sum(not sample.has_label for sample in samples if sample)
        origin += f"; labels from {table.titles(label)}" + (f", of which {blank:,} blank" if blank else "")
    return table.samples(name, samples, origin, [*inputs, label, *others])


def label_in(row: list[Any], position: int | None) -> Any:
    if position is None or is_blank(row[position]):
        return None
    return row[position].strip() if isinstance(row[position], str) else row[position]


def media_in(cell: Any, find_file: Callable[[str], Path]) -> Any:
    if isinstance(cell, dict) and "array" not in cell:
        cell = cell.get("bytes") or cell.get("path")
    if is_blank(cell):
        return None
    return find_file(cell) if isinstance(cell, str) else cell
