"""Chooses how each activation is rounded to bytes: a factor for each channel, then one step and zero for the tensor.

No value that the calibration data leads one to expect is clipped, since large activations carry the features.
"""

from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from hfquant.methods.smoothing import PEAK_FLOOR
from hfquant.targets.onnx.graph.qdq_plan import Activation, Plan, Product
from hfquant.targets.onnx.graph.qdq_statistics import Channels

# SmoothQuant's alpha. It is above the usual 0.5 because activations are rounded more often than weights (before and
# after each sum too), and have no GPTQ to cancel their errors.
SMOOTHING = 0.75


@dataclass(frozen=True)
class Grid:
    """byte = clamp(round(x / (factors * step)) + zero, 0, 255)"""

    factors: Tensor  # [channels]
    step: float
    zero: int


def choose_grids(plan: Plan, channels: dict[Activation, Channels]) -> dict[Activation, Grid]:
    bounds = {activation: channels[activation].expected_bounds() for activation in plan.activations}
    factors: dict[Activation, Tensor] = {}
    for family in plan.families():
        readers = [product for product in plan.products if product.input in family]
        factors |= dict.fromkeys(family, _factors(family, readers, bounds))

    lows: dict[Activation, float] = {}
    highs: dict[Activation, float] = {}
    for activation in plan.activations:
        smoothed = bounds[activation.inputs[0] if activation.is_selection else activation] / factors[activation]
        lows[activation], highs[activation] = float(smoothed.min()), min(float(smoothed.max()), activation.ceiling)
        if activation.clamp and len(terms := activation.inputs) == 2:
            # relu(a + b) is 0 for any a below -max(b), so a's bytes need not reach lower if nothing else reads them.
            for term, other in (terms, terms[::-1]):
                if len(term.value.uses()) == 1 and not term.value.is_graph_output():
                    lows[term] = max(lows[term], -highs[other])

    grids: dict[Activation, Grid] = {}
    for activation in plan.activations:
        step = (highs[activation] - lows[activation]) / 255 or 1.0
        own = Grid(factors[activation], step, round(-lows[activation] / step))
        grids[activation] = grids[activation.inputs[0]] if activation.is_selection else own
    return grids


def _factors(family: list[Activation], readers: list[Product], bounds: dict[Activation, Tensor]) -> Tensor:
    """[channels]: SmoothQuant's factors. Activations and weight rows have their own scales, so are normalised."""
    peaks = _relative_peaks(torch.stack([bounds[activation].abs().amax(0) for activation in family]))
    if any(activation.ceiling < inf for activation in family):
        return torch.ones_like(peaks)  # saturation stands in for ReLU6 only if 6 is the same byte in every channel
    weights = torch.zeros_like(peaks)
    for product in readers:
        sizes = torch.tensor(product.weight).abs_()
        groups = sizes.reshape(product.groups, len(sizes) // product.groups, sizes.shape[1], -1).amax(3)
        weights = weights.maximum(_relative_peaks(groups).flatten())
    peaks, weights = (x.clamp(min=PEAK_FLOOR * float(x.mean()) + 1e-20) for x in (peaks, weights))
    factors = peaks**SMOOTHING / weights ** (1 - SMOOTHING)
    return factors / factors.max()


def _relative_peaks(sizes: Tensor) -> Tensor:
    """[..., rows, channels] to [..., channels]: each channel's largest size, as a share of its row's largest."""
    return (sizes / sizes.amax(-1, keepdim=True).clamp(min=1e-30)).amax(-2)
