"""Data as people really save it reads as the clean file does."""

import json
import logging
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import hfquant
from hfquant.data import Reader, built_in_text
from hfquant.data.images.multimodal import MultimodalReader
from hfquant.data.samples import Sample
from hfquant.report.results import Report
from hfquant.source.client import Client
from hfquant.tasks import Task
from hfquant.tasks.inputs.modalities import Audio, Images
from hfquant.tasks.metrics.basic import spearman, word_errors
from hfquant.tasks.transcripts import word_error_rate

TEXTS = ["It was cold, wet and long.", 'She said "never" again; twice.', "Un café très noir."]
CLEAN = 'text,label\n"It was cold, wet and long.",0\n"She said ""never"" again; twice.",1\nUn café très noir.,1\n'
RECORDS = [{"text": text, "label": min(i, 1)} for i, text in enumerate(TEXTS)]
FILES = {
    "clean.csv": CLEAN.encode(),
    "excel.CSV": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.csv": CLEAN.encode("utf-16"),
    "mac.csv": CLEAN.replace("\n", "\r").encode(),
    "blank.csv": ("\n" + CLEAN.replace("\n", "\n,\n\n")).encode(),
    "titled.csv": ("Reviews, May\nExported today\n\n" + CLEAN.replace("text,label", " Text , LABEL")).encode(),
    "headless.csv": CLEAN.removeprefix("text,label\n").encode(),
    "unknown names.csv": CLEAN.replace("text,label", "body,label").encode(),
    "semicolons.csv": b"sep=;\ntext;label\nIt was cold, wet and long.;0\n"
    b'"She said ""never"" again; twice.";1\nUn caf\xc3\xa9 tr\xc3\xa8s noir.;1',
    "unquoted.tsv": "".join(
        f"{label}\t{text}\n" for label, text in zip(("label", 0, 1, 1), ("sentence", *TEXTS), strict=True)
    ).encode(),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, RECORDS)).encode("utf-8-sig"),
    "array.json": json.dumps(RECORDS, indent=2).encode(),
    "nested.json": json.dumps({"version": 1, "data": RECORDS}).encode(),
}


def read(data, **options):
    return [(sample.value, str(sample.label)) for sample in Reader("text", **options).read(data).items]


@pytest.mark.parametrize("name", [*FILES, "table.parquet"])
def test_every_variant_reads_alike(tmp_path, name):
    if name in FILES:
        (tmp_path / name).write_bytes(FILES[name])
    else:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / name)
    assert read(tmp_path / name) == read(tmp_path) == list(zip(TEXTS, "011", strict=True))


