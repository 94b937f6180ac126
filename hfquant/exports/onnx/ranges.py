"""Finds the inputs of a text encoder that can be rounded with one fixed step, in place of a step for each token.

A fixed step saves five passes over the activations. It is safe only after a layer norm, which gives every token the
same length whatever the text. Once rotated, such a token's peak hardly varies: over code, maths, other languages and
nonsense, the largest in BERT and MiniLM was at most 1.18 times the largest on the built-in text.
"""

from collections import defaultdict
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from hfquant.data import built_in_text
from hfquant.exports.onnx.products import rotate
from hfquant.tasks import Task

TOKENS = 4096
HEADROOM = 1.2
WIDEST = 2.5  # a range is at most this many times the median token's peak. At 3.5, BERT's error is twice as large


@torch.no_grad()
def steady_ranges(model: nn.Module, task: Task) -> dict[str, float]:
    """A bound on the rotated inputs of each linear weight whose tokens have similar peaks, by the weight's name."""
    if not task.inputs.reads_text:
        return {}
    peaks: dict[nn.Module, list[Tensor]] = defaultdict(list)

    def record(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        peaks[layer] += [rotate(x.reshape(-1, x.shape[-1])).abs().amax(1) for x in inputs]

    layers: dict[nn.Module, str] = {
        layer: f"{name}.weight" for name, layer in model.named_modules() if type(layer) is nn.Linear
    }
    with ExitStack() as hooks:
        for layer in layers:
            hooks.callback(layer.register_forward_pre_hook(record).remove)
        for batch in task.calibration_batches(built_in_text("calibration"), model, TOKENS):
            batch.run(model)
    found = {layers[layer]: torch.cat(parts) for layer, parts in peaks.items() if parts}
    bounds = {name: HEADROOM * float(tokens.max()) for name, tokens in found.items()}
    return {name: bound for name, bound in bounds.items() if 0 < bound <= WIDEST * found[name].median()}
