"""--effort: what each level does, and which one a model gets on a machine."""

import logging
import re
from types import SimpleNamespace

import gguf_models
import pytest
import tiny
import torch
import transformers as tf

import hfquant
from hfquant.layers.find import distinct, find_weights, tied_groups
from hfquant.methods.calibration import effort, sequential
from hfquant.recipes import execute
from hfquant.report.results import Report
from hfquant.workbench.source_model import SourceModel

SHAPES = {
    "135M": (576, 1536, 30, 9, 3, 49152),
    "1B": (2048, 5632, 22, 32, 4, 32000),
    "8B": (4096, 14336, 32, 32, 8, 128256),
}


def weights_of(size):
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    with torch.device("meta"):
        model = tf.LlamaForCausalLM(tf.LlamaConfig(**dict(zip(names.split(), SHAPES[size], strict=True))))
    return find_weights(model, distinct(tied_groups(model)))[0]


@pytest.fixture
def machine(monkeypatch):
    def become(threads, gigabytes):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(effort.psutil, "virtual_memory", lambda: SimpleNamespace(total=gigabytes * 1e9))

    return become


@pytest.mark.parametrize(
    ("size", "threads", "gigabytes", "expected"),
    [("135M", 2, 8, "high"), ("1B", 8, 32, "medium"), ("1B", 8, 16, "low"), ("1B", 8, 8, "low"), ("8B", 16, 64, "low")],
)
def test_the_default_follows_the_model_and_the_machine(machine, size, threads, gigabytes, expected):
    machine(threads, gigabytes)
    assert effort.choose_effort(None, weights_of(size)).name == expected
    assert effort.choose_effort("high", weights_of(size)).name == "high"


def test_long_work_says_first_how_long_it_may_take(machine, caplog):
    machine(16, 64)
    with caplog.at_level(logging.INFO, "hfquant"):
        effort.EFFORTS["low"].announce(weights_of("135M"), 1024)
        assert not caplog.text
        effort.EFFORTS["high"].announce(weights_of("8B"), 131072)
    assert "At --effort high, calibrating on up to 131,072 tokens may take" in caplog.text and "hours" in caplog.text


@pytest.mark.parametrize("target", [None, "gguf"])
def test_a_search_gives_its_estimate_before_it_calibrates(tmp_path, monkeypatch, caplog, target):
    def interrupt(*args, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(effort, "_flops", lambda: 1e3)
    monkeypatch.setattr(SourceModel, "calibration", interrupt)
    gguf_models.save(tmp_path / "source", "llama")
    with caplog.at_level(logging.INFO, "hfquant"), pytest.raises(KeyboardInterrupt):
        hfquant.convert(tmp_path / "source", "auto", tmp_path / "out", to=target, max_size="100MB", effort="low")
    found = re.search(
        r"At --effort low, the search may take (\d+) hours for its first mix, and (\d+) hours", caplog.text
    )
    assert int(found[1]) > int(found[2])


@pytest.mark.parametrize(("name", "uses_gradients"), [("low", False), ("medium", True)])
def test_low_effort_needs_one_forward_pass(tmp_path, monkeypatch, name, uses_gradients):
    calls = set()
    for module, function in ((execute, "output_hessians"), (sequential, "correct_drift")):
        real = getattr(module, function)
        monkeypatch.setattr(module, function, lambda *a, real=real, function=function: calls.add(function) or real(*a))
    source = tiny.save(tiny.build("bert"), tmp_path / "source")
    result = hfquant.convert(source, "int4", tmp_path / "out", benchmark=False, effort=name)
    assert calls == ({"output_hessians", "correct_drift"} if uses_gradients else set())
    report = Report.read(result.folder)
    assert report.recipe["effort"] == name and report.command[-4:] == ["--recipe", "int4", "--effort", name]


def test_an_unknown_effort_is_refused():
    with pytest.raises(hfquant.InputError, match=r"'hihg' is not an effort. Did you mean .?high"):
        hfquant.convert("any/model", "int4", effort="hihg")
