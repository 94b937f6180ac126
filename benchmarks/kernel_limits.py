"""Each CPU kernel's share of this machine's measured peak: arithmetic in prefill, and memory bandwidth in decode."""

import copy
import platform
import subprocess
import tempfile
import timeit
from collections.abc import Callable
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


def best_seconds(action: Callable[[], Any], repeat: int) -> float:
    return min(timeit.repeat(action, number=1, repeat=repeat))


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
    peak, bandwidth = peak_gops(kernel), STREAMED_BYTES / best_seconds(torch.ones(int(STREAMED_BYTES / 4)).sum, 9) / 1e9
    print(f"\n| {kernel} | Prefill, GOPS | Of {peak:.0f} | Decode, GB/s | Of {bandwidth:.1f} | G weights/s |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, layer in layers.items():
        size = layer.encodings["weight"].nbytes
        copies = [copy.deepcopy(layer) for _ in range(int(STREAMED_BYTES / size))]
        gops = 4 * TOKENS * SIZE * SIZE / best_seconds(lambda: layer(x), 60) / 1e9  # noqa: B023
        rate = len(copies) * size / best_seconds(lambda: [one(x[:1]) for one in copies], 4) / 1e9  # noqa: B023
        decode = f"{rate:.1f} | {rate / bandwidth:.0%} | {rate / size * source.weight.numel():.1f}"
        print(f"| {name} | {gops:.0f} | {gops / peak:.0%} | {decode} |", flush=True)


if __name__ == "__main__":
    print_limits()
