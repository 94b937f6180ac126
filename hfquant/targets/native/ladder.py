"""The formats that `auto` chooses among for a checkpoint, with each one's predicted error."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from hfquant.kernels.cpu.library import supported
from hfquant.methods.allocation import Allocator, relative_error
from hfquant.methods.base import Job, Method
from hfquant.methods.calibration.error_samples import Sensitivity
from hfquant.methods.pq import ProductQuantize
from hfquant.recipes.load import built_in_recipe
from hfquant.recipes.plan import make_plan
from hfquant.recipes.schema import Recipe, build_method
from hfquant.targets.base import Target
from hfquant.targets.ladders import RecipeLadder, Rung

PQ_SHAPES = ((8, 256), (4, 256), (2, 64), (2, 256))  # blocks and centroids that decode quickly, at 1 to 4 bits a weight
# Keeping a row's largest weight costs 8 bytes, and saves about 4% of an ordinary row's error. But a coarse codebook
# shrinks a true outlier, one this many times its row's RMS, and that multiplies the whole matrix's loss.
OUTLIER_SAVES, TRUE_OUTLIER, LOST_OUTLIER_FACTOR = 0.04, 10.0, 3.0
ROUNDED_INPUTS = 1.7e-4  # the relative variance that the kernel's 7-bit activations add, under any format
SINGLE_RECIPES = ("pq-2bit", "pq-4bit", "int4", "int8-dynamic")  # the built-in recipes that a mix competes with
RATED_LAYERS = 5  # a format's error is measured on this many matrices


@cache
def ladder() -> tuple[Rung, ...]:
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


class FormatLadder(RecipeLadder):
    def __init__(self, asked: Target[Recipe]) -> None:
        super().__init__(asked, ladder())
        self.middling_rung = ladder().index(("int4", {})) + 1

    def units(self, jobs: list[Job]) -> list[list[Job]]:
        return [[job] for job in jobs]

    def costs(self, units: list[list[Job]], sensitivity: dict[str, Sensitivity] | None) -> Allocator:
        return costs([job for [job] in units], sensitivity)

    def rivals(self, limit: int) -> list[tuple[Target[Any], float]]:
        singles = map(built_in_recipe, SINGLE_RECIPES)
        targets = [self.following((single.method, single.options), single.rules) for single in singles]
        fitting = (target for target in targets if target.planned().weight_bytes <= limit)
        return [(target, self.allocator.loss(self._choice_of(target.recipe))) for target in fitting]

    def _choice_of(self, recipe: Recipe) -> np.ndarray:
        """The rungs that another recipe amounts to. A format that is not on the ladder counts as float."""
        rungs = {build_method(*rung).format(): number for number, rung in enumerate(ladder())}
        formats = {job.weight.name: job.encoding.format for job in make_plan(self.asked.weights, recipe).jobs}
        numbers = {name: rungs[format] for name, format in formats.items() if format in rungs}
        return np.array([numbers.get(job.weight.name, len(ladder())) for job in self.plan.jobs])


def costs(jobs: list[Job], sensitivity: dict[str, Sensitivity] | None) -> Allocator:
    """What each weight costs on each rung. Without sensitivities, no weight is read and all losses are zero."""
    methods = [build_method(*rung) for rung in ladder()]
    options = [[replace(job, method=method.for_weight(job.weight)) for method in methods] for job in jobs]
    sizes = np.array([[*map(_file_bytes, row), row[0].stored.nbytes] for row in options])
    losses = np.zeros(sizes.shape)
    if sensitivity is not None:
        rates = _error_rates(jobs, methods)
        for i, job in enumerate(jobs):
            own = sensitivity[job.weight.name]
            factors = np.array([own.to(method) for method in methods]) * _outlier_factors(job, methods)
            losses[i, :-1] = rates * factors + ROUNDED_INPUTS * own.rounded_inputs
    return Allocator(sizes, losses)


def _file_bytes(job: Job) -> int:
    """The weight's bytes, plus an estimate of its parts' entries in the safetensors header."""
    return job.encoding.nbytes + len(job.encoding.layout) * (len(job.weight.name) + 80)


def _outlier_factors(job: Job, methods: list[Method]) -> np.ndarray:
    """For each rung, what keeping or dropping each row's largest weight multiplies the loss by."""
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
        name: np.median([relative_error(replace(job, method=method.for_weight(job.weight))) for job in rated])
        for name, method in {repr(method): method for method in bare}.items()
    }
    rates = np.array([errors[repr(method)] for method in bare])
    # Centroids are means, so they also shrink the weights by this share.
    # The error counts against the signal that is left.
    return rates / np.maximum(1 - rates, 0.1) ** 2
