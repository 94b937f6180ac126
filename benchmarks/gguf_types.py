"""Compares hfquant's GGUF files with llama-quantize's of the same types, in llama.cpp, on several kinds of text.

    python benchmarks/gguf_types.py SOURCE OURS.gguf... --imatrix-text FILE --texts FILE... [OPTIONS]

It needs llama-cpp-python, and llama-imatrix and llama-quantize on PATH.
"""

import argparse
import ctypes
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import peft
import torch
from runtimes import LlamaContext, LlamaCpp
from torch import Tensor
from transformers import AutoModelForCausalLM, RepetitionPenaltyLogitsProcessor
from turns import Call, speedup, time_in_turns

import hfquant
from hfquant.hub.model_files import locate
from hfquant.workbench.source_model import SourceModel

WIDTH, WINDOWS, IMATRIX_WINDOWS = 512, 3, 32
SCORED = WIDTH // 2  # the last predictions of each window
PENALTY, PENALIZED_TOKENS = 1.1, 64  # Ollama's defaults

Window = tuple[list[int], Tensor]  # token ids, and the source's logits


def llama_quantize(source: str, mix: str, text: Path, folder: Path) -> Path:
    """Files that are already in `folder` are reused."""
    wanted, matrix = folder / f"{mix}.gguf", folder / "imatrix.gguf"
    if not wanted.exists():
        if not (folder / "float").exists():
            hfquant.convert(source, "F16", folder / "float", to="gguf", benchmark=False)
        (base,) = (folder / "float").glob("*.gguf")
        run = partial(subprocess.run, check=True, capture_output=True)
        if not matrix.exists():
            run(["llama-imatrix", "-m", base, "-f", text, "--chunks", str(IMATRIX_WINDOWS), "-c", "512", "-o", matrix])
        run(["llama-quantize", "--imatrix", matrix, base, wanted, mix])
    return wanted


def windows(source: SourceModel, reference: torch.nn.Module, text: Path) -> list[Window]:
    ids = source.task.inputs.processor(text.read_text(encoding="utf-8")[: 20 * WIDTH * WINDOWS], verbose=False)
    rows = torch.tensor(ids.input_ids[: WIDTH * WINDOWS]).view(WINDOWS, 1, WIDTH)
    return [(row[0].tolist(), reference(row).logits[0, -SCORED:].clone()) for row in rows]


def penalized(ids: list[int], logits: Tensor) -> Tensor:
    """transformers' repetition penalty has llama.cpp's formula."""
    recent = torch.tensor(ids).unfold(0, PENALIZED_TOKENS, 1)[-SCORED:]
    return RepetitionPenaltyLogitsProcessor(PENALTY)(recent, logits)


def kl(context: LlamaContext, some: list[Window]) -> list[float]:
    """The mean KL as it is, and with the repetition penalty on both sides."""
    totals = torch.zeros(2)
    for ids, expected in some:
        pair = expected, torch.from_numpy(context.logits(np.array([ids]), 0, SCORED)[0])
        for i, logits in enumerate((pair, [penalized(ids, one) for one in pair])):
            wanted, found = (one.log_softmax(-1) for one in logits)
            totals[i] += (wanted.exp() * (wanted - found)).sum(-1).mean()
    return (totals / len(some)).tolist()


def apply_lora(context: LlamaContext, path: str) -> None:
    """Does what llama.cpp's `--lora` does."""
    api = context.api
    if not (adapter := api.llama_adapter_lora_init(api.llama_get_model(context.context), path.encode())):
        raise ValueError(f"llama.cpp could not load {path}.")
    api.llama_set_adapters_lora(
        context.context, (api.llama_adapter_lora_p_ctypes * 1)(adapter), 1, (ctypes.c_float * 1)(1)
    )


def speed_ratios(ours: LlamaCpp, theirs: LlamaCpp, ids: list[int]) -> str:
    ratios, contexts = [], [one.context(1, WIDTH) for one in (ours, theirs)]
    for name, prompt, steps in (("prefill", ids[:128], 1), ("decode", ids[:4], 32)):
        calls = {
            str(i): Call(partial(one.continue_greedily, np.array([prompt]), steps)) for i, one in enumerate(contexts)
        }
        ratios.append(f"{name} {speedup(*time_in_turns(calls, 4).values()):.2f}")
    return ", ".join(ratios)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("files", nargs="+", type=Path, help="hfquant's, named MODEL-TYPE.gguf")
    parser.add_argument("--imatrix-text", type=Path, required=True)
    parser.add_argument("--texts", nargs="+", type=Path, required=True, help="a file for each kind of text")
    parser.add_argument("--keep", type=Path, help="a folder to keep llama-quantize's files in, for later runs")
    parser.add_argument("--speed", action="store_true", help="in place of fidelity, our speed over theirs")
    parser.add_argument(
        "--lora", nargs=2, metavar=("FOLDER", "GGUF"), help="a PEFT adapter, and convert_lora_to_gguf.py's file of it"
    )
    arguments = parser.parse_args()
    source = SourceModel(locate(arguments.source))
    reference = AutoModelForCausalLM.from_pretrained(arguments.source, dtype=torch.float32)
    if arguments.lora:
        reference = peft.PeftModel.from_pretrained(reference, arguments.lora[0]).merge_and_unload()
    texts = {text.stem: windows(source, reference, text) for text in arguments.texts}
    if not arguments.speed:
        print("| Type | Quantizer | MB |", " | ".join(texts), "| Mean | Mean with the penalty |")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.keep or Path(scratch)).mkdir(exist_ok=True)
        for path in arguments.files:
            mix = path.stem.rpartition("-")[2]
            paths = path, llama_quantize(arguments.source, mix, arguments.imatrix_text, folder)
            ours, theirs = (LlamaCpp(source, one, flash_attention=True) for one in paths)
            if arguments.speed:
                print(mix, speed_ratios(ours, theirs, next(iter(texts.values()))[0][0]), flush=True)
                continue
            for name, runtime in (("hfquant", ours), ("llama-quantize", theirs)):
                context = runtime.context(1, WIDTH)
                if arguments.lora:
                    apply_lora(context, arguments.lora[1])
                figures, with_penalty = zip(*(kl(context, some) for some in texts.values()), strict=True)
                means = statistics.mean(figures), statistics.mean(with_penalty)
                cells = " | ".join(f"{value:.4f}" for value in (*figures, *means))
                print(f"| {mix} | {name} | {runtime.size / 1e6:.1f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
