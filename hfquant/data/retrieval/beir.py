"""A BEIR or MTEB folder: a corpus, queries, and each split's qrels. The corpus streams by, so it may be any size."""

import json
import random
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from hfquant.data import tables
from hfquant.data.columns import as_text, is_blank, plain_name
from hfquant.data.files.delimited import read_delimited
from hfquant.data.files.json_files import read_json
from hfquant.data.retrieval import relevance
from hfquant.data.retrieval.relevance import Qrels
from hfquant.data.samples import Sample, Samples, counted
from hfquant.errors import InputError, some

MAX_CORPUS_BYTES = 100_000_000_000
LONGEST_DOCUMENT = 20_000  # characters, which is more than any model is given
CALIBRATION_SHARE = 4  # with only one split, one query in this many calibrates, so that the rest can measure
SPLITS = ("test", "dev", "validation", "train")
RECORDS = (".jsonl", ".ndjson", ".parquet")
TEXT_FIELDS = {"_id", "id", "title", "text"}  # what is read of a query or a document
QRELS = (".tsv", ".csv", ".txt", ".json", *RECORDS)
QRELS_COLUMNS = (
    ("queryid", "qid"),
    ("corpusid", "docid", "documentid", "passageid", "pid"),
    ("score", "relevance", "rel", "label"),
)


def read_beir(folder: Path, encoding: str | None, is_calibration: bool) -> Samples | None:
    """Reads a BEIR folder, or the only folder inside it. Returns None if there are no qrels."""
    name, inside = folder.resolve().name, _entries(folder)
    if len(inside) == 1 and inside[0].is_dir() and not _files(folder, "qrels", QRELS):
        folder = inside[0]
    if not (splits := _splits(folder)):
        return None
    corpus_files, query_files = _files(folder, "corpus", RECORDS), _files(folder, "queries", RECORDS)
    if not (corpus_files and query_files):
        raise InputError(f"{name} has qrels, and no {'queries' if corpus_files else 'corpus'}.jsonl beside them.")
    split = list(splits)[-1 if is_calibration else 0]
    unused: set[str] = set()
    qrels, notes = _read_qrels(splits[split], encoding, unused)
    chosen = relevance.chosen_queries(qrels)
    if is_calibration and len(splits) == 1:
        chosen = chosen[::CALIBRATION_SHARE]
        notes.append(f"one query in {CALIBRATION_SHARE} of its only split calibrates")
    queries, _ = _read_texts(query_files, encoding, set(chosen), 0, unused)
    wanted = {document for query in queries for document in qrels[query]}
    corpus, total = _read_texts(corpus_files, encoding, wanted, max(0, relevance.MAX_DOCUMENTS - len(wanted)), unused)
    judged = [(query, document) for query in chosen for document in qrels[query]]
    items = [Sample(queries[q], corpus[d], qrels[q][d], ids=(q, d)) for q, d in judged if q in queries and d in corpus]
    if not items:
        found = f"no {'document' if queries else 'query'} with the ids {judged[0]}" if judged else "nothing relevant"
        raise InputError(f"{name} has {found} in {splits[split][0].name}. Its rows are query-id, corpus-id and score.")
    if missing := len(judged) - len(items):
        notes.append(f"{counted(missing, 'judgement')} of a missing or empty query or document skipped")
    notes += [] if is_calibration else relevance.corpus_note(len(corpus), total)
    origin = f"the {split} qrels of {len(queries):,} queries, and {counted(len(corpus), 'document')}"
    return Samples(name, items, columns=origin, notes=tuple(notes), corpus=corpus, unused=tuple(sorted(unused)))


def _entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))


def _files(folder: Path, stem: str, suffixes: tuple[str, ...]) -> list[Path]:
    """Finds `stem.jsonl`, or the files in a folder named `stem`. Only the first of `suffixes` found is taken."""
    named = [entry for entry in _entries(folder) if entry.stem.lower() == stem]
    files = [file for entry in named for file in (_entries(entry) if entry.is_dir() else [entry])]
    return next(filter(None, ([file for file in files if file.suffix.lower() == suffix] for suffix in suffixes)), [])


def _splits(folder: Path) -> dict[str, list[Path]]:
    """Returns each split's qrels files, such as `test.tsv` or `test-00000-of-00001.parquet`, in `SPLITS` order."""
    found: dict[str, list[Path]] = {}
    for file in _files(folder, "qrels", QRELS):
        found.setdefault(re.sub(r"-\d+-of-\d+.*", "", file.stem.lower()), []).append(file)
    if len(found) > 1 and not found.keys() & set(SPLITS):
        raise InputError(f"{folder.name} has the qrels {some(found)}. Name the one to use test.tsv.")
    return {split: found[split] for split in SPLITS if split in found} or found


