"""Each CPU kernel's share of this machine's measured peak: arithmetic in prefill, and memory bandwidth in decode."""

import copy
import platform
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import hfquant
from hfquant import kernels

SIZE, TOKENS = 1024, 512
STREAMED_BYTES = 300e6  # well past any cache
RECIPES = {  # GPTQ ("feedback") is off: it changes the codes, and not the kernels' work
    "int8": {"method": "int8"},
    "int8-static": {"method": "int8-static"},
    "int4": {"method": "int4", "options": {"feedback": False}},
    **{
        f"trellis {bits}-bit": {"method": "trellis", "options": {"bits": bits, "feedback": False}}
        for bits in (5, 4, 3, 2)
    },
    **{
        f"pq {bits}-bit": {"method": "pq", "options": {"block": block, "centroids": centroids, "feedback": False}}
        for bits, block, centroids in ((6, 1, 64), (5, 1, 32), (4, 2, 256), (2, 4, 256))
    },
}


def best_seconds(actions: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Each action's shortest time. They take turns, so that a slow minute of the machine's harms none alone."""
    times = [{name: timeit.timeit(action, number=1) for name, action in actions.items()} for _ in range(rounds)]
    return {name: min(turn[name] for turn in times) for name in actions}


def decode_from_memory(layer: torch.nn.Module, token: torch.Tensor, count: int) -> Callable[[], Any]:
    copies = [copy.deepcopy(layer) for _ in range(count)]
    return lambda: [one(token) for one in copies]


def peak_gops(kernel: str) -> float:
    if platform.machine() != "x86_64":
        return float("nan")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            ["cc", "-O2", "-fopenmp", Path(__file__).with_name("peak.c"), "-o", f"{folder}/peak"], check=True
        )
        kind = "vnni" if kernel == "avx512_vnni" else "avx2"
        return float(subprocess.check_output([f"{folder}/peak", kind, str(torch.get_num_threads())]))


@torch.no_grad()
def print_limits() -> None:
    x, source = torch.randn(TOKENS, SIZE), torch.nn.Linear(SIZE, 2 * SIZE)
    layers = {
        name: hfquant.quantize(copy.deepcopy(source), r, calibration=x if "static" in name else None)
        for name, r in RECIPES.items()
    }
    kernel = kernels.describe(layers["int8"])
    sizes = {name: layer.encodings["weight"].nbytes for name, layer in layers.items()}
    counts = {name: int(STREAMED_BYTES / size) for name, size in sizes.items()}
    prefill = best_seconds({name: partial(layer, x) for name, layer in layers.items()}, rounds=100)
    streams = {name: decode_from_memory(layer, x[:1], counts[name]) for name, layer in layers.items()}
    decode = best_seconds(streams | {"sum": torch.ones(int(STREAMED_BYTES / 4)).sum}, rounds=20)
    peak, bandwidth, weights = peak_gops(kernel), STREAMED_BYTES / decode["sum"] / 1e9, source.weight.numel()
    print(f"\n| {kernel} | Prefill, GOPS | Of {peak:.0f} | Decode, GB/s | Of {bandwidth:.1f} | G weights/s |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, size in sizes.items():
        gops, calls = 2 * TOKENS * weights / prefill[name] / 1e9, counts[name] / decode[name] / 1e9
        streamed = f"{calls * size:.1f} | {calls * size / bandwidth:.0%} | {calls * weights:.1f}"
        print(f"| {name} | {gops:.0f} | {gops / peak:.0%} | {streamed} |")


if __name__ == "__main__":
    print_limits()
