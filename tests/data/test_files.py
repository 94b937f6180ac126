"""Malformed, oddly encoded and large files are read rightly, or refused by their line."""

import csv
import json
import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import hfquant
from hfquant.common import text_files
from hfquant.data import Reader, tables
from hfquant.report.results import Report
from hfquant.tasks.inputs.media import read_image

ROWS = "".join(f"Sentence {i} is about the harbour.,{i % 2}\n" for i in range(12))
PAIRS = [("A man is asleep.", "1"), ("It rains, today.", "0"), ("The ferry is late.", "1")]


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [(s.value, str(s.label)) for s in Reader("text", **options).read(tmp_path / name).items]

    return read


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f'text,label\n"Best film ever,1\n{ROWS}"Fine, I suppose",0\n', "line 2 opens a quote"),
        (f'text,label\n{ROWS}"Best film,1\nA dull one,0\nA nail of 2",1\n', "line 14 opens a quote that takes in"),
        (f'text,label\n"Best film ever,1\n{ROWS}', "line 2 opens a quote that never closes"),
        ("text,label\nNice room, good view,1\nThe soup was cold,0\n", "line 2 has 3 cells"),
        ("text,label\nNice room, good view,1\nCold, bad soup,0\n", "line 2 has 3 cells"),
        (f"{ROWS}Nice room, good view,1\n", "line 13 has 3 cells"),
        (f"text,label\n{ROWS}A\0\0\0\0 hole,1\n", "line 14 has a run of NUL"),
        (f"text,label\nUn café,1\n{ROWS}".encode() + b"caf\xe9,0\n", "line 15: the byte 0xe9 is not UTF-8"),
    ],
    ids=range(8),
)
def test_a_malformed_table_is_refused_by_its_line(read, content, message):
    with pytest.raises(hfquant.InputError, match=f"bad.csv, {message}"):
        read("bad.csv", content)


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ('"Never" she said', '"Never" she said'),
        ('"She said "never" again, twice"', 'She said "never" again, twice'),
        (r'"She said \"never\", twice"', 'She said "never", twice'),
        ('"Cold, wet" ', "Cold, wet"),
        ('"Dear Ann,\nthe ferry is late"', "Dear Ann,\nthe ferry is late"),
        ("A stray\0 NUL", "A stray NUL"),
    ],
)
def test_loose_quotes_keep_their_row(read, written, text):
    limit = csv.field_size_limit()
    found = read("loose.csv", f"text,label\n{written},1\n{ROWS}")
    assert (found[0], len(found), csv.field_size_limit()) == ((text, "1"), 13, limit)


