"""Chooses the range that an activation's 256 levels cover. A narrower one has finer steps, but clips more values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Clipping = Literal["none", "avg", "n_std", "gauss", "laplace", "percentile", "histogram"]
Range = tuple[float, float]

# ACIQ (Banner et al., 2019): the best 8-bit clipping point, for (signed, non-negative) values. GAUSS is in standard
# deviations, and LAPLACE in mean absolute deviations.
GAUSS, LAPLACE = (3.92, 4.2), (9.89, 11.16)
SHRINK_STEPS = 64  # candidates for each end of the range, from 100% down to 1% of the extreme


@dataclass(frozen=True)
class Distribution:
    """A summary of a tensor's values that is enough for every clipping strategy."""

    low: float
    high: float
    mean: float
    std: float
    deviation: float  # the mean of |x - mean|
    mean_low: float  # the mean of each sample's least value
    mean_high: float
    counts: list[int]  # a histogram, in equal bins from low to high

    @property
    def histogram(self) -> tuple[Tensor, Tensor]:
        """Each bin's centre, and its share of the values."""
        counts = torch.tensor(self.counts, dtype=torch.float64)
        width = (self.high - self.low) / len(counts)
        centres = self.low + (torch.arange(len(counts), dtype=torch.float64) + 0.5) * width
        return centres, counts / counts.sum().clamp(min=1)

    def squared_error(self, low: Tensor, high: Tensor, steps: int = 255) -> Tensor:
        """Returns each range's mean squared error: distance^2 for clipped values, and step^2 / 12 for the others."""
        centres, shares = self.histogram
        beyond = (low[..., None] - centres).clamp(min=0) + (centres - high[..., None]).clamp(min=0)
        return torch.where(beyond > 0, beyond.square(), ((high - low)[..., None] / steps).square() / 12) @ shares


def _aciq(values: Distribution, spread: float, multiples: Range) -> Range:
    if values.low >= 0:  # the second term keeps the range above a mean that is far from zero
        return 0, max(multiples[1] * spread, values.mean + spread)
    return values.mean - multiples[0] * spread, values.mean + multiples[0] * spread


def _percentile(values: Distribution, percentile: float) -> Range:
    centres, shares = values.histogram
    magnitudes, order = centres.abs().sort()
    reached = int(torch.searchsorted(shares[order].cumsum(0), percentile / 100 - 1e-12).clamp(max=len(order) - 1))
    bound = float(magnitudes[reached]) + (values.high - values.low) / len(order) / 2
    return -bound, bound


def least_error(values: Distribution, steps: int = 255) -> Range:
    """Returns the range with the least squared error over the histogram, by coordinate descent on its two ends."""
    shrinks = torch.logspace(0, -2, SHRINK_STEPS, dtype=torch.float64)
    low, high = torch.tensor([min(values.low, 0), max(values.high, 0)], dtype=torch.float64)
    lows, highs = low * shrinks, high * shrinks
    for _ in range(2):
        high = highs[values.squared_error(low.expand_as(highs), highs, steps).argmin()]
        low = lows[values.squared_error(lows, high.expand_as(lows), steps).argmin()]
    return float(low), float(high)


def clip(values: Distribution, strategy: Clipping, stds: float, percentile: float) -> Range:
    """Returns the strategy's range, cut to the values seen and widened to hold zero, which padding and ReLU need."""
    strategies: dict[Clipping, Callable[[], Range]] = {
        "none": lambda: (values.low, values.high),
        "avg": lambda: (values.mean_low, values.mean_high),
        "n_std": lambda: (values.mean - stds * values.std, values.mean + stds * values.std),
        "gauss": lambda: _aciq(values, values.std, GAUSS),
        "laplace": lambda: _aciq(values, values.deviation, LAPLACE),
        "percentile": lambda: _percentile(values, percentile),
        "histogram": lambda: least_error(values),
    }
    low, high = strategies[strategy]()
    return min(max(low, values.low), 0), max(min(high, values.high), 0)
