"""Reports, recipes and cards of earlier releases still open, and a card names the release that its files need.

Each folder of fixtures/reports is as a release wrote it, less the model's own files. They are never regenerated.
"""

import json
from pathlib import Path

import pytest

from hfquant.errors import CheckpointError, InputError
from hfquant.hub.companions import SENTENCE_SETTINGS, require_hfquant
from hfquant.report.card import render
from hfquant.report.card_edits import card_metadata, merge_card
from hfquant.report.inspection import describe_folder, verify_files
from hfquant.report.results import RECIPE_FILE, REPORT_FILE, Report, digests
from hfquant.targets.recipes import load_for_target

FIXTURES = Path(__file__).parents[1] / "fixtures"
FOLDERS = {path.name: path for path in sorted((FIXTURES / "reports").iterdir())}
each_release = pytest.mark.parametrize("folder", FOLDERS.values(), ids=FOLDERS)


def is_within(saved, opened):
    if isinstance(saved, dict):
        return all(key in opened and is_within(value, opened[key]) for key, value in saved.items())
    if isinstance(saved, list):
        return len(saved) == len(opened) and all(map(is_within, saved, opened))
    return saved == opened


@each_release
def test_a_report_and_its_recipe_open_whole(folder, tmp_path):
    saved, report = json.loads((folder / REPORT_FILE).read_text()), Report.read(folder)
    assert len(saved.pop("require")) == len(report.require)  # these may be spelled anew
    assert is_within(saved, report.model_dump(mode="json"))
    assert load_for_target(folder / RECIPE_FILE).to == report.exported
    report.write(tmp_path)
    assert Report.read(tmp_path) == report


@each_release
def test_its_card_says_the_same_again(folder):
    old, new = (folder / "README.md").read_text(encoding="utf-8"), render(Report.read(folder))
    assert card_metadata(new) == card_metadata(old)
    title, verdict, what_it_is = old[old.index("\n# ") :].split("\n\n")[:3]
    assert title in new and verdict in new and what_it_is in new
    assert old.count("It misses a requirement") == new.count("It misses a requirement")
    if "hfquant:begin" in old:
        assert merge_card(old + "\nMine.\n", new) == new + "\nMine.\n"
    else:
        with pytest.raises(InputError, match="without the hfquant:begin"):
            merge_card(old + "\nMine.\n", new)


@each_release
def test_a_change_to_any_of_its_weight_files_is_found(folder, tmp_path):
    report = Report.read(folder)
    for name in report.files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    report.files = digests(tmp_path, report.files)
    verify_files(report, tmp_path)
    weights = [name for name in report.files if name.endswith((".safetensors", ".gguf", ".onnx"))]
    for name in weights:
        (tmp_path / name).write_text("[]")
    assert weights and report.changed_weights(tmp_path) == sorted(weights)
    with pytest.raises(CheckpointError, match="figures no longer hold"):
        verify_files(report, tmp_path)


@pytest.mark.parametrize(
    ("saved", "opened"),
    [
        ("wer<=1", "wer<=100%"),
        ("wer<=5", "wer<=500%"),
        ("wer<=5%", "wer<=5%"),
        ("spearman>=0.8", "spearman>=0.8%"),
        ("accuracy_drop<=0.5", "accuracy_drop<=50%"),
        ("cosine>=0.99", "cosine>=0.99"),
        ("kl<=1e-05", "kl<=1e-05"),
    ],
)
def test_a_bare_bound_keeps_the_meaning_that_it_was_saved_with(saved, opened):
    lists = {"require": [saved], "expect": [saved], "asked": {"require": [saved]}}
    report = Report.unnamed(hfquant_version="0.1.0", weight_bytes=1, **lists)
    assert report.require == report.expect == report.asked["require"] == [opened]
    assert report.checks[0].requirement == opened


@pytest.mark.parametrize("folder", sorted((FIXTURES / "v1").iterdir()), ids=lambda path: path.name)
def test_only_the_newer_formats_need_a_later_release_than_the_first(folder, copy_of):
    folder, needed = copy_of(folder), "0.2.0" if folder.name.startswith(("trellis", "pq-additive")) else "0.1.0"
    assert f"It needs hfquant {needed} or later." in render(describe_folder(folder))
    (folder / SENTENCE_SETTINGS).write_text("{}")
    require_hfquant(folder)
    assert json.loads((folder / SENTENCE_SETTINGS).read_text()) == {"requirements": {"hfquant": f">={needed}"}}


@pytest.mark.parametrize(("recipe", "needed"), [("int8-dynamic", "0.1.0"), ("int8-static", "0.2.0")])
def test_folded_batch_norms_need_the_release_that_keeps_their_weights(converted, recipe, needed):
    card = (converted("resnet", recipe) / "README.md").read_text(encoding="utf-8")
    assert f"It needs hfquant {needed} or later." in card
