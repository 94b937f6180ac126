"""Gives each weight a format, so that the predicted divergence is least for the bytes spent.

The candidate formats form a ladder, and a *choice* is an array with each weight's rung. A weight's predicted loss on
a rung is the format's relative squared error times the weight's sensitivity, and the model's divergence is taken to
be the sum over its weights. Picking the rungs is then a multiple-choice knapsack problem, which is solved greedily.
"""

import glob
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from hfquant.checkpoint.reader import Stored
from hfquant.formats import Matrix
from hfquant.kernels.cpu.library import supported
from hfquant.layers.geometry import Geometry
from hfquant.methods.base import Job, Method
from hfquant.methods.calibration.sensitivity import Sensitivity
from hfquant.methods.pq import ProductQuantize
from hfquant.recipes.plan import Plan
from hfquant.recipes.schema import Recipe, build_method

PQ_SHAPES = ((8, 256), (4, 256), (2, 64), (2, 256))  # blocks and centroids that decode quickly, at 1 to 4 bits a weight
# Keeping a row's largest weight costs 8 bytes, and saves about 4% of an ordinary row's error. But a coarse codebook
# shrinks a true outlier, one this many times its row's RMS, and that multiplies the whole matrix's loss.
OUTLIER_SAVES, TRUE_OUTLIER, LOST_OUTLIER_FACTOR = 0.04, 10.0, 3.0
ROUNDED_INPUTS = 1.7e-4  # the relative variance that the kernel's 7-bit activations add, under any format
NEARBY = 3  # rungs to either side of the greedy choice for the largest weight
RATED_LAYERS, RATED_WEIGHTS = 5, 1 << 18  # a format's error is measured on this many matrices, and weights of each


@cache
def ladder() -> tuple[tuple[str, dict[str, Any]], ...]:
    """Each rung's method and options, about from the smallest up. After the last comes float."""
    has_trellis = bool(supported())  # its encoder is in C
    return (
        *(("pq", {"block": d, "centroids": k, "outliers": outliers}) for d, k in PQ_SHAPES for outliers in (0, 1)),
        *(("trellis", {"bits": bits}) for bits in (2, 3, 4) if has_trellis),
        ("int4", {}),
        ("trellis", {"bits": 5}) if has_trellis else ("pq", {"block": 1, "centroids": 32, "outliers": 0}),
        ("pq", {"block": 1, "centroids": 64, "outliers": 0}),
        ("int8", {}),
    )


def five_bit_rung() -> int:
    return ladder().index(("int4", {})) + 1


@dataclass(frozen=True)
class Allocator:
    """What each weight costs on each rung, in bytes and in divergence."""

    jobs: list[Job]
    sizes: np.ndarray  # [weight, rung], in bytes of the checkpoint
    losses: np.ndarray  # [weight, rung], in the units of the task's divergence; zero for float

    @classmethod
    def of(cls, jobs: list[Job], sensitivity: dict[str, Sensitivity] | None) -> "Allocator":
        """Without sensitivities all losses are zero and no weight is read. That is enough to find the least size."""
        methods = [build_method(*rung) for rung in ladder()]
        options = [[replace(job, method=method.for_weight(job.weight)) for method in methods] for job in jobs]
        sizes = np.array([[*map(_file_bytes, row), row[0].stored.nbytes] for row in options])
        losses = np.zeros(sizes.shape)
        if sensitivity is not None:
            rates = _error_rates(jobs, methods)
            for i, job in enumerate(jobs):
                own = sensitivity[job.weight.name]
                factors = np.array([own.with_gptq if method.observes else own.rounded for method in methods])
                factors *= _outlier_factors(job, methods)
                losses[i, :-1] = rates * factors + ROUNDED_INPUTS * own.rounded_inputs
        return cls(jobs, sizes, losses)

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
        rows = np.arange(len(self.jobs))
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
        """The best choice whose files are within `limit` bytes, as the smallest choice's must be.

        `sizes` counts neither biases, norms and other plain tensors, nor the exact header. So the budget is lowered by
        the excess until the real size fits.
        """
        budget = float(limit)
        while (size := real_size(choice := self.solve(budget))) > limit:
            budget = self.size(choice) - (size - limit)
        return choice

    def choice_of(self, plan: Plan) -> np.ndarray:
        """The rungs that another recipe's plan amounts to. A format that is not on the ladder counts as float."""
        rungs = {build_method(*rung).format(): number for number, rung in enumerate(ladder())}
        as_float = len(ladder())
        planned = {job.weight.name: rungs.get(job.encoding.format, as_float) for job in plan.jobs}
        return np.array([planned.get(job.weight.name, as_float) for job in self.jobs])

    def recipe(self, choice: np.ndarray, asked: Recipe) -> Recipe:
        """An ordinary recipe that reproduces a choice with no search: a rule for each rung, naming its weights."""
        rules: list[dict[str, object]] = []
        for rung in sorted(set(choice.tolist())):
            names = [f"^{glob.escape(self.jobs[i].weight.name)}" for i in np.flatnonzero(choice == rung)]
            is_float = rung == len(ladder())
            action = {"skip": True} if is_float else dict(zip(("method", "options"), ladder()[rung], strict=True))
            rules.append({"name": names, **action})
        skips = [rule for rule in asked.rules if rule.skip]
        changes = {"method": "int8", "options": {}, "search": False, "rules": [*rules, *skips]}
        return Recipe.model_validate(dict(asked) | changes)


