"""A task metric in a form that can be resampled, and the confidence intervals that resampling gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import TypeVar

import torch
from torch import Tensor

RESAMPLES = 1000
TAILS = (0.025, 0.975)  # a 95% interval
FEW = 5  # if fewer samples than this differ, the bootstrap's interval is too narrow

Label = TypeVar("Label")


def mean(rows: Tensor) -> float:
    return float(rows.mean())


def ratio_of_sums(rows: Tensor) -> float:
    """Divides the sum of column 0 by that of column 1, such as all clips' word errors by all their words."""
    count, total = rows.sum(0).tolist()
    return count / max(1, total)


@dataclass(frozen=True)
class Score:
    """A metric as a `statistic` of `rows`, which are [samples, k]: one for each independent sample, such as a query.

    Two models scored on the same data have their rows in the same order, which is what pairs them.
    `guess` draws the value that a model with no skill gets on this data, such as these answers against shuffled labels.
    """

    rows: Tensor
    statistic: Callable[[Tensor], float] = mean
    guess: Callable[[Random], float] | None = None
    misnumbered: str = ""  # the evidence, if the data seems to number its classes in another order than the model

    @classmethod
    def of(
        cls,
        rows: Tensor | Sequence[float] | Sequence[Sequence[float]],
        statistic: Callable[[Tensor], float] = mean,
        guess: Callable[[Random], float] | None = None,
    ) -> "Score":
        table = torch.as_tensor(rows, dtype=torch.float64, device="cpu")
        return cls(table.reshape(len(table), -1), statistic, guess)

    @property
    def value(self) -> float:
        return self.statistic(self.rows)

    def resampled(self) -> Tensor:
        """Returns the metric on RESAMPLES bootstrap draws. The draws are seeded, so two models' values are paired."""
        generator, count = torch.Generator().manual_seed(0), len(self.rows)
        draws = (torch.randint(count, (count,), generator=generator, device="cpu") for _ in range(RESAMPLES))
        return torch.tensor([self.statistic(self.rows[draw]) for draw in draws], dtype=torch.float64, device="cpu")


def shuffled(labels: Sequence[Label], random: Random) -> list[Label]:
    """Returns the labels in a random order in which none keeps its place, so that even two samples are mixed."""
    order = random.sample(range(len(labels)), len(labels))
    successor = dict(zip(order, order[1:] + order[:1], strict=True))
    return [labels[successor[place]] for place in range(len(labels))]


def interval(value: float, resampled: Tensor, varying: Tensor, unit: float = 1) -> tuple[float, float]:
    """Returns the percentile bootstrap's 95% interval. `varying` is [samples]: True for those that cause spread.

    If none of 20 answers changes, every resample says that nothing does. Yet up to 3 in 20 may, at 95% confidence (the
    rule of three). So when few vary, the interval spans at least that share of the metric's `unit` on each side.
    """
    low, high = resampled.nanquantile(resampled.new_tensor(TAILS)).nan_to_num(value).tolist()
    unseen = unit * min(1, 3 / len(varying)) if varying.sum() < FEW else 0
    return min(low, value - unseen), max(high, value + unseen)
