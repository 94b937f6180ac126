"""Timings under other work, on CPU accounts that the tests make up."""

import os
import subprocess
import sys
from dataclasses import replace
from itertools import chain, count, repeat
from types import SimpleNamespace

import gguf_models
import psutil
import pytest
import tiny

import hfquant
from hfquant.report import machine_load, timing
from hfquant.report.machine_load import BusyError, CpuAccounts, LoadWatch, disturbance
from hfquant.report.results import Report
from hfquant.targets.gguf.runtime import llama_cpp
from hfquant.tasks.base import Workload

TOLERATED = machine_load.TOLERATED  # read before conftest.py lifts it


@pytest.fixture
def load(monkeypatch):
    """Sets how many cores other programs use in each second of a two-core machine. A reading takes one second."""
    monkeypatch.setattr(machine_load, "TOLERATED", TOLERATED)

    def load(others):
        def readings():
            used = 0
            for second, cores in enumerate(others):
                used += cores
                yield CpuAccounts(clock=second, cores=2, used=used, own=0)

        monkeypatch.setattr(CpuAccounts, "now", readings().__next__)

    return load


@pytest.mark.parametrize(
    ("cores", "threads", "second", "cause"),
    [
        (2, 2, {"used": 2, "own": 2}, None),
        (2, 8, {"used": 2, "own": 1.9}, None),  # our own threads crowd each other
        (2, 2, {"used": 2, "own": 1.3}, "other programs used 0.7 of its 2"),
        (2, 1, {"used": 2, "own": 1}, None),
        (2, 1, {"used": 2, "own": 0.5}, "other programs used 1.5"),
        (64, 4, {"used": 60, "own": 4}, None),
        (64, 64, {"used": 64, "own": 63}, "other programs used 1.0"),
        (64, 64, {"used": 61, "own": 61, "stolen": 3}, None),  # a virtual machine's usual noise
        (2, 2, {"used": 1.2, "own": 1.2, "stolen": 0.8}, "host gave 40%"),
        (64, 2, {"used": 30, "own": 1, "container_used": 2, "throttlings": 9}, "quota"),
        (64, 8, {"used": 30, "own": 2, "container_used": 2, "throttlings": 9}, None),  # we used up the quota
        (64, 2, {"used": 30, "own": 2, "container_used": 9}, None),
        (2, 2, {"used": 0, "own": 2}, None),  # a sandbox that keeps no accounts
    ],
)
def test_what_counts_as_a_disturbance(load, cores, threads, second, cause):
    start = CpuAccounts(clock=0, cores=cores, used=0, own=0)
    found = disturbance(start, replace(start, clock=1, **second), threads)
    assert cause in found if cause else found is None


@pytest.mark.skipif(not psutil.LINUX, reason="reads Linux's accounts")
def test_the_accounts_hold_our_cores_our_children_and_our_container(monkeypatch, tmp_path):
    (tmp_path / "cpu.stat").write_text("usage_usec 2500000\nnr_periods 9\nnr_throttled 4\n")
    monkeypatch.setattr(machine_load, "CGROUP_STATISTICS", tmp_path / "cpu.stat")
    cores = [SimpleNamespace(user=10**number, system=0, nice=0, steal=number) for number in range(4)]
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: cores)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda process: [1, 3])
    start = CpuAccounts.now()
    assert (start.cores, start.used, start.stolen, start.container_used, start.throttlings) == (2, 1010, 4, 2.5, 4)
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.2: pass"], check=True)
    assert CpuAccounts.now().own - start.own >= 0.2 - 2 / os.sysconf("SC_CLK_TCK")


def test_a_disturbed_round_is_taken_again(load, monkeypatch):
    load(chain([0, 0], [2] * 4, repeat(0)))  # two readings a round, so the second and third rounds are disturbed
    monkeypatch.setattr(timing, "turn", lambda workload, durations: next(durations))
    workload = Workload("single", "1 text", 1, "texts", print)
    found = timing.time_against(workload, "float32", iter([9, 38, 38, 9, 9]), iter([1, 1, 2, 2, 1, 1]), LoadWatch(2))
    assert (found.speedup, found.highest, found.rounds) == (9, 9, 3)


def test_on_windows_a_childs_time_is_not_taken_for_other_work(load, monkeypatch):
    monkeypatch.setattr(psutil, "WINDOWS", True)
    load([0, 2, 2, 0, 2, 0])  # before a run, after it, and after a pause: only the first pause has other work
    assert LoadWatch(2, in_subprocess=True).undisturbed(count(1).__next__) == 2


def test_retakes_are_bounded(load):
    load(repeat(2))
    tries = count(1)
    with pytest.raises(BusyError, match="busy"):
        LoadWatch(2).undisturbed(tries.__next__)
    assert next(tries) == machine_load.PATIENCE_SECONDS + 2


@pytest.mark.parametrize("to", [None, "onnx", "gguf"])  # the targets that are timed
def test_a_busy_machine_gives_no_speed_and_fails_a_gate_on_it(load, source, tmp_path, monkeypatch, to):
    model = source("bert")
    if to == "gguf":
        gguf_models.save(model := tmp_path / "source", "bert")
        monkeypatch.setattr(llama_cpp, "is_installed", lambda program: program == llama_cpp.BENCH)
        monkeypatch.setattr(llama_cpp, "bench", lambda *arguments: [{"avg_ns": 1}])
    load(repeat(2))
    with pytest.raises(hfquant.RequirementError, match="not measured, because the machine was busy"):
        hfquant.convert(model, output=tmp_path / "out", to=to, require=["speedup>=0.0001", "cosine>=0.5"])
    report, card = Report.read(tmp_path / "out"), (tmp_path / "out/README.md").read_text()
    assert [check.met for check in report.checks if check.explicit] == [False, True]
    assert not any("speedup" in name for name in report.figures)
    assert "Speed was not measured, because the machine was busy" in card and "faster" not in card


def test_benchmark_follows_the_machine_and_keeps_the_caveats(load, converted, source, copy_of, run):
    folder = copy_of(converted("bert"))
    report = Report.read(folder)
    report.expect, report.caveats = ["speedup>=0.0001"], ["It reads fewer tokens than its source."]
    report.write(folder)
    for others in (2, 0):
        load(repeat(others))
        run("benchmark", folder, "--source", source("bert"), "--update-card")
        card = (folder / "README.md").read_text()
        assert ("busy" in card) == ("Latency" not in card) == bool(Report.read(folder).misses) == bool(others)
        assert "\n- It reads fewer tokens than its source.\n" in card


def test_compare_and_models_in_memory_give_no_speed_either(load, source, run, caplog):
    load(repeat(2))
    figures = hfquant.benchmark(tiny.build("bert"), hfquant.quantize(tiny.build("bert")), [{"input_ids": [5, 6, 7]}])
    assert "cosine" in figures and "speedup" not in figures and "busy" in caplog.text
    done = run("compare", source("bert"), "--recipe", "int8-dynamic", "-o", "out")
    assert "speedup" not in done.out and "busy" in done.err