def _file_bytes(job: Job) -> int:
    """The weight's bytes, plus an estimate of its parts' entries in the safetensors header."""
    return job.encoding.nbytes + len(job.encoding.layout) * (len(job.weight.name) + 80)


def _outlier_factors(job: Job, methods: list[Method]) -> np.ndarray:
    """[rung]: what keeping or dropping each row's largest weight multiplies the loss by."""
    peaks = (rows.abs().amax(1) > TRUE_OUTLIER * rows.square().mean(1).sqrt() for rows in job.chunks())
    # An outlier in a table touches only its own token, where one in a product touches them all.
    has_outlier = "embedding" not in job.weight.kinds and any(rows.any() for rows in peaks)
    without = LOST_OUTLIER_FACTOR if has_outlier else 1.0
    factors = np.ones(len(methods))
    for rung, method in enumerate(methods):
        if isinstance(method, ProductQuantize) and method.block > 1:
            factors[rung] = 1 - OUTLIER_SAVES if method.outliers else without
    return factors


def _error_rates(jobs: list[Job], methods: list[Method]) -> np.ndarray:
    """[rung]: each method's relative squared error, with no outliers kept.

    Rotated weights are nearly Gaussian, so the error is much the same in every matrix. It is taken as the median over a
    few of them, spread over the sizes but leaving out the smallest quarter.
    """
    rated = sorted(jobs, key=lambda job: job.stored.nbytes)[len(jobs) // 4 :]
    rated = rated[:: -(-len(rated) // RATED_LAYERS)]
    bare = [one.model_copy(update={"outliers": 0}) if isinstance(one, ProductQuantize) else one for one in methods]
    errors = {
        name: np.median([_relative_error(replace(job, method=method.for_weight(job.weight))) for job in rated])
        for name, method in {repr(method): method for method in bare}.items()
    }
    rates = np.array([errors[repr(method)] for method in bare])
    # Centroids are means, so they also shrink the weights by this share.
    # The error counts against the signal that is left.
    return rates / np.maximum(1 - rates, 0.1) ** 2


def _relative_error(job: Job) -> float:
    """The squared error of quantizing some of the matrix's rows without GPTQ, relative to their variance."""
    rows = job.sample()[: max(8, RATED_WEIGHTS // job.weight.geometry.columns)]
    job = Job(replace(job.weight, geometry=Geometry(tuple(rows.shape), "out_in")), job.method, Stored.of(rows))
    decoded = Matrix(job.encoding.format, len(rows), rows.shape[1], job.method.encode(job, None)).decode()
    return float((decoded - rows).square().sum() / (rows - rows.mean(0)).square().sum().clamp(min=1e-30))
