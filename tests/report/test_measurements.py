"""Speedups on a fake clock, and task metrics against values worked out by hand."""

from itertools import chain, repeat
from types import SimpleNamespace

import pytest
import tiny

from hfquant.report import timing
from hfquant.tasks import task_for
from hfquant.tasks.base import Workload
from hfquant.tasks.metrics.basic import word_errors


@pytest.fixture
def workload(monkeypatch):
    """Its "model" is an iterator of durations, and a run moves the clock on by the next one."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(timing, "time", clock)

    def run(durations):
        clock.now += next(durations)

    return Workload("batch", "8 texts", 8, "texts", run)


def test_a_speedup_is_the_median_ratio_of_the_rounds_after_a_warm_up(workload):
    found = timing.time_against(workload, "float32", iter([6, 40, 9]), iter([1000, 2, 5, 6]))
    assert (found.speedup, found.lowest, found.highest) == (3, 1.5, 8)
    assert (found.source_seconds, found.seconds, found.rounds) == (9, 5, 3)


def test_a_machine_that_slows_down_midway_leaves_the_ratio_alone(workload, monkeypatch):
    monkeypatch.setattr(timing, "TOTAL_SECONDS", 100)
    source, model = chain([4] * 4, repeat(20)), chain([1] * 5, repeat(5))
    found = timing.time_against(workload, "float32", source, model)
    assert (found.speedup, found.lowest, found.highest, found.rounds) == (4, 4, 4, 8)


def test_short_calls_repeat_for_a_whole_turn_and_a_stall_is_ignored(workload, monkeypatch):
    monkeypatch.setattr(timing, "TURN_SECONDS", 12)
    durations = iter([8, 1, 1, 1, 1, 99])
    assert timing.turn(workload, durations) == 1 and list(durations) == [99]


def test_the_baseline_is_the_fastest_float_type_that_runs(workload):
    def unsupported():
        raise RuntimeError("not implemented for Half")
        yield

    assert timing.fastest(workload, {"float32": repeat(2), "bfloat16": chain([50], repeat(1))}) == "bfloat16"
    assert timing.fastest(workload, {"float32": repeat(2), "bfloat16": repeat(3)}) == "float32"
    assert timing.fastest(workload, {"float32": repeat(2), "float16": unsupported()}) == "float32"


def test_prefill_and_decode_run_the_tokens_that_they_claim():
    model, lengths = tiny.build("llama"), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    prefill, decode = task_for(model, None).workloads(None)
    prefill.run(model)
    assert lengths == [prefill.count] and prefill.description == f"prefill of {prefill.count} tokens"
    lengths.clear()
    decode.run(model)
    assert lengths == [4] + [1] * 31 and (decode.count, decode.description) == (32, "decode of 32 tokens")


@pytest.mark.parametrize(
    ("references", "transcripts", "expected"),
    [
        (["It's noon, isn't it?"], ["it’s NOON isn't it"], 0),
        (["the ferry leaves at noon"], ["the fairy leaves at noon"], 1 / 5),
        (["the ferry leaves at noon"], ["ferry leaves at noon today"], 2 / 5),
        (["yes"], ["oh well yes indeed"], 3),
        (["one two three", "four"], ["one two three", ""], 1 / 4),  # over all the words, not a mean of the clips
    ],
)
def test_word_errors(references, transcripts, expected):
    assert word_errors(references, transcripts).value == expected
