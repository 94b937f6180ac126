"""Rows under named columns, whatever file they came from, and the limits on how much of a file is kept."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from hfquant.common.text_files import TextFile, open_text
from hfquant.data.columns import is_blank
from hfquant.data.samples import Sample, Samples, counted
from hfquant.errors import InputError, optional_package

MAX_BYTES = 500_000_000  # the largest file that is opened
MAX_ROWS = 100_000
MAX_KEPT_BYTES = 120_000_000  # the most memory that the rows of a text file may fill
MAX_ROW_CHARACTERS = 33_000_000  # the csv module holds a cell in 4 bytes a character, rounded up to a power of two

Row = TypeVar("Row")


@dataclass(frozen=True)
class Table:
    columns: list[str]  # the names, or "1", "2"... without a header
    rows: list[list[Any]]
    notes: list[str] = field(default_factory=list)  # what was left out, each as a clause
    class_names: Mapping[str, list[str]] = field(default_factory=dict)  # each ClassLabel column's names
    dropped: tuple[str, ...] = ()  # names of the records' parts that are in no column

    @classmethod
    def of_records(cls, records: list[Any], notes: Iterable[str] = (), features: Any = None) -> "Table":
        """Makes a table with a column for each key of the records. `features` is a Hub dataset's `Features`."""
        records = [record if isinstance(record, Mapping) else {"text": record} for record in records]
        columns = list(dict.fromkeys(key for record in records for key in record))
        rows = [[record.get(key) for key in columns] for record in records]
        return cls([str(name) for name in columns], rows, list(notes), class_names(features))

    def unused(self, used: Iterable[int | None]) -> tuple[str, ...]:
        """Names the columns that hold anything and are not among `used`, for `Samples.unused`."""
        others = sorted(set(range(len(self.columns))) - set(used))
        filled = (i for i in others if any(holds_anything(row[i]) for row in self.rows))
        return (*self.dropped, *(f"the column {self.columns[i]!r:.60}" for i in filled))

    def samples(self, name: str, found: Sequence[Sample | None], origin: str, used: Iterable[int | None]) -> Samples:
        """Gathers each row's sample, where None is an empty row. `origin` and `used` say which columns were read."""
        notes = (*self.notes, *empty_rows(found))
        return Samples(name, list(filter(None, found)), columns=origin, notes=notes, unused=self.unused(used))

    def titles(self, *positions: int) -> str:
        return ", ".join(repr(self.columns[i]) for i in positions)


def holds_anything(cell: Any) -> bool:
    return bool(cell) if isinstance(cell, list | dict) else not is_blank(cell)


def class_names(features: Any) -> dict[str, list[str]]:
    """Returns the class names of each ClassLabel column, from a dataset's `features` or from their JSON."""

    def names(feature: Any) -> list[str]:
        if isinstance(feature, list):  # as older versions of `datasets` write a sequence
            return names(feature[0]) if feature else []
        fields = feature if isinstance(feature, Mapping) else getattr(feature, "__dict__", {})
        if isinstance(fields.get("names"), list):
            return list(map(str, fields["names"]))
        return names(fields["feature"]) if "feature" in fields else []

    columns = features.items() if isinstance(features, Mapping) else ()
    return {column: found for column, feature in columns if (found := names(feature))}


def open_data(path: Path, encoding: str | None, limit: int | None = None) -> AbstractContextManager[TextFile]:
    advice = "Save it as UTF-8, or name its encoding with --encoding, such as cp1252, cp1251, gbk or shift_jis."
    return open_text(path, limit or MAX_BYTES, encoding, advice)


def first_rows(rows: Iterable[Row], count: int | None = None, size: int | None = None) -> tuple[list[Row], bool]:
    """Returns the first rows that fit in `count` rows and `size` bytes of memory, and whether any are left."""
    kept: list[Row] = []
    count, room = count or MAX_ROWS, size or MAX_KEPT_BYTES
    for row in rows:
        if len(kept) == count or room <= 0:
            return kept, True
        kept.append(row)
        room -= held_bytes(row)
    return kept, False


def rest_unread(is_cut: bool) -> list[str]:
    return ["the rest is past the limit on what is read"] if is_cut else []


def empty_rows(samples: Sequence[object]) -> list[str]:
    """Returns a note on the rows that were skipped, if any. `samples` has what each row gave: None or [] if nothing."""
    empty = [number for number, sample in enumerate(samples, 1) if not sample]
    return [f"{counted(len(empty), 'row')} with an empty input skipped, first row {empty[0]}"] if empty else []


def held_bytes(value: Any) -> int:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return sys.getsizeof(value) + sum(map(held_bytes, parts))


def with_json_parsed(records: list[dict[str, Any]], schema: Any) -> list[dict[str, Any]]:
    """Parses the values that have Arrow's JSON type, in which `datasets` keeps tools and tool calls."""

    def parsed(value: Any, kind: Any) -> Any:
        if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
            with suppress(ValueError):
                return json.loads(value)
        if isinstance(value, list) and hasattr(kind, "value_type"):
            return [parsed(item, kind.value_type) for item in value]
        if isinstance(value, dict) and hasattr(kind, "field"):
            return {key: parsed(item, kind.field(key).type) for key, item in value.items()}
        return value

    columns = [column for column in schema if "arrow.json" in str(column.type)]
    return [
        record | {column.name: parsed(record[column.name], column.type) for column in columns} for record in records
    ]


def parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    """Yields a Parquet file's rows as dicts, and holds only a small batch of them in memory."""
    arrow, parquet = optional_package("pyarrow", "data"), optional_package("pyarrow.parquet", "data")
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(256):
                yield from with_json_parsed(batch.to_pylist(), batch.schema)
    except (arrow.ArrowException, OSError) as error:
        raise InputError(f"{path.name} is not a readable Parquet file: {error}") from None


def read_parquet(path: Path, has_media: bool) -> Table:
    kept, is_cut = first_rows(parquet_records(path), size=MAX_BYTES if has_media else None)
    metadata = optional_package("pyarrow.parquet", "data").read_schema(path).metadata or {}
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError):
        features = None
    return Table.of_records(kept, rest_unread(is_cut), features)
