"""--effort: what each level does, and which one a model gets on a machine."""

import json
import logging
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import gguf_models
import pytest
import tiny
import torch
import transformers as tf

import hfquant
from hfquant.common import devices
from hfquant.layers.find import distinct, find_weights, tied_groups
from hfquant.methods.calibration import effort, needs, stages
from hfquant.recipes import execute
from hfquant.report.results import Report
from hfquant.workbench import resources
from hfquant.workbench.source_model import SourceModel

SHAPES = {
    "135M": (576, 1536, 30, 9, 3, 49152),
    "1B": (2048, 5632, 22, 32, 4, 32000),
    "1.7B": (2048, 8192, 24, 32, 32, 49152),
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
        memory = SimpleNamespace(total=gigabytes * 1e9, available=gigabytes * 1e9)
        monkeypatch.setattr(devices.psutil, "virtual_memory", lambda: memory)
        monkeypatch.setattr(devices, "CGROUP_FILES", ())
        monkeypatch.setattr(needs, "_timed_rates", lambda _: needs.nominal_rates())

    return become


@pytest.mark.parametrize(
    ("size", "threads", "gigabytes", "expected"),
    [
        ("135M", 16, 8, "high"),
        ("135M", 2, 8, "medium"),
        ("1B", 8, 8, "medium"),
        ("8B", 2, 16, "medium"),
        ("8B", 2, 6, "low"),
    ],
)
def test_the_default_follows_the_model_and_the_machine(machine, size, threads, gigabytes, expected):
    machine(threads, gigabytes)
    assert needs.choose_effort(None, weights_of(size), 4.5).name == expected
    assert needs.choose_effort("high", weights_of(size), 4.5).name == "high"


def test_long_work_says_first_how_long_it_may_take(machine, caplog):
    machine(16, 64)
    with caplog.at_level(logging.INFO, "hfquant"):
        resources.announce(needs.Work(weights_of("135M"), effort.EFFORTS["low"].with_tokens(1024)), 1)
        assert not caplog.text
        resources.announce(needs.Work(weights_of("8B"), effort.EFFORTS["high"].with_tokens(131072)), 1)
    assert "At --effort high, calibrating on up to 131,072 tokens may take" in caplog.text and "hours" in caplog.text


@pytest.mark.parametrize("target", [None, "gguf"])
def test_a_search_gives_its_estimate_before_it_calibrates(tmp_path, monkeypatch, caplog, target):
    def interrupt(*args, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(needs, "_timed_rates", lambda _: needs.Rates(1e3, 1e3))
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
    for module, function in ((execute, "output_hessians"), (stages, "correct_drift")):
        real = getattr(module, function)
        monkeypatch.setattr(
            module, function, lambda *a, real=real, function=function, **k: calls.add(function) or real(*a, **k)
        )
    source = tiny.save(tiny.build("bert"), tmp_path / "source")
    result = hfquant.convert(source, "int4", tmp_path / "out", benchmark=False, effort=name)
    assert calls == ({"output_hessians", "correct_drift"} if uses_gradients else set())
    report = Report.read(result.folder)
    assert report.recipe["effort"] == name and report.command[-4:] == ["--recipe", "int4", "--effort", name]


@pytest.mark.parametrize(
    ("name", "size", "bits", "corrects_drift", "tokens"),
    [
        ("medium", "8B", 3.0, False, 49152),
        ("medium", "8B", 4.5, True, 24576),
        ("medium", "1.7B", 3.9, True, 32768),
        ("medium", "1.7B", 3.5, False, 32768),
        ("medium", "135M", 3.0, True, 18432),
        ("high", "8B", 3.0, True, 131072),
        ("low", "8B", 3.0, False, 14336),
    ],
)
def test_coarse_formats_trade_drift_correction_for_tokens_where_those_are_few(name, size, bits, corrects_drift, tokens):
    chosen = needs.choose_effort(name, weights := weights_of(size), bits)
    assert (chosen.name, chosen.corrects_drift, chosen.tokens(weights)) == (name, corrects_drift, tokens)


@pytest.mark.parametrize(("name", "tokens", "corrects_drift"), [("medium", 200_000, True), ("high", 8192, False)])
def test_a_recipes_own_tokens_are_kept_and_decide_on_drift_correction(name, tokens, corrects_drift):
    chosen = needs.choose_effort(name, weights := weights_of("8B"), 3.0, tokens)
    assert (chosen.corrects_drift, chosen.tokens(weights)) == (corrects_drift, tokens)


def test_a_large_mixture_takes_tokens_in_place_of_drift_correction_in_any_format():
    with torch.device("meta"):
        model = tf.MixtralForCausalLM(tf.MixtralConfig(num_hidden_layers=2))
    weights = find_weights(model, distinct(tied_groups(model)))[0]
    chosen = needs.choose_effort("medium", weights, 5.5)
    assert (chosen.corrects_drift, chosen.tokens(weights)) == (False, 49152)
    assert (chosen.gradient_batches, chosen.refines) == (8, True)


@pytest.mark.parametrize(
    ("target", "recipe", "corrects_drift"),
    [("gguf", "Q2_K", False), ("gguf", "Q5_K_M", True), ("mlx", "3bit", False), ("mlx", "5bit", True)],
)
def test_a_conversion_with_few_tokens_corrects_drift_only_in_fine_formats(
    tmp_path, monkeypatch, target, recipe, corrects_drift
):
    corrected, asked = [], set()
    correct, calibration = stages.correct_drift, SourceModel.calibration
    monkeypatch.setattr(stages, "correct_drift", lambda *a, **k: corrected.append(1) or correct(*a, **k))
    monkeypatch.setattr(SourceModel, "calibration", lambda self, n, *a: asked.add(n) or calibration(self, n, *a))
    monkeypatch.setitem(effort.EFFORTS, "medium", replace(effort.EFFORTS["medium"], token_range=(384, 384)))
    gguf_models.save(tmp_path / "source", "llama", hidden_size=256, intermediate_size=768, num_hidden_layers=2)
    hfquant.convert(tmp_path / "source", recipe, tmp_path / "out", to=target, benchmark=False, effort="medium")
    assert bool(corrected) == corrects_drift
    assert asked & {384, 768} == {384 if corrects_drift else 768}


def test_the_memory_estimate_does_not_grow_with_depth():
    weights, medium = weights_of("8B"), effort.EFFORTS["medium"]
    shallow = [weight for weight in weights if not re.search(r"layers\.([2-9]|\d\d)\.", weight.name)]
    medium = medium.with_tokens(24576)
    assert needs.Work(shallow, medium).memory() == needs.Work(weights, medium).memory() < 12e9


@pytest.mark.parametrize("name", effort.EFFORTS)
@pytest.mark.parametrize("target", [None, "gguf"])
def test_every_effort_is_held_against_the_free_memory_before_any_work(machine, tmp_path, monkeypatch, name, target):
    gguf_models.save(tmp_path / "source", "llama")
    machine(2, 0.001)
    monkeypatch.setattr(SourceModel, "calibration", None)
    with pytest.raises(hfquant.InputError, match=f"--effort {name} needs about .* GB of memory"):
        hfquant.convert(tmp_path / "source", "Q4_0" if target else "int4", tmp_path / "out", to=target, effort=name)


def test_a_gpus_memory_is_checked_and_not_the_hosts(machine, monkeypatch):
    machine(2, 512)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2 << 30, 8 << 30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 0)
    resources.require_memory(work := needs.Work(weights_of("8B"), effort.EFFORTS["medium"].with_tokens(24576)))
    with devices.working_on("cuda:0"), pytest.raises(hfquant.InputError, match=r"cuda:0 has 2.1 GB free.*--device cpu"):
        resources.require_memory(work)


@pytest.mark.skipif(not Path("/proc/self/cgroup").exists(), reason="cgroups are Linux's")
@pytest.mark.parametrize("version", [1, 2])
def test_a_containers_limit_counts_but_not_its_cached_files(tmp_path, monkeypatch, version):
    files = {"memory.max": 1000, "memory.current": 700, "memory.stat": "anon 200\nactive_file 100\ninactive_file 400"}
    if version == 1:
        files = {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 700, "memory.stat": "total_inactive_file 500"}
    (folder := tmp_path / ("memory" if version == 1 else "")).mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(devices, "CGROUPS", tmp_path)
    assert (devices.total_memory(), devices.free_memory()) == (1000, 800)


@pytest.mark.parametrize(("name", "cause"), [("gpu", "Give cpu, cuda"), ("cuda:63", "There is no device cuda:63")])
def test_a_device_that_is_not_there_is_refused(source, tmp_path, name, cause):
    with pytest.raises(hfquant.InputError, match=cause):
        hfquant.convert(source("llama"), "int4", tmp_path / "out", device=name)


@pytest.mark.parametrize("recipe", ["int4", "int8-dynamic"])
def test_a_dry_run_gives_time_memory_and_disk(run, source, recipe):
    command = "convert", source("llama"), "--recipe", recipe, "--device", "cpu", "--dry-run"
    assert re.search(r"would take about a minute and [\d.]+ GB of memory.*\nIt needs disk space for", run(*command).out)
    found = json.loads(run(*command, "--json").out)["needs"]
    assert (found["progress_bytes"] > found["result_bytes"] > 0) == (found["effort"] is not None) == (recipe == "int4")


def test_an_unknown_effort_is_refused():
    with pytest.raises(hfquant.InputError, match=r"'hihg' is not an effort. Did you mean .?high"):
        hfquant.convert("any/model", "int4", effort="hihg")
