"""A model too large for one file on the Hub is split as llama-gguf-split does."""

import gguf_models
import llama_cpp_tools
import pytest
import torch

import hfquant
from hfquant.report.results import Report
from hfquant.targets.gguf.file import shards
from hfquant.targets.gguf.file.reader import read_gguf

LIMIT = 150_000


@pytest.fixture
def convert(tmp_path, monkeypatch):
    gguf_models.save(tmp_path / "tiny", "llama")

    def convert(type, name, limit=LIMIT, **options):
        monkeypatch.setattr(shards, "LARGEST_FILE", limit)
        return hfquant.convert(tmp_path / "tiny", type, tmp_path / name, to="gguf", benchmark=False, **options).folder

    return convert


def test_llama_cpp_runs_the_shards_and_joins_them(convert, tmp_path):
    whole, folder = convert("F16", "whole", 10**9) / "tiny-F16.gguf", convert("F16", "split", require="kl<0.001")
    [variant] = Report.read(folder).variants
    count, sizes = len(variant.files), [(folder / name).stat().st_size for name in variant.files]
    assert variant.files == [f"tiny-F16-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]
    assert count > 2 and max(sizes) <= LIMIT and sum(sizes) == variant.bytes
    logits = [llama_cpp_tools.last_logits(path, gguf_models.PROSE)[1] for path in (whole, folder / variant.file)]
    assert torch.equal(*logits)
    llama_cpp_tools.run("llama-gguf-split", "--merge", folder / variant.file, joined := tmp_path / "joined.gguf")
    expected, found = (read_gguf(path).tensors for path in (whole, joined))
    assert list(found) == list(expected) and all(
        torch.equal(found[name].rows(), expected[name].rows()) for name in found
    )


def test_shards_stay_when_a_type_is_added_and_all_are_pushed(convert, hub, run):
    first = Report.read(convert("F16", "out")).variants[0].files
    run("push", folder := convert("BF16", "out"), "me/tiny")
    names = {name for variant in Report.read(folder).variants for name in variant.files}
    assert set(first) < names == {path.name for path in folder.glob("*.gguf")} <= set(hub.repos["me/tiny"].files())