def test_quotes_in_an_unquoted_tsv_are_text(read):
    texts = ['"Best film', "A dull one", 'A nail of 2"']
    assert read("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)) == [(t, "1") for t in texts]


@pytest.mark.parametrize("title", ["Summary\n", "Reviews, May\n", "My export\nSource, the shop\n\n"])
@pytest.mark.parametrize("header", ["text", "text,mood", "body,label", "body,mood", None])
def test_a_title_that_could_be_a_header_is_skipped(read, title, header):
    texts = [f"It rains all day on ferry {i}" for i in range(4)]
    lines = texts if header == "text" else [f"{text},{i % 2}" for i, text in enumerate(texts)]
    if header is None and title != "Summary\n":  # nothing below it says that it is no header
        title = "Exported today\n"
    assert [text for text, _ in read("a.csv", title + "\n".join([header or "", *lines]))] == texts


def test_two_names_above_short_texts_are_refused(read):
    with pytest.raises(hfquant.InputError, match="either 'text' or 'question' may be the header"):
        read("a.csv", "text\nquestion\nharbour\nferry\n")


def test_one_column_keeps_its_commas(read):
    assert read("a.csv", "text\nCold, wet\nLong, dull\n") == [("Cold, wet", "None"), ("Long, dull", "None")]


@pytest.mark.parametrize("mark", ",;\t|")
@pytest.mark.parametrize("title", ["", "Review\n", "Exported today\nSource, the shop\n\n"])
def test_the_header_line_sets_the_delimiter(read, title, mark):
    rows = [(f"It rains today on ferry {i}", str(i % 2)) for i in range(4)]
    assert read("a.csv", title + "".join(mark.join(row) + "\n" for row in [("text", "label"), *rows])) == rows


@pytest.mark.parametrize("mark", ",;")
def test_prose_that_may_be_a_table_is_refused_until_it_is_told(read, mark):
    halves = [("It was cold", "and it rained."), ("We left early", "but came late."), ("Yes", "she said.")]
    prose = "".join(f"{first}{mark} {second}\n" for first, second in halves)
    with pytest.raises(hfquant.InputError, match=r"a\.csv may be one column .* header line.* --column"):
        read("a.csv", prose)
    assert read("a.csv", f"text\n{prose}") == [(line, "None") for line in prose.splitlines()]
    assert read("a.csv", prose, column="1") == halves
    for labels in (["0.5", "1", "2", "3"], ["good", "bad", "good", "bad"]):
        rows = [(f"Sentence {i} is about the harbour.", label) for i, label in enumerate(labels)]
        assert read("a.csv", "".join(f"{text}{mark} {label}\n" for text, label in rows)) == rows


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Это очень хороший фильм"),
        ("koi8-r", "Это очень хороший фильм"),
        ("gbk", "这部电影很好看"),
        ("big5", "這部電影很好看"),
        ("shift_jis", "この映画はとても良い"),
        ("euc-kr", "이 영화는 아주 좋다"),
        ("cp1253", "Πολύ καλή ταινία"),
        ("cp1250", "Film był bardzo długi"),
        ("cp1250", "Řeka teče přes město"),
        ("cp1254", "Dağlar karla kaplı"),
        ("cp1252", "Größe: “naïve” café"),
        ("cp437", "Un café très noir"),
        ("mac-roman", "Un café très noir"),
    ],
)
def test_a_code_page_is_named_and_never_guessed(read, encoding, text):
    table = f"text;label\n{text};1\n"
    with pytest.raises(hfquant.InputError, match=r"a\.csv, line 2.*--encoding"):
        read("a.csv", table.encode(encoding))
    for saved_as in (encoding, "utf-8-sig", "utf-16"):
        assert read("a.csv", table.encode(saved_as), encoding=encoding) == [(text, "1")]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-be"])
@pytest.mark.parametrize("text", ["The ferry is late", "Это очень хороший фильм", "这部电影很好看"])
def test_wide_text_with_no_mark_is_refused_until_it_is_named(read, encoding, text):
    with pytest.raises(hfquant.InputError, match=r"a\.txt, line .*--encoding"):
        read("a.txt", f"{text}\n".encode(encoding))
    assert read("a.txt", f"{text}\n".encode(encoding), encoding=encoding) == [(text, "None")]


def test_a_codec_that_is_not_for_text_is_refused(read):
    with pytest.raises(hfquant.InputError, match="not a text encoding"):
        read("a.txt", "text", encoding="base64")


@given(
    texts=st.lists(st.text('ab ,"\\]}é语😀\n').map("one {} two".format), min_size=2, max_size=5),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8-sig", "utf-16"]),
    chunk=st.integers(4, 40),
    indent=st.sampled_from([None, 1]),
    layout=st.sampled_from(["lines", "array", "wrapped", "columns"]),
)
def test_json_reads_alike_wherever_the_chunks_end(tmp_path_factory, texts, end, encoding, chunk, indent, layout):
    labels = [i * 1234.5e-9 for i in range(len(texts))]
    rows = [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]
    whole = {"array": [rows], "wrapped": [{"n": 1, "data": rows}], "columns": [{"text": texts, "label": labels}]}
    content = "\n".join(json.dumps(value, indent=indent, ensure_ascii=False) for value in whole.get(layout, rows))
    path = tmp_path_factory.mktemp("json") / "a.json"
    path.write_bytes(content.replace("\n", end).encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "CHUNK_BYTES", chunk)
        assert [{"text": s.value, "label": s.label} for s in Reader("text").read(path).items] == rows


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table", "values"])
@pytest.mark.parametrize("index", [[0, 1, 2], ["a", "b", "c"]])
def test_every_pandas_orient(read, orient, index):
    import pandas

    frame = pandas.DataFrame([(text, int(label)) for text, label in PAIRS], columns=["body", "label"], index=index)
    assert read("a.json", frame.to_json(orient=orient)) == PAIRS


