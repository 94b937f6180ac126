"""Times GGUF files in llama-bench, in turns with the source as F16. A run that other work disturbs is taken again."""

import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hfquant.common.progress import track
from hfquant.report import timing
from hfquant.report.machine_load import LoadWatch
from hfquant.report.results import Speed, Timing
from hfquant.targets.gguf.runtime import llama_cpp
from hfquant.tasks.language.causal import DECODED_TOKENS

BASELINE = "F16"
PROMPT_TOKENS = 256
TEXT_TOKENS = 64  # of the text that an embedder is timed on


def time_files(paths: list[Path], baseline: Path, limit: int, embeds: bool) -> dict[Path, Speed]:
    """Times each file against the baseline, in turns, with llama-bench.

    `limit` is the most tokens that the model takes. `baseline` may be one of `paths`. May raise `BusyError`.
    """
    prompt = min(TEXT_TOKENS if embeds else PROMPT_TOKENS, limit)
    generated = 0 if embeds else min(DECODED_TOKENS, limit)
    workloads = [("prefill", f"prefill of {prompt} tokens", prompt)]
    workloads += [("decode", f"decode of {generated} tokens", generated)]
    if embeds:
        workloads = [("single", f"one text of {prompt} tokens", prompt)]

    rounds: dict[Path, list[list[dict[str, Any]]]] = {path: [] for path in (baseline, *paths)}  # [round][workload]
    watch = LoadWatch(torch.get_num_threads(), in_subprocess=True)
    for _ in track(range(timing.MIN_ROUNDS), "Timing in llama-bench"):
        for path, records in rounds.items():
            records.append(watch.undisturbed(partial(llama_cpp.bench, path, prompt, generated, embeds)))

    def timed(path: Path, number: int) -> Timing:
        name, description, count = workloads[number]
        before, after = ([records[number]["avg_ns"] / 1e9 for records in rounds[one]] for one in (baseline, path))
        ratios = [was / now for was, now in zip(before, after, strict=True)]
        return Timing(
            workload=name,
            description=description,
            count=count,
            unit="tokens",
            baseline=BASELINE,
            source_seconds=statistics.median(before),
            seconds=statistics.median(after),
            speedup=statistics.median(ratios),
            lowest=min(ratios),
            highest=max(ratios),
            rounds=len(ratios),
        )

    return {
        path: Speed(
            device="cpu",
            hardware=timing.hardware(torch.device("cpu")),
            threads=torch.get_num_threads(),
            kernel=str(rounds[path][0][0].get("backends", "CPU")),
            timings=[timed(path, number) for number in range(len(workloads))],
        )
        for path in paths
    }
