"""BEIR folders and rows of judgements, in the forms that people save them."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from hfquant import InputError
from hfquant.data import Reader
from hfquant.data.retrieval import relevance
from hfquant.data.retrieval.relevance import Collection
from hfquant.data.retrieval.rows import read_retrieval

CORPUS = [{"_id": i, "title": "Title" if i == 1 else "", "text": f"passage number {i}"} for i in range(1, 41)]
QUERIES = [{"_id": str(i), "text": f"query number {i}"} for i in range(1, 9)]
QRELS = [(1, 1, 2), (1, 40, 1), (1, 5, 0), (2, 39, 1)]
JUDGED = {
    "query number 1": {"Title passage number 1": 2, "passage number 40": 1, "passage number 5": 0},
    "query number 2": {"passage number 39": 1},
}
ROWS = [(query, passage, grade) for query, grades in JUDGED.items() for passage, grade in grades.items()]
BINARY = {query: {passage: min(grade, 1) for passage, grade in grades.items()} for query, grades in JUDGED.items()}


def read(data, splits=("test",), **options):
    return read_retrieval(Reader("text", **options), data, splits)


def judged(samples):
    found = Collection.of(samples)
    return {query.text: {found.documents[i]: grade for i, grade in query.grades.items()} for query in found.queries}


def write(path, rows, header=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    records = [dict(zip(header, row, strict=True)) for row in rows] if header else rows
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    else:
        mark = {".tsv": "\t", ".csv": ",", ".txt": " "}[path.suffix]
        path.write_text("".join(mark.join(map(str, row)) + "\n" for row in [*filter(None, [header]), *rows]))
    return path


def beir(folder, qrels=QRELS, name="test.tsv", header=("query-id", "corpus-id", "score"), suffix=".jsonl"):
    write(folder / f"corpus{suffix}", CORPUS)
    write(folder / f"queries{suffix}", QUERIES)
    write(folder / "qrels" / name, qrels, header)
    return folder


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"header": None},
        {"qrels": [tuple(map(float, row)) for row in QRELS]},
        {"name": "test.jsonl"},
        {"name": "dev.csv", "header": ("score", "doc_id", "qid"), "qrels": [row[::-1] for row in QRELS]},
        {"name": "trec.txt", "header": None, "qrels": [(q, "Q0", d, grade or -1) for q, d, grade in QRELS]},
        {"name": "test-00000-of-00001.parquet", "suffix": ".parquet"},
    ],
)
def test_a_beir_folder_is_read_in_each_form(tmp_path, form):
    for folder in (beir(tmp_path / "unpacked", **form), tmp_path):
        samples = read(folder)
        assert judged(samples) == JUDGED and len(samples.corpus) == 40 and not samples.notes


def test_test_measures_and_train_calibrates(tmp_path):
    for query, name in enumerate(("test.tsv", "dev.tsv", "train.tsv"), 1):
        beir(tmp_path, [(query, 7, 1)], name)
    evaluation, calibration = read(tmp_path), read(tmp_path, ("train",))
    assert [*judged(evaluation), *judged(calibration)] == ["query number 1", "query number 3"]
    assert evaluation.without(calibration) == evaluation  # though they share a passage
    (tmp_path / "qrels" / "test.tsv").unlink()
    assert list(judged(read(tmp_path))) == ["query number 2"]


def test_a_lone_split_is_shared_out_by_whole_queries(tmp_path):
    beir(tmp_path, [(query, document, 1) for query in range(1, 9) for document in (20, 20 + query)])
    calibration = read(tmp_path, ("train",))
    left = judged(read(tmp_path).without(calibration))
    assert len(left) == 6 and not left.keys() & judged(calibration).keys()
    assert all(len(grades) == 2 for grades in left.values())


def test_a_large_corpus_keeps_every_judged_document(tmp_path, monkeypatch):
    monkeypatch.setattr(relevance, "MAX_DOCUMENTS", 12)
    samples = read(beir(tmp_path))
    assert judged(samples) == JUDGED and len(samples.corpus) == 12 and samples == read(tmp_path)
    assert "corpus of 40 documents is cut to 12" in samples.notes[0]
    assert sum(14 < int(name) < 39 for name in samples.corpus) >= 3  # not only the first
    monkeypatch.setattr(relevance, "MAX_QUERIES", 1)
    samples = read(tmp_path)
    assert len(judged(samples)) == 1 and judged(samples).items() <= JUDGED.items() and "1 of the 2" in samples.notes[0]


def test_what_is_left_out_is_noted(tmp_path):
    samples = read(beir(tmp_path, [*QRELS, (1, 1, 1), (2, 99, 1), (3, 3, 0)]))
    assert judged(samples) == JUDGED
    for words, note in zip(("1 pair judged twice", "relevant to 1 of", "1 judgement of a"), samples.notes, strict=True):
        assert words in note


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("corpus.jsonl", '{"_id": 1, "text": "a"}\n{"_id": 2, "te', "line 2 is not one whole JSON"),
        ("corpus.jsonl", '{"docid": 1, "text": "a"}', "line 1 is not an object with an _id"),
        ("corpus.jsonl", '{"_id": 1, "text": "a"}\n{"_id": "1", "text": "b"}', "line 2 gives the id '1' to a second"),
        ("corpus.jsonl", '{"_id": "d1", "text": "a"}', "no document with the ids"),
        ("qrels/test.tsv", "query-id\tcorpus-id\tscore\n1\t1\thigh\n", "row 1 is not"),
        ("qrels/test.tsv", "query-id\tcorpus-id\n1\t1\n", "needs the columns"),
        ("qrels/test.tsv", "query-id\tcorpus-id\tscore\n", "nothing relevant"),
        ("queries.jsonl", None, "no queries.jsonl"),
    ],
)
def test_a_faulty_folder_is_refused_by_its_cause(tmp_path, name, text, message):
    path = beir(tmp_path) / name
    path.unlink()
    if text:
        path.write_text(text)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize(
    ("header", "options"),
    [
        (("query", "passage", "relevance"), {}),
        (("Question", "Doc", "Score"), {}),
        (("typed", "shown", "stars"), {"column": "typed,shown", "label_column": "stars"}),
    ],
)
def test_rows_are_read_under_their_usual_names(tmp_path, suffix, header, options):
    assert judged(read(write(tmp_path / f"rows{suffix}", ROWS, header), **options)) == JUDGED


def test_rows_with_no_names_are_told_by_their_repeated_queries(tmp_path):
    assert judged(read(ROWS)) == judged(read(write(tmp_path / "rows.tsv", ROWS))) == JUDGED
    assert not judged(read([(passage, query, grade) for query, passage, grade in ROWS]))
    for header in (("premise", "hypothesis", "label"), ("sentence1", "sentence2", "score")):
        assert not judged(read(write(tmp_path / "pairs.csv", ROWS, header)))


def test_words_lists_and_negatives_give_relevance():
    def having(grades, value):
        return [passage for passage, grade in grades.items() if grade == value]

    for rows in (
        [{"query": q, "passage": p, "is_relevant": "Yes" if grade else "no"} for q, p, grade in ROWS],
        [{"query": q, "positive": having(grades, 1), "negative": having(grades, 0)} for q, grades in BINARY.items()],
        [{"query": q, "docs": list(grades), "labels": list(grades.values())} for q, grades in BINARY.items()],
    ):
        assert judged(read(rows)) == BINARY


def test_a_row_with_no_relevance_among_judged_ones_is_no_positive():
    rows = [{"query": query, "passage": passage, "rel": grade} for query, passage, grade in ROWS]
    unjudged = [rows[0] | {"passage": f"another {mark}", "rel": mark} for mark in ("", "N/A")]
    assert judged(read(rows + unjudged)) == JUDGED
    assert not judged(read(unjudged)) and "'rel' is blank" in read(unjudged).notes[0]


def test_rows_are_positives_unless_a_column_may_be_their_relevance():
    rows = [{"doc_id": i % 2, "query": query, "passage": passage} for i, (query, passage, _) in enumerate(ROWS)]
    assert judged(read(rows)) == {query: dict.fromkeys(grades, 1) for query, grades in JUDGED.items()}
    doubtful = read([{"query": query, "passage": passage, "verdict": grade} for query, passage, grade in ROWS])
    assert not judged(doubtful) and "'verdict' may be the relevance" in doubtful.notes[0]


def test_unused_beir_fields_are_named(tmp_path):
    write(beir(tmp_path) / "corpus.jsonl", [record | {"metadata": {"year": 1990}} for record in CORPUS])
    write(tmp_path / "queries.jsonl", [record | {"metadata": {}} for record in QUERIES])
    samples = read(tmp_path)
    assert judged(samples) == JUDGED and samples.unused == ("the field 'metadata' of corpus.jsonl",)


def test_unused_qrels_columns_are_named(tmp_path):
    header = ("query-id", "corpus-id", "score", "judge")
    samples = read(beir(tmp_path, [(*row, "Ann") for row in QRELS], header=header))
    assert judged(samples) == JUDGED and samples.unused == ("the column 'judge' of test.tsv",)
