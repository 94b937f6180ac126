"""Reads calibration and evaluation data: files, folders, URLs, Hub datasets and Python iterables."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from hfquant.common.progress import log
from hfquant.common.text_files import TextFile, check_encoding
from hfquant.data import iterables, records, tables
from hfquant.data.built_in import built_in_text
from hfquant.data.chats.conversations import with_request_opened
from hfquant.data.columns import column_names
from hfquant.data.files import remote
from hfquant.data.files.delimited import read_delimited
from hfquant.data.files.folders import SUFFIXES, passed_over, read_media_folder, visible_files
from hfquant.data.files.json_files import read_json
from hfquant.data.samples import Sample, Samples, counted
from hfquant.data.schema import Schema
from hfquant.errors import InputError, some

__all__ = ["Reader", "built_in_text"]

TABLES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet"}
TEXTS = {".txt", ".md", ".text", ".raw"}
UNREADABLE = {".xlsx", ".xls", ".ods", ".docx", ".pdf", ".zip", ".gz", *SUFFIXES["image"], *SUFFIXES["audio"]}
LONGEST_LINE = 1_000_000  # characters; a longer line of a text file is read as several
SURROGATE = re.compile("[\ud800-\udfff]")
DATASET_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?(@[\w.-]+)?")


@dataclass(frozen=True)
class Reader:
    """Reads data of any supported form into `Samples`, with the user's choice of columns and encoding."""

    modality: str  # text, image, audio, or tensor for batches that are ready for the model
    column: str | None = None
    label_column: str | None = None
    encoding: str | None = None  # for files that have no byte-order mark; None means UTF-8
    schema: Schema = field(default_factory=Schema)

    def read(self, data: object, splits: tuple[str, ...] = ("train",)) -> Samples:
        """Reads and logs the samples in `data`. A Hub dataset's default split is the first of `splits` that it has."""
        if self.encoding:
            check_encoding(self.encoding)
        try:
            samples = self._named(data, splits) if isinstance(data, str | PathLike) else self._iterable(data)
        except RecursionError:
            raise InputError("A record of the data nests too deeply.") from None
        samples = _without_broken_text(samples)
        notes = "; ".join(samples.notes)
        if not samples:
            raise InputError(f"{samples.name} holds no {self.modality} samples{notes and f': {notes}'}.")
        count, columns = counted(iterables.count_inputs(samples), "sample"), samples.columns
        summary = f"Read {count} from {samples.name}{columns and f' ({columns})'}{notes and f': {notes}'}"
        (log.warning if notes else log.info)("%s", summary)
        if samples.unused:
            log.warning("Not used from %s: %s", samples.name, some(samples.unused, 30))
        return samples

    def _named(self, data: Any, splits: tuple[str, ...]) -> Samples:
        if self.modality == "tensor":
            raise InputError("This model has no tokenizer or processor to read files with. Pass batches from Python.")
        path = remote.download(data) if re.match(r"[a-z]+://", str(data)) else Path(data).expanduser()
        if path.exists() and (own := self.schema.read_path(path, self)) is not None:
            return own
        if path.is_dir():
            return self._folder(path)
        if path.exists():
            return self._file(path)
        looks_local = path.suffix.lower() in TABLES | TEXTS or path.parent.is_dir()
        if isinstance(data, str) and DATASET_ID.fullmatch(data) and not looks_local:
            return self._table(remote.read_dataset(data, self.modality, splits), data, Path())
        raise InputError(f"{data} does not exist. Give a file, a folder, an https URL or a Hub dataset's id.")

    def _folder(self, folder: Path) -> Samples:
        files = visible_files(folder)
        if self.modality == "text":
            files = [file for file in files if file.stem.lower() not in ("readme", "license")]
            data = [file for file in files if file.suffix.lower() in TABLES | TEXTS]
            notes = passed_over([file for file in files if file.suffix.lower() not in TABLES | TEXTS])
        else:
            listed = (file for file in files if file.suffix.lower() in TABLES)
            data = [file for file in listed if file.suffix.lower() == ".parquet" or file.stem.lower() == "metadata"]
            if not data:
                return read_media_folder(folder, self.modality, self.encoding)
            notes = ()
        return self._joined(folder.resolve().name, map(self._file, data), notes)

    def _joined(self, name: str, parts: Iterable[Samples], notes: Iterable[str]) -> Samples:
        """Joins the samples of several files, within one file's limits. File names go to the log, never to a card."""
        columns: dict[str, None] = {}
        unused: dict[str, None] = {}
        incomplete = []

        def each() -> Iterator[tuple[Sample, Any, str | None]]:
            for part in parts:
                columns[part.columns] = None
                unused.update(dict.fromkeys(part.unused))
                if part.notes:
                    incomplete.append(f"{part.name}: {'; '.join(part.notes)}")
                yield from ((sample, sample.value, sample.second) for sample in part.items)  # first_rows sizes these

        kept, is_cut = tables.first_rows(each(), size=None if self.modality == "text" else tables.MAX_BYTES)
        for note in incomplete[:10]:
            log.warning("%s", note)
        partly = [f"{counted(len(incomplete), 'file')} with rows skipped or incomplete"] if incomplete else []
        notes = (*notes, *partly, *tables.rest_unread(is_cut))
        origin = " | ".join(filter(None, columns))
        return Samples(name, [row[0] for row in kept], columns=origin, notes=notes, unused=tuple(unused))

    def _file(self, path: Path) -> Samples:
        suffix = path.suffix.lower()
        if suffix in SUFFIXES.get(self.modality, ()):
            return Samples(path.name, [Sample(path)])
        if suffix == ".parquet":
            return self._table(tables.read_parquet(path, self.modality != "text"), path.name, path.parent)
        if suffix not in TABLES and self.modality != "text":
            raise InputError(f"This model takes {self.modality} files, and {path.name} is none. Give a folder of them.")
        if suffix in UNREADABLE:
            raise InputError(f"hfquant does not read {suffix} files as text. Give text, CSV, TSV, JSON or Parquet.")
        with tables.open_data(path, self.encoding) as file:
            if suffix not in TABLES:
                return _lines(file)
            if suffix in (".csv", ".tsv"):
                named = [*column_names(self.column, []), *filter(None, [self.label_column])]
                table = read_delimited(file, named)
            else:
                table = read_json(file)
        return self._table(table, path.name, path.parent)

    def _table(self, table: tables.Table, name: str, folder: Path) -> Samples:
        if not table.rows:
            return Samples(name, [])
        table = self.schema.prepare(with_request_opened(table))
        if (own := self.schema.read_table(table, name, self)) is not None:
            return own
        wanted = column_names(self.column, table.columns)
        if self.modality == "text":
            return records.text_samples(table, name, wanted, self.label_column)
        return records.media_samples(table, name, wanted, self.label_column, folder)

    def _iterable(self, data: Any) -> Samples:
        name, (items, is_cut) = "data given in Python", iterables.take(data, self.modality)
        if (rows := iterables.records(items, self.modality)) is not None:
            table = tables.Table.of_records(rows, tables.rest_unread(is_cut), getattr(data, "features", None))
            return self._table(table, name, Path())
        unused: set[str] = set()
        found = [self._item(item, unused) for item in items]
        empty = [f"{counted(found.count([]), 'empty item')} skipped"] if [] in found else []
        notes = (*empty, *tables.rest_unread(is_cut))
        return Samples(name, [sample for each in found for sample in each], notes=notes, unused=tuple(sorted(unused)))

    def _item(self, item: Any, unused: set[str]) -> list[Sample]:
        return iterables.samples(item, self.modality, unused)


def _without_broken_text(samples: Samples) -> Samples:
    """Drops the texts with half of a surrogate pair, which no tokenizer takes.

    JSON can hold one, as an escape, when a text was cut inside an emoji.
    """

    def is_broken(text: Any) -> bool:
        return isinstance(text, str) and not text.isascii() and bool(SURROGATE.search(text))

    kept = samples.where(lambda sample: not (is_broken(sample.value) or is_broken(sample.second)))
    broken = len(samples) - len(kept)
    return kept.noting(f"{counted(broken, 'text')} with half of a surrogate pair skipped") if broken else samples


def _lines(file: TextFile) -> Samples:
    lines, is_cut = tables.first_rows(line for line in file.lines(LONGEST_LINE) if not line.isspace())
    notes = tables.rest_unread(is_cut)
    if not all(line.endswith("\n") for line in lines):
        notes.append(f"a line of over {LONGEST_LINE:,} characters is read as several")
    for i, line in enumerate(lines):  # in place, so that the text is never held twice
        lines[i] = line.strip().lstrip("\ufeff")
    return Samples(file.name, [Sample(line) for line in lines if line], notes=tuple(notes))