def _read_qrels(files: list[Path], encoding: str | None, unused: set[str]) -> tuple[Qrels, list[str]]:
    rows, notes = [], []
    for file in files:
        table = _qrels_table(file, encoding)
        judged = list(_judgements(table, file.name, unused))
        if tables.rest_unread(True)[0] in table.notes:  # the last query's other judgements may lie past the cut
            judged = [row for row in judged if row[0] != judged[-1][0]]
        rows += judged
        notes += table.notes
    qrels, left_out = relevance.collect(rows)
    return qrels, notes + left_out


def _qrels_table(path: Path, encoding: str | None) -> tables.Table:
    if (suffix := path.suffix.lower()) == ".parquet":
        return tables.read_parquet(path, has_media=False)
    with tables.open_data(path, encoding) as file:
        if suffix in (".json", *RECORDS):
            return read_json(file)
        table = read_delimited(file, [n for names in QRELS_COLUMNS for n in names])
    if len(table.columns) != 1:
        return table
    rows = [row[0].split() for row in table.rows]  # TREC's own qrels are separated by spaces
    return tables.Table([str(i + 1) for i in range(len(rows[0]))], rows, table.notes)


def _judgements(table: tables.Table, name: str, unused: set[str]) -> Iterator[tuple[str, str, float]]:
    titles = list(map(plain_name, table.columns))
    places = [titles.index(known[0]) for names in QRELS_COLUMNS if (known := [n for n in names if n in titles])]
    if is_unnamed := len(places) < 3 and all(map(str.isdecimal, titles)):
        places = {3: [0, 1, 2], 4: [0, 2, 3]}.get(len(titles), [])  # TREC's second column means nothing
    if table.rows and len(places) < 3:
        raise InputError(f"{name} needs the columns query-id, corpus-id and score, and has {some(table.columns)}.")
    unused.update(f"{column} of {name}" for column in ([] if is_unnamed else table.unused(places)))
    for number, row in enumerate(table.rows, 1):
        query, document, score = (row[i] if i < len(row) else None for i in places)
        if is_blank(query) or is_blank(document) or (grade := relevance.grade_of(score)) is None:
            raise InputError(f"{name}, row {number} is not a query's id, a document's and a score: {row!r:.100}")
        yield _id(query), _id(document), grade


def _id(value: Any) -> str:
    """Returns an id as text, so that 7, "7" and the 7.0 that pandas may write all match."""
    text = str(value).strip()
    return text[:-2] if text.endswith(".0") and text[:-2].isdecimal() else text


def _read_texts(
    files: list[Path], encoding: str | None, wanted: Container[str], spare: int, unused: set[str]
) -> tuple[dict[str, str], int]:
    """Returns, by id, the `wanted` texts and a reservoir sample of `spare` others, and the count of all texts."""
    kept: dict[str, str] = {}
    others: list[tuple[str, str]] = []
    passed, generator = 0, random.Random(0)
    for file in files:
        for place, record in _records(file, encoding):
            name = record.get("_id", record.get("id")) if isinstance(record, dict) else None
            if is_blank(name) or "text" not in record:
                raise InputError(f"{file.name}, {place} is not an object with an _id and a text.")
            name, text = _id(name), f"{as_text(record.get('title'))} {as_text(record['text'])}".strip()
            if not (text := text[:LONGEST_DOCUMENT]):
                continue
            if name in wanted:
                if kept.setdefault(name, text) != text:
                    raise InputError(f"{file.name}, {place} gives the id {name!r:.100} to a second text.")
                extra = (key for key in record.keys() - TEXT_FIELDS if tables.holds_anything(record[key]))
                unused.update(f"the field {key!r:.60} of {file.name}" for key in extra)
                continue
            passed += 1
            if len(others) < spare:
                others.append((name, text))
            elif (slot := generator.randrange(passed)) < spare:
                others[slot] = name, text
    texts = kept | dict(others)
    return texts, len(texts) + passed - len(others)


def _records(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """Yields each record after its place in the file, such as "line 3", for error messages."""
    if path.suffix.lower() == ".parquet":
        yield from ((f"row {number}", record) for number, record in enumerate(tables.parquet_records(path), 1))
        return
    with tables.open_data(path, encoding, MAX_CORPUS_BYTES) as file:
        for number, line in enumerate(file.lines(tables.MAX_ROW_CHARACTERS), 1):
            if line := line.strip().lstrip("\ufeff"):
                try:
                    yield f"line {number}", json.loads(line)
                except (ValueError, RecursionError):
                    raise InputError(f"{path.name}, line {number} is not one whole JSON object.") from None
