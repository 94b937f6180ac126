"""A task's metrics for two models on the same samples, with 95% confidence intervals."""

import math

import torch

from hfquant.recipes.figures import METRICS, drop
from hfquant.tasks.metrics.scores import Score, interval

Pair = tuple[float, float]


def paired_metrics(before: dict[str, Score], after: dict[str, Score]) -> dict[str, Pair]:
    """The source's value and the quantized model's, for each metric that is defined for both and has sound labels."""
    names = (name for name in after if name in METRICS and name in before and not before[name].misnumbered)
    pairs = {name: (before[name].value, after[name].value) for name in names}
    return {name: pair for name, pair in pairs.items() if all(map(math.isfinite, pair))}


def paired_intervals(before: dict[str, Score], after: dict[str, Score]) -> dict[str, Pair]:
    """Returns the 95% bootstrap interval of each metric, and of its drop from the source's.

    Both models are scored on the same resamples, so how hard a sample is cancels out of the drop.
    """
    found = {}
    for name, (was, now) in paired_metrics(before, after).items():
        figure, rows = METRICS[name], after[name].rows
        values = before[name].resampled(), after[name].resampled()
        low, high = interval(now, values[1], (rows != rows.median(0).values).any(1), figure.scale)
        found[name] = max(low, figure.low), min(high, figure.high)
        drops = torch.tensor([drop(name, *pair) for pair in torch.stack(values, 1).tolist()], dtype=torch.float64)
        found[f"{name}_drop"] = interval(drop(name, was, now), drops, (rows != before[name].rows).any(1))
    return found