@given(
    rows=st.lists(st.text("ab ,;\"'\né", min_size=1).map(lambda text: f"one {text} two"), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t"),
)
def test_whatever_the_csv_module_writes_comes_back(tmp_path_factory, rows, delimiter):
    import csv

    path = tmp_path_factory.mktemp("csv") / "data.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "text"), *enumerate(rows)])
    assert [value for value, _ in read(path)] == rows


def test_pairs_and_ambiguous_columns(tmp_path):
    (tmp_path / "pairs.csv").write_text(
        'A man is walking.;A person walks.;"4,5"\nA dog is barking.;It rains today.;0\n'
        "A cat sits still.;It is late now.;n/a\nTotal;;4,5\n"
    )
    assert len(read(tmp_path / "pairs.csv")) == 3
    assert Reader("text").read(tmp_path / "pairs.csv").items[0] == Sample("A man is walking.", "A person walks.", "4,5")
    (tmp_path / "two.csv").write_text("Title,Summary,n\nThe first long title,The first long summary,1\n")
    with pytest.raises(hfquant.InputError, match=r"'Title', 'Summary'.*--column"):
        read(tmp_path / "two.csv")
    assert read(tmp_path / "two.csv", column="summary", label_column="3") == [("The first long summary", "1")]
    with pytest.raises(hfquant.InputError, match="Did you mean 'Summary'"):
        read(tmp_path / "two.csv", column="Sumary")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.txt", b"\n\n", "holds no text"),
        ("header.csv", b"text,label\n", "holds no text"),
        ("cut.csv", b'text,label\nfine,1\n"cut sh', "cut short"),
        ("cut.jsonl", b'{"text": "a"}\n{"text": ', "line 2"),
        ("deep.json", b"[" * 100_000, "nests too deeply"),
        ("numbers.csv", b"a,b\n1,2\n", "no column of text"),
        ("wrong.parquet", b"text", "not a readable Parquet"),
        ("sheet.xlsx", b"PK", "does not read .xlsx"),
        ("absent.txt", None, "does not exist"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_name_their_cause(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(hfquant.InputError, match=message):
        read(tmp_path / name)


def test_python_iterables():
    import datasets

    chats = [{"messages": [{"role": "user", "content": text}]} for text in TEXTS]
    loaders = (
        DataLoader(TEXTS, batch_size=2),
        DataLoader(RECORDS, batch_size=2),
        DataLoader([(t, 1) for t in TEXTS], batch_size=2),
    )
    for data in (TEXTS, iter(TEXTS), RECORDS, chats, datasets.Dataset.from_list(RECORDS), *loaders):
        assert [value for value, _ in read(data)] == TEXTS


def test_a_dataset_id_streams_the_right_split(tmp_path, monkeypatch):
    import datasets

    for split, records in (("train", RECORDS[:1]), ("test", RECORDS[1:])):
        (tmp_path / f"{split}.jsonl").write_text("\n".join(map(json.dumps, records)))
    load, files = datasets.load_dataset, {split: str(tmp_path / f"{split}.jsonl") for split in ("train", "test")}
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, config, **options: load(str(tmp_path), data_files=files, **options)
    )
    assert [len(read(name)) for name in ("them/reviews", "them/reviews@test")] == [1, 2]
    with pytest.raises(hfquant.InputError, match="no split 'dev', only train, test"):
        read("them/reviews@dev")


def test_a_url_is_read_as_it_is_now_or_not_at_all(monkeypatch):
    served = [CLEAN, "text\nThe only row\n"]

    @contextmanager
    def stream(method, url, **options):
        if "good" in url and not served:
            raise ConnectionError("no route")
        body = [served.pop(0).encode()] if "good" in url else []
        yield SimpleNamespace(status_code=200 if body else 404, headers={}, iter_bytes=lambda: body)

    monkeypatch.setattr("hfquant.data.files.remote.get_session", lambda: SimpleNamespace(stream=stream))
    address = "https://data.test/good.csv?key=secret"
    first, second = (Reader("text").read(address) for _ in range(2))
    assert (first.name, len(first), len(second)) == ("good.csv", 3, 1)
    with pytest.raises(hfquant.InputError, match=r"Cannot fetch good\.csv from data\.test: no route"):
        read(address)
    for url, message in (("https://data.test/bad.csv", "answered 404"), ("http://data.test/good.csv", "https only")):
        with pytest.raises(hfquant.InputError, match=message):
            read(url)


def test_image_folders_have_their_classes_and_skip_litter(images, source, copy_of):
    folder = copy_of(images)
    for name in (".DS_Store", "0/._0.png", "notes.txt"):
        (folder / name).write_bytes(b"\0")
    samples = Reader("image").read(folder)
    assert [sample.label for sample in samples.items] == ["0"] * 16 + ["1"] * 16
    (folder / "0" / "0.png").write_bytes(b"not a picture")
    with pytest.raises(hfquant.InputError, match=r"0\.png is not a readable image"):
        Images(None, Client(source("vit"))).encode(samples.items[:1])


def test_audio_is_mixed_down_resampled_and_labelled(tmp_path):
    def tone(rate):
        return np.sin(np.arange(rate) * 2 * np.pi * 440 / rate) / 2

    soundfile.write(tmp_path / "a.wav", np.stack([tone(44100)] * 2, 1), 44100)
    (tmp_path / "trans.txt").write_text("a ONE NOTE\n")
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(tmp_path)
    (sample,) = Reader("audio").read(tmp_path).items
    assert sample.label == "ONE NOTE"
    assert np.allclose(
        Audio(None, Client(tmp_path)).encode([sample])["input_values"][0, 100:-100], tone(16000)[100:-100], atol=2e-3
    )


def test_a_long_clip_is_transcribed_to_its_end(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("hfquant"), "propagate", True)
    # Each second is one word, which the level of the signal stands for.
    soundfile.write(tmp_path / "a.wav", np.repeat(np.arange(75) / 100, 100), 100)
    (tmp_path / "a.txt").write_text(" ".join(map(str, range(75))))
    transformers.Wav2Vec2FeatureExtractor(sampling_rate=100, do_normalize=False).save_pretrained(tmp_path)
    task, samples = Task(torch.nn.Identity(), Audio(None, Client(tmp_path))), Reader("audio").read(tmp_path)

    def transcribe(batch):
        return [" ".join(str(round(100 * level)) for level in batch.arguments["input_values"][0, 50::100].tolist())]

    assert word_error_rate(task, samples, transcribe).value == 0
    task.inputs.report_unused(samples)
    assert "1 of 1 clips are cut to 30 seconds" in caplog.text


def test_a_text_cut_inside_an_emoji_is_skipped_and_reported(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "Fine \\ud83d\\ude00"}\n{"text": "Cut \\ud83d"}\n')
    samples = Reader("text").read(tmp_path / "a.jsonl")
    assert [sample.value for sample in samples.items] == ["Fine 😀"] and "1 text with half" in samples.notes[0]


def test_fidelity_is_never_measured_on_calibration_samples(source, run, tmp_path):
    assert len(built_in_text("probe").without(built_in_text("calibration"))) == len(built_in_text("probe"))
    (tmp_path / "all.csv").write_text(CLEAN)
    (tmp_path / "one.txt").write_text(TEXTS[0])
    assert (
        "other ones"
        in run("convert", source("classifier"), "--calibration", "all.csv", "--eval-data", "all.csv", code=2).err
    )
    done = run("convert", source("classifier"), "--calibration", "one.txt", "--eval-data", "all.csv", "-o", "out")
    assert "no use for calibration data" in done.err
    assert Report.read(tmp_path / "out").measurements.data == "2 texts from all.csv"


def test_metrics_agree_with_independent_ones():
    from scipy.stats import spearmanr

    a, b = torch.tensor([1.0, 2, 2, 5, 4]), torch.tensor([3.0, 1, 4, 4, 9])
    assert spearman(a, b) == pytest.approx(100 * spearmanr(a, b)[0])
    assert word_errors(["The cat sat down.", "it's late"], ["the hat sat", "oh, It’s late!"]).value == 3 / 6


@pytest.mark.parametrize(
    ("item", "places"),
    [
        (("A text", 1), []),
        (("A text", 1, None), []),
        (("A text", 1, "id-7"), [2]),
        (("A text", "Its pair", 1, 0.5, "id-7"), [3, 4]),
        (([5, 6, 7], 1, 0.5), [2]),
        ((np.zeros((4, 4, 3), np.uint8), 1, "id-7"), [2]),
    ],
)
def test_unused_items_of_tuples_are_named(item, places):
    samples = MultimodalReader("text").read([item])
    assert samples.items[0].label == 1 and samples.unused == tuple(f"the tuples' item [{i}]" for i in places)
