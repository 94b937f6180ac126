"""The card and the terminal say whether the engine ran the timed calls."""

import re
import warnings

import pytest
import torch

import hfquant
from hfquant.cli.terminal import print_report
from hfquant.report.bench import held_bytes
from hfquant.report.results import Report


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_the_timed_calls_ran_in_the_engine_and_the_card_and_the_terminal_say_so(converted, kind, capsys):
    folder = converted(kind, benchmark=True)
    report = Report.read(folder)
    (speed,) = report.measurements.speeds
    assert re.fullmatch(rf"\w+ runs in the engine \({speed.kernel}\)\.", speed.path)
    assert f"kernel `{speed.kernel}`. {speed.path.replace('_', '&#95;')} The two" in (folder / "README.md").read_text()
    print_report(report)
    assert speed.path in capsys.readouterr().out.splitlines()


def test_the_card_gives_the_reason_for_the_plain_layers(source, tmp_path, monkeypatch):
    monkeypatch.setenv("HFQUANT_FUSE", "0")
    hfquant.convert(source("bert"), "int8-dynamic", tmp_path / "out")
    assert re.search("runs layer by layer .*, because HFQUANT.*FUSE is 0", (tmp_path / "out" / "README.md").read_text())


@pytest.mark.parametrize("kind", ["bert", "masked", "classifier", "answers", "llama", "resnet", "vit"])
def test_a_snippet_is_not_warned_about_gradients(converted, kind, monkeypatch):
    monkeypatch.chdir(folder := converted(kind))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Gradients are on")
        exec(Report.read(folder).usage, scope := {})
    assert "latest call did not" not in hfquant.explain(scope["model"])


@torch.no_grad()
def test_the_memory_figure_is_the_same_once_the_engine_has_run(converted):
    folder = converted("llama", benchmark=True)
    (model := hfquant.from_pretrained(folder))(torch.tensor([[5, 6, 7]]))
    assert held_bytes(model) == Report.read(folder).measurements.memory[1]
