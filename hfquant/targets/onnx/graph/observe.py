"""Runs an encoder on calibration data, to find each layer's gains and Hessian, and which inputs take one fixed step.

A few channels of an input can be tens of times larger than the rest, as after BERT's norms. The rotation only spreads
them over their group, so they are first scaled down, and their weights up, as in SmoothQuant (Xiao et al., 2022).

A fixed step saves five passes over the activations. It is safe only after a layer norm, which gives every token the
same length whatever the text. Once rotated, such a token's peak hardly varies: over code, maths, other languages and
nonsense, the largest in BERT and MiniLM was at most 1.18 times the largest on the built-in text.

It is coarser than a token's own step, though. GPTQ on the weights wins that back, and costs nothing as the graph runs.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from hfquant.common.progress import log
from hfquant.errors import InputError
from hfquant.methods.calibration.hessian import HEAVIEST_TOKEN, HessianSum, LayerInput, token_weights
from hfquant.methods.calibration.runner import each_input
from hfquant.targets.onnx.graph.fragile import NoisyEncoder, Reference
from hfquant.targets.onnx.graph.products import Observed, rotate
from hfquant.tasks import Batch, Task
from hfquant.tasks.labelling.classification import Classification
from hfquant.tasks.labelling.tagging import Tagging

LEAST_SAVING = 1.25  # gains cost a pass over the input, so they must divide the noise's variance by this much
HEADROOM = 1.2
WIDEST = 2.5  # a range is at most this many times the median token's peak. At 3.5, BERT's error is twice as large
MOST_COLUMNS = 2048  # a wider Hessian needs more tokens than a graph is calibrated on, and all of them are held at once


@torch.no_grad()
def observe_inputs(model: nn.Module, task: Task, names: set[str], calibration: list[Batch]) -> Observed:
    """Observes the linear layers whose weights have these `names`. An image encoder gets only Hessians."""
    layers = {
        f"{name}.weight": layer
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear and f"{name}.weight" in names
    }
    if not (layers and calibration):
        return Observed({}, {}, {}, set())
    gains, encoder = _gains(model, layers, calibration[::3]), cast(nn.Module, model.base_model)
    peaks: dict[str, list[Tensor]] = defaultdict(list)
    sums: dict[str, HessianSum] = defaultdict(HessianSum)
    states: list[Tensor] = []
    log.info("Calibrating the graph")
    with encoder.register_forward_hook(lambda _, inputs, outputs: states.append(outputs[0])):
        for name, given in _inputs(model, layers, calibration):
            x = rotate(given.x * gains.get(name, 1.0))
            peaks[name].append(x.abs().amax(-1).flatten())
            if x.shape[-1] <= MOST_COLUMNS:
                sums[name].add(replace(given, x=x))
    hessians = {}
    for name in list(sums):
        with suppress(InputError):  # inputs that are not finite: the weight is then rounded to nearest
            if (hessian := sums.pop(name).mean(name)) is not None:
                hessians[name] = hessian.cpu()
    ranges, fragile = _fixed_ranges(peaks) if task.inputs.reads_text else {}, set()
    if _answers_for_each_token(task):
        in_encoder = set(encoder.modules())
        used = {name: layer for name, layer in layers.items() if name in peaks and layer in in_encoder}
        noisy = NoisyEncoder(encoder, used, gains, list(map(Reference, calibration, states)))
        if not noisy.keeps_tokens(ranges):
            log.info("Rounding would ruin a few of this model's tokens. Finding the layers that cause it")
            ranges, fragile = {}, noisy.fragile_layers()
    return Observed(gains, ranges, hessians, fragile)


def _inputs(model: nn.Module, layers: dict[str, nn.Linear], batches: list[Batch]) -> Iterator[tuple[str, LayerInput]]:
    names: dict[nn.Module, str] = {layer: name for name, layer in layers.items()}
    return ((names[given.module], given) for given in each_input(names, lambda batch: batch.run(model), batches))


def _gains(model: nn.Module, layers: dict[str, nn.Linear], batches: list[Batch]) -> dict[str, Tensor]:
    """For each input with outsized channels, the factors of [columns] to multiply it by before the rotation.

    With factors g, the output's noise grows with |x * g| * |weights / g|, which is least at g = 1 / sqrt(RMS of x).
    The weights have no say, so that queries, keys and values can share an input. No factor is over 1, since a channel
    that is small on these batches may not be on others.
    """
    squares: dict[str, Tensor] = {}
    for name, given in _inputs(model, layers, batches):
        rows = given.rows()
        squares[name] = squares.get(name, 0) + (rows.square() * token_weights(rows, HEAVIEST_TOKEN)).sum(0)
    gains = {}
    for name, square in squares.items():
        gain = (square.sqrt().mean() / square.sqrt()).clamp(max=1).sqrt()
        if square.sum() > LEAST_SAVING * (square * gain**2).sum() * (gain**-2).mean():
            gains[name] = gain
    return gains


def _answers_for_each_token(task: Task) -> bool:
    """Whether the graph has an output for each token of a text, as all but a classifier of whole texts do."""
    return task.inputs.reads_text and (isinstance(task, Tagging) or not isinstance(task, Classification))


def _fixed_ranges(peaks: dict[str, list[Tensor]]) -> dict[str, float]:
    """The range of each input whose tokens' peaks are alike enough to share one."""
    found = {name: torch.cat(parts) for name, parts in peaks.items()}
    bounds = {name: HEADROOM * float(tokens.max()) for name, tokens in found.items()}
    return {name: bound for name, bound in bounds.items() if 0 < bound <= WIDEST * found[name].median()}
