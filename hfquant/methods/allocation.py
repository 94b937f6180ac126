"""Gives each weight a format, so that the predicted divergence is least for the bytes spent.

The candidate formats form a ladder, and a *choice* is an array with each weight's rung. A weight's predicted loss on
a rung is the format's relative squared error times the weight's sensitivity, and the model's divergence is taken to
be the sum over its weights. Picking the rungs is then a multiple-choice knapsack problem, which is solved greedily.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from hfquant.checkpoint.reader import Stored
from hfquant.layers.geometry import Geometry
from hfquant.methods.base import Job

NEARBY = 3  # rungs to either side of the greedy choice for the largest weight
RATED_WEIGHTS = 1 << 18  # of a matrix, on which a method's error is measured


@dataclass(frozen=True)
class Allocator:
    """What each weight costs on each rung, in bytes and in divergence."""

    sizes: np.ndarray  # [weight, rung], in bytes of the files
    losses: np.ndarray  # [weight, rung], in the units of the task's divergence; zero for float

    def size(self, choice: np.ndarray) -> int:
        return int(self.sizes[np.arange(len(choice)), choice].sum())

    def loss(self, choice: np.ndarray) -> float:
        return float(self.losses[np.arange(len(choice)), choice].sum())

    def solve(self, max_size: float = np.inf, enough: float = 0.0) -> np.ndarray:
        """The choice with about the least loss within `max_size`, or the least size with a loss of at most `enough`.

        A greedy search comes to a very large weight, such as a word embedding, when its next rung no longer fits, or
        after it has spent bytes that the rung makes needless. So it is repeated with that weight held on nearby rungs.
        """
        first = self._climb(self.sizes.argmin(1), max_size, enough)
        largest = int(self.sizes[:, -1].argmax())
        choices = [first]
        for rung in range(max(first[largest] - NEARBY, 0), min(first[largest] + NEARBY + 1, self.sizes.shape[1] - 1)):
            start = self.sizes.argmin(1)
            start[largest] = rung
            if self.size(start) <= max_size:
                choices.append(self._climb(start, max_size, enough, held=largest))
        return min(choices, key=lambda choice: (max(self.loss(choice), enough), self.size(choice)))

    def _climb(self, choice: np.ndarray, max_size: float, enough: float, held: int | None = None) -> np.ndarray:
        """The greedy search, from `choice` upwards.

        Each step considers moving any one weight to any other rung, and makes the move that removes the most loss per
        added byte, among those that still fit. A move may skip rungs, so a poor rung does not hide a good one above it.
        The search ends when the loss is low enough or no move fits.
        """
        rows = np.arange(len(choice))
        while self.loss(choice) > enough:
            cost, gain = self.sizes - self.sizes[rows, choice, None], self.losses[rows, choice, None] - self.losses
            gain = np.minimum(gain, self.loss(choice) - enough)  # overshooting the target is not worth any bytes
            worth = np.where((gain > 0) & (cost <= max_size - self.size(choice)), gain / np.maximum(cost, 1), 0)
            worth[:, -1] *= (choice != worth.shape[1] - 1).sum() > 1  # the last rung is float, and not for all
            worth[rows == held] = 0
            if not worth.any():
                break
            weight, rung = np.unravel_index(worth.argmax(), worth.shape)
            choice[weight] = rung
        return choice

    def fit(self, limit: int, real_size: Callable[[np.ndarray], int]) -> np.ndarray:
        """The best choice whose files are within `limit` bytes, or the smallest if none is.

        `sizes` counts neither biases, norms and other plain tensors, nor the exact header. So the budget is lowered by
        the excess until the real size fits.
        """
        budget, least = float(limit), self.sizes.min(1).sum()
        while (size := real_size(choice := self.solve(budget))) > limit and self.size(choice) > least:
            budget = self.size(choice) - (size - limit)
        return choice


def relative_error(job: Job) -> float:
    """The squared error of quantizing some of the matrix's rows without GPTQ, relative to their variance."""
    rows = job.sample()[: max(8, RATED_WEIGHTS // job.weight.geometry.columns)]
    job = Job(replace(job.weight, geometry=Geometry(tuple(rows.shape), "out_in")), job.method, Stored.of(rows))
    decoded = job.matrix(job.method.encode(job, None)).decode()
    return float((decoded - rows).square().sum() / (rows - rows.mean(0)).square().sum().clamp(min=1e-30))
