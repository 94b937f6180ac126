"""What Quant-Noise gains: trains a byte-level Llama from scratch, with each kind and with none, and quantizes it.

The last tenth of the text is held out. Prints its loss in nats a byte: the mean over the seeds, and their range.
"""

import argparse
import sys
import time
from collections import defaultdict
from contextlib import nullcontext
from copy import deepcopy
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import hfquant

CONTEXT, BATCH, LEARNING_RATE, WARM_UP = 32, 16, 5e-3, 50
HELD_OUT_WINDOWS, CALIBRATION_WINDOWS = 1024, 512
FEWEST_BYTES = 20_000

NOISES: dict[str, dict[str, Any] | None] = {
    "No noise": None,
    "Scalar noise": {"kind": "scalar", "bits": 2, "p": 0.5, "activations": False},
    "Block noise": {"kind": "block", "block": 4, "p": 0.1},
}
# All of these give the embedding, which is also the head, 8 bits. So the noise goes on the decoder's layers alone.
UNCALIBRATED: dict[str, dict[str, Any]] = {
    "Plain `pq`, 2 bits, blocks of 1": {"extends": "pq-2bit", "options": {"plain": True, "block": 1, "centroids": 4}},
    "Plain `pq`, 2 bits, blocks of 4": {"extends": "pq-2bit", "options": {"plain": True}},
    "Plain `pq`, 1 bit, blocks of 4": {"extends": "pq-2bit", "options": {"plain": True, "centroids": 16}},
    "`int4-rounded`": {"extends": "int4-rounded"},
}
CALIBRATED: dict[str, dict[str, Any]] = {
    "`int4`, calibrated": {"extends": "int4"},
    "`pq-2bit`, calibrated": {"extends": "pq-2bit"},
    "`pq`, 1 bit, calibrated": {"extends": "pq-2bit", "options": {"centroids": 16}},
}


def spread(windows: Tensor, count: int) -> Tensor:
    """At most `count` of the windows, evenly spaced."""
    return windows[:: max(len(windows) // count, 1)][:count]


def next_byte_loss(model: nn.Module, windows: Tensor) -> Tensor:
    """`windows` is [batch, CONTEXT + 1] bytes."""
    ids = windows.long()
    return nn.functional.cross_entropy(model(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten())


def train(windows: Tensor, noise: dict[str, Any] | None, updates: int, seed: int) -> LlamaForCausalLM:
    """A seed gives the same first weights and the same batches under every noise."""
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=CONTEXT,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model, batches = LlamaForCausalLM(config), torch.randint(len(windows), (updates, BATCH))
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), fused=True)
    with hfquant.QuantNoise(model.model.layers, **noise) if noise else nullcontext():
        for update, batch in enumerate(batches):
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((update + 1) / WARM_UP, 1 - update / updates)
            next_byte_loss(model, windows[batch]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return model.eval()


def held_out_losses(model: LlamaForCausalLM, training: Tensor, held_out: Tensor) -> dict[str, float]:
    def measure(variant: nn.Module) -> float:
        with torch.no_grad():
            return float(next_byte_loss(variant, held_out))

    losses = {"Float": measure(model)}
    # In evaluation mode, scalar noise rounds every weight. This is the quantizer that it trains for.
    with hfquant.QuantNoise(model.model.layers, bits=2, activations=False):
        losses["2-bit rounding, one range a matrix"] = measure(model)
    for name, recipe in UNCALIBRATED.items():
        losses[name] = measure(hfquant.quantize(deepcopy(model), recipe))
    batches = [{"input_ids": ids[:, :-1].long()} for ids in spread(training, CALIBRATION_WINDOWS).split(64)]
    for name, recipe in CALIBRATED.items():
        losses[name] = measure(hfquant.quantize(deepcopy(model), recipe, calibration=batches))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file of a few hundred kilobytes")
    parser.add_argument("--updates", type=int, default=3000)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if not arguments.text.is_file() or arguments.text.stat().st_size < FEWEST_BYTES:
        parser.error(f"{arguments.text} must be a file of at least {FEWEST_BYTES:,} bytes")
    if min(arguments.updates, arguments.seeds) < 1:
        parser.error("--updates and --seeds must be at least 1")

    text = torch.frombuffer(bytearray(arguments.text.read_bytes()), dtype=torch.uint8)
    cut = len(text) * 9 // 10
    training = text[:cut].unfold(0, CONTEXT + 1, 1)
    held_out = spread(text[cut:].unfold(0, CONTEXT + 1, CONTEXT), HELD_OUT_WINDOWS)

    table: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))  # [row][column][seed]
    for seed in range(arguments.seeds):
        for column, noise in NOISES.items():
            start = time.process_time()
            model = train(training, noise, arguments.updates, seed)
            seconds = time.process_time() - start
            losses = held_out_losses(model, training, held_out)
            for row, loss in losses.items():
                table[row][column].append(loss)
            figures = " ".join(f"{loss:.3f}" for loss in losses.values())
            print(f"Seed {seed}, {column.lower()}, trained in {seconds:.0f} CPU seconds: {figures}", file=sys.stderr)

    print(f"| Weights | {' | '.join(NOISES)} |\n|---|{'--:|' * len(NOISES)}")
    for row, columns in table.items():
        cells = (f"{mean(seeds):.3f} ({min(seeds):.2f} to {max(seeds):.2f})" for seeds in columns.values())
        print(f"| {row} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