@pytest.mark.parametrize(
    ("name", "head", "row", "tail"),
    [
        ("a.txt", "", "{}\n", ""),
        ("a.csv", "text,label\n", "{},1\n", ""),
        ("a.jsonl", "", '{{"text": "{}"}}\n', ""),
        ("a.json", '{"data": [', '{{"text": "{}"}},', '{"text": "end"}]}'),
    ],
)
def test_a_file_is_streamed_and_its_unread_rest_is_reported(tmp_path, monkeypatch, name, head, row, tail):
    monkeypatch.setattr(tables, "MAX_KEPT_BYTES", 200_000)
    (tmp_path / name).write_text(head + row.format("word " * 400) * 8000 + tail)
    tracemalloc.start()
    try:
        samples = Reader("text").read(tmp_path / name)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / name).stat().st_size / 2
    assert 80 < len(samples) <= 100 and "past the limit" in samples.notes[0]


def test_a_long_line_loses_no_word(read):
    pieces = read("a.txt", "the ferry " * 300_000)
    assert len(pieces) > 1 and " ".join(text for text, _ in pieces) == ("the ferry " * 300_000).strip()


def test_an_oversized_file_is_refused_unread(tmp_path):
    (tmp_path / "big.csv").touch()
    os.truncate(tmp_path / "big.csv", tables.MAX_BYTES + 1)
    with pytest.raises(hfquant.InputError, match="over the limit of 500,000,000 bytes"):
        Reader("text").read(tmp_path / "big.csv")


def test_blank_labels_and_rows_are_left_out_and_reported(source, run, tmp_path):
    (tmp_path / "clean.csv").write_text(f"text,label\n{ROWS}")
    (tmp_path / "gaps.csv").write_text(f"text,label\n{ROWS}No label here,\nNor here,n/a\n,1\n")
    done = [run("convert", source("classifier"), "--eval-data", f"{n}.csv", "-o", n) for n in ("clean", "gaps")]
    clean, gaps = (Report.read(tmp_path / name).measurements for name in ("clean", "gaps"))
    assert gaps.metrics["accuracy"] == clean.metrics["accuracy"]
    assert "Read 12 samples from clean.csv (text from 'text'; labels from 'label')" in " ".join(done[0].err.split())
    for note in ("1 row with an empty input skipped", "1 sample with no label", "1 sample marked as unlabelled"):
        assert note in " ".join(gaps.notes)


def test_file_names_in_any_case(tmp_path):
    for name in ("a.JFIF", "b.jpg"):
        Image.new("RGB", (4, 4)).save(tmp_path / name, "JPEG")
    (tmp_path / "A.TXT").write_text("cat")
    assert [sample.label for sample in Reader("image").read(tmp_path).items] == ["cat", None]
    (tmp_path / "Metadata.CSV").write_text("File_Name,Label\nA.jfif,dog\nB.JPG,owl\n")
    found = Reader("image").read(tmp_path).items
    assert [(sample.value.is_file(), sample.label) for sample in found] == [(True, "dog"), (True, "owl")]


RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)


@pytest.mark.parametrize(
    "pixels",
    [
        RAMP / np.float32(255),
        RAMP.astype(np.float32),
        RAMP / np.float32(127.5) - 1,
        RAMP.astype(np.uint16) * 257,
        (RAMP * (4095 / 255)).round().astype(np.uint16),
        RAMP.astype(np.int32) * 257,
        np.stack([RAMP * 0] * 3 + [255 - RAMP], 2),  # black ink, drawn in the alpha channel
        np.stack([RAMP * 0 + 255, RAMP], 2),  # white ink
    ],
    ids=["float", "float 255", "signed float", "16 bits", "12 bits", "32 bits", "black ink", "white ink"],
)
def test_deep_and_transparent_images_look_as_they_do_in_a_viewer(tmp_path, pixels):
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    for value in (tmp_path / "a.tif", pixels):
        assert np.array_equal(read_image(value), np.stack([RAMP] * 3, 2))


def test_a_code_fence_and_a_row_of_totals_are_no_samples(read):
    clean = read("a.csv", f"text,label\n{ROWS}")
    assert read("a.csv", f"```csv\ntext,label\n{ROWS}Total,6\n```\n") == clean
    assert read("a.csv", f"text,label\n{ROWS}Total,1\n") == [*clean, ("Total", "1")]


def test_a_file_whose_second_half_is_zeros_is_refused(tmp_path):
    (path := tmp_path / "texts.txt").write_bytes(b"a line of text\n" * 100 + b"\0" * 1500)
    with pytest.raises(hfquant.InputError, match=r"texts\.txt, line 101 has a run of NUL"):
        Reader("text").read(path)
