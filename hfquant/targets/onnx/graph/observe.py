"""Runs a text encoder on the built-in text, to find which inputs can take one fixed step, and each layer's Hessian.

A fixed step saves five passes over the activations. It is safe only after a layer norm, which gives every token the
same length whatever the text. Once rotated, such a token's peak hardly varies: over code, maths, other languages and
nonsense, the largest in BERT and MiniLM was at most 1.18 times the largest on the built-in text.

It is coarser than a token's own step, though. GPTQ on the weights wins that back, and costs nothing as the graph runs.
"""

from collections import defaultdict
from contextlib import ExitStack, suppress

import torch
from torch import Tensor, nn

from hfquant.data import built_in_text
from hfquant.errors import InputError
from hfquant.methods.calibration.hessian import HessianSum, LayerInput
from hfquant.targets.onnx.graph.products import Observed, rotate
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
    sums: dict[str, HessianSum] = defaultdict(HessianSum)

    def record(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        for x in map(rotate, inputs):
            peaks[layer].append(x.abs().amax(-1).flatten())
            if x.shape[-1] <= MOST_COLUMNS:
                sums[layers[layer]].add(LayerInput(layer, x, batch))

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
    hessians = {}
    for name in list(sums):
        with suppress(InputError):  # inputs that are not finite: the weight is then rounded to nearest
            if (hessian := sums.pop(name).mean(name)) is not None:
                hessians[name] = hessian.cpu()
    return Observed(ranges, hessians)
