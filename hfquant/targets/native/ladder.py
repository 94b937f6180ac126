"""The formats that `auto` chooses among for a checkpoint, with each one's predicted error."""

import glob
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from hfquant.checkpoint.reader import Stored
from hfquant.formats import Matrix
from hfquant.kernels.cpu.library import supported
from hfquant.layers.geometry import Geometry
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.allocation import Allocator
from hfquant.methods.base import Job, Method
from hfquant.methods.calibration.sensitivity import Sensitivity, measure_sensitivity
from hfquant.methods.pq import ProductQuantize
from hfquant.recipes.load import built_in_recipe
from hfquant.recipes.plan import Plan, make_plan
from hfquant.recipes.schema import Recipe, build_method
from hfquant.targets.base import Ladder, Target
from hfquant.tasks.language.causal import CausalLanguage
from hfquant.workbench.source_model import SourceModel

PQ_SHAPES = ((8, 256), (4, 256), (2, 64), (2, 256))  # blocks and centroids that decode quickly, at 1 to 4 bits a weight
# Keeping a row's largest weight costs 8 bytes, and saves about 4% of an ordinary row's error. But a coarse codebook
# shrinks a true outlier, one this many times its row's RMS, and that multiplies the whole matrix's loss.
OUTLIER_SAVES, TRUE_OUTLIER, LOST_OUTLIER_FACTOR = 0.04, 10.0, 3.0
ROUNDED_INPUTS = 1.7e-4  # the relative variance that the kernel's 7-bit activations add, under any format
SINGLE_RECIPES = ("pq-2bit", "pq-4bit", "int4", "int8-dynamic")  # the built-in recipes that a mix competes with
SEARCH_TOKENS = 8192  # the most calibration data to measure sensitivity on
CAUSAL_SEARCH_TOKENS = 4096  # a language model needs less, since each of its tokens is a prediction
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


class FormatLadder(Ladder):
    def __init__(self, source: SourceModel, asked: Recipe, writer: Callable[[Recipe], Target[Recipe]]) -> None:
        self.source, self.asked, self.writer = source, asked, writer
        self.middling_rung = ladder().index(("int4", {})) + 1

    def smallest_bytes(self) -> int:
        outline = self.source.outline()
        sizes = costs(make_plan(outline, self.asked).jobs, None)
        return self._bytes_of(self._recipe(sizes.jobs, sizes.solve()), outline)

    @cached_property
    def allocator(self) -> Allocator:
        plan = make_plan(self.source.float_weights, self.asked)
        most = CAUSAL_SEARCH_TOKENS if isinstance(self.source.task, CausalLanguage) else SEARCH_TOKENS
        tokens = min(most, self.asked.calibration_tokens or most)
        plan.effort.announce_search([job.weight for job in plan.jobs], plan.calibration_tokens, tokens)
        calibration = self.source.calibration(tokens, self.asked.sampled_text)
        return costs(plan.jobs, measure_sensitivity(plan.jobs, calibration))

    def nbytes(self, choice: np.ndarray) -> int:
        return self._bytes_of(self._recipe(self.allocator.jobs, choice), self.source.float_weights)

    def target(self, choice: np.ndarray) -> Target[Recipe]:
        return self.writer(self._recipe(self.allocator.jobs, choice))

    def rivals(self, limit: int) -> list[tuple[Target[Any], float]]:
        found, weights = [], self.source.float_weights
        for single in map(built_in_recipe, SINGLE_RECIPES):
            rules = [*single.rules, *(rule for rule in self.asked.rules if rule.skip)]
            changes = {"method": single.method, "options": single.options, "rules": rules, "search": False}
            if self._bytes_of(recipe := self.asked.model_copy(update=changes), weights) <= limit:
                found.append((self.writer(recipe), self.allocator.loss(self._choice_of(make_plan(weights, recipe)))))
        return found

    def _bytes_of(self, recipe: Recipe, weights: FloatWeights) -> int:
        return make_plan(weights, recipe).nbytes + self.source.module_bytes

    def _choice_of(self, plan: Plan) -> np.ndarray:
        """The rungs that another recipe's plan amounts to. A format that is not on the ladder counts as float."""
        rungs = {build_method(*rung).format(): number for number, rung in enumerate(ladder())}
        as_float = len(ladder())
        planned = {job.weight.name: rungs.get(job.encoding.format, as_float) for job in plan.jobs}
        return np.array([planned.get(job.weight.name, as_float) for job in self.allocator.jobs])

    def _recipe(self, jobs: list[Job], choice: np.ndarray) -> Recipe:
        """An ordinary recipe that reproduces a choice with no search: a rule for each rung, naming its weights."""
        rules: list[dict[str, object]] = []
        for rung in sorted(set(choice.tolist())):
            names = [f"^{glob.escape(jobs[i].weight.name)}" for i in np.flatnonzero(choice == rung)]
            is_float = rung == len(ladder())
            action = {"skip": True} if is_float else dict(zip(("method", "options"), ladder()[rung], strict=True))
            rules.append({"name": names, **action})
        skips = [rule for rule in self.asked.rules if rule.skip]
        changes = {"method": "int8", "options": {}, "search": False, "rules": [*rules, *skips]}
        return Recipe.model_validate(dict(self.asked) | changes)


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
            factors = np.array([own.with_gptq if method.observes else own.rounded for method in methods])
            factors *= _outlier_factors(job, methods)
            losses[i, :-1] = rates * factors + ROUNDED_INPUTS * own.rounded_inputs
    return Allocator(jobs, sizes, losses)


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
