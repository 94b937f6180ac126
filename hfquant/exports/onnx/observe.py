"""Runs a text encoder on the built-in text, to find which inputs can take one fixed step, and each layer's Hessian.

A fixed step saves five passes over the activations. It is safe only after a layer norm, which gives every token the
same length whatever the text. Once rotated, such a token's peak hardly varies: over code, maths, other languages and
nonsense, the largest in BERT and MiniLM was at most 1.18 times the largest on the built-in text.

It is coarser than a token's own step, though. GPTQ on the weights wins that back, and costs nothing as the graph runs.
"""

from collections import defaultdict
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from hfquant.data import built_in_text
from hfquant.exports.onnx.products import Observed, rotate
from hfquant.methods.calibration.batches import without_padding
from hfquant.tasks import Task

TOKENS = 4096
HEADROOM = 1.2
WIDEST = 2.5  # a range is at most this many times the median token's peak. At 3.5, BERT's error is twice as large
MOST_COLUMNS = 2048  # a wider Hessian needs more tokens than these, and all of them are held at once


@torch.no_grad()
def observe_inputs(model: nn.Module, task: Task) -> Observed:
    if not task.inputs.reads_text:
        return Observed({}, {})
    peaks: dict[nn.Module, list[Tensor]] = defaultdict(list)
    hessians: dict[str, Tensor] = {}

    def record(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        for x in map(rotate, inputs):
            peaks[layer].append(x.abs().amax(-1).flatten())
            if x.shape[-1] <= MOST_COLUMNS:
                rows = without_padding(x, batch)
                hessians[layers[layer]] = rows.T @ rows + hessians.get(layers[layer], 0)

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
    ranges = {name: bound for name, bound in bounds.items() if 0 < bound <= WIDEST * found[name].median()}
    return Observed(ranges, {name: hessian for name, hessian in hessians.items() if hessian.isfinite().all()})
