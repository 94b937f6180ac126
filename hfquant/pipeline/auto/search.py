"""`--recipe auto`: allocate formats by measured sensitivity, build the result, and confirm it on held-out data.

The allocator only predicts. So every candidate is built as a real checkpoint (a *trial*) and measured, and a built-in
recipe that is predicted to come close to the mix gets a trial too.
"""

import math
import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from hfquant.common.progress import log
from hfquant.errors import InputError
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.calibration.sensitivity import measure_sensitivity
from hfquant.pipeline.auto.allocation import FIVE_BITS, Allocator
from hfquant.pipeline.build import Build
from hfquant.recipes.load import load_recipe
from hfquant.recipes.plan import make_plan
from hfquant.recipes.requirements import FIDELITY_FIGURES, TASK_METRICS, Requirement
from hfquant.recipes.schema import Recipe
from hfquant.report.results import Report

SINGLE_RECIPES = ("pq-2bit", "pq-4bit", "int4", "int8-dynamic")  # the built-in recipes that the mix competes with
DIVERGENCES = ("kl", "cosine", "correlation")  # the figures that the allocator predicts
SEARCH_TOKENS = 8192  # the most calibration data to measure sensitivity on
MARGIN = 0.9  # aim at this share of the divergence that a requirement allows, since the user's data will differ
CLOSE_ENOUGH = 0.7  # once a passing model uses this share of the allowance, another trial would save few bytes
RIVAL = 1.3  # a built-in recipe is tried too if its predicted divergence is within this factor of the mix's
TRIALS = 4  # the most mixes to try for a fidelity goal, before the last resort


@dataclass(frozen=True)
class Trial:
    """A candidate recipe, built into a scratch folder and measured on the evaluation data."""

    build: Build
    folder: Path
    report: Report
    figures: dict[str, float]

    @property
    def divergence(self) -> float:
        name = next(name for name in DIVERGENCES if name in self.figures)
        return _shortfall(name, self.figures[name])


@dataclass
class Search:
    """Stands in for the `Build` of a recipe that searches. A size limit, if there is one, leads the search."""

    build: Build

    def __post_init__(self) -> None:
        self.source, self.asked = self.build.source, self.build.recipe
        requirements = [Requirement.parse(text) for text in self.asked.require]
        self.goals = [goal for goal in requirements if goal.figure in (*FIDELITY_FIGURES, *TASK_METRICS)]
        limits = [goal for goal in requirements if goal.figure == "megabytes" and goal.comparison[0] == "<"]
        self.max_size = min((round(goal.bound * 1e6) - (goal.comparison == "<") for goal in limits), default=None)
        self.trials: dict[str, Trial] = {}

    def check(self) -> int:
        """Raises what can be known without the weights, and returns the disk space to allow for the trials."""
        if self.max_size is None and not self.goals:
            raise InputError(
                "Recipe auto needs a goal: --max-size 90MB, or a fidelity such as --require 'cosine>=0.99'."
            )
        self.source.require_calibration(self.asked.name)
        if self.source.evaluation_samples is None:
            raise InputError("Recipe auto confirms its choice on data that it did not search on. Give --eval-data.")
        size, outline = self.build.check(), self.source.outline()
        sizes = Allocator.of(make_plan(outline, self.asked).jobs, None)
        least = self.size(sizes.recipe(sizes.solve(), self.asked), outline)
        if self.max_size is not None and least > self.max_size:
            raise InputError(
                f"No mix of formats is that small. The nearest is --max-size {math.ceil(least / 1e4) / 100:g}MB."
            )
        return (TRIALS + 1) * size

    def size(self, recipe: Recipe, float_weights: FloatWeights | None = None) -> int:
        """The exact bytes of the weight files that a recipe would write."""
        return make_plan(float_weights or self.source.float_weights, recipe).nbytes + self.source.module_bytes

    @cached_property
    def allocator(self) -> Allocator:
        jobs = make_plan(self.source.float_weights, self.asked).jobs
        tokens = min(SEARCH_TOKENS, self.asked.calibration_tokens or SEARCH_TOKENS)
        return Allocator.of(jobs, measure_sensitivity(jobs, self.source.calibration(tokens, self.asked.sampled_text)))

    def run(self, folder: Path) -> Report:
        self.scratch = folder.parent
        best = self.smallest_that_meets_goals() if self.max_size is None else self.best_that_fits(self.max_size)
        for path in best.folder.iterdir():
            shutil.move(path, folder)
        best.report.asked = self.asked.resolved() | {"require": self.asked.require}
        return best.build.finish(best.report, folder)

    def best_that_fits(self, limit: int) -> Trial:
        """The most faithful trial within `limit` bytes."""
        allocator, budget = self.allocator, float(limit)
        # The allocator counts neither biases, norms and other plain tensors, nor the exact header. So its budget is
        # lowered by the excess until the real size fits.
        while True:
            choice = allocator.solve(budget)
            if (size := self.size(recipe := allocator.recipe(choice, self.asked))) <= limit:
                break
            budget = allocator.size(choice) - (size - limit)
        rivals = [single for single, loss in self.singles(limit) if loss < RIVAL * allocator.loss(choice)]
        return min(map(self.attempt, [recipe, *rivals]), key=lambda trial: trial.divergence)

    def smallest_that_meets_goals(self) -> Trial:
        """The smallest trial that meets every fidelity goal, or the most faithful mix if none does.

        `aim` is the predicted divergence that the allocator is asked for. Each trial shows what share of the goals'
        allowance that really uses, and the aim is rescaled to bring the share to `MARGIN`. If that leaves the bracket
        between the predictions known to pass and to fail, the bracket is bisected on a log scale.
        """
        allocator, met = self.allocator, []
        direct = [_shortfall(goal.figure, goal.bound) for goal in self.goals if goal.figure in DIVERGENCES]
        aim = MARGIN * min(direct) if direct else allocator.loss(np.full(len(allocator.jobs), FIVE_BITS))
        too_much, too_little = math.inf, 0.0  # the least prediction that has failed, and the greatest that has passed
        for number in range(TRIALS + 1):
            aim = 0.0 if number == TRIALS else aim  # a last resort: the most faithful there is
            choice = allocator.solve(enough=aim)
            trial, predicted = self.attempt(allocator.recipe(choice, self.asked)), allocator.loss(choice)
            used = max(_used(goal, trial.figures) for goal in self.goals)
            if self.meets(trial):
                met.append((trial, predicted))
                too_little = max(too_little, predicted)
            else:
                too_much = min(too_much, predicted)
            if met and (CLOSE_ENOUGH <= used <= 1 or number >= TRIALS - 1):
                break
            aim = predicted * MARGIN / max(used, 0.05)
            if not too_little < aim < too_much:
                aim = math.sqrt(max(too_little, too_much / 16) * min(too_much, 16 * too_little or too_much))
        if not met:
            return trial
        best, predicted = min(met, key=lambda pair: pair[0].report.weight_bytes)
        rivals = (
            self.attempt(single)
            for single, loss in self.singles(best.report.weight_bytes - 1)
            if loss < RIVAL * predicted / CLOSE_ENOUGH
        )
        return next(filter(self.meets, rivals), best)

    def meets(self, trial: Trial) -> bool:
        return all(goal.figure in trial.figures and goal.holds(trial.figures[goal.figure]) for goal in self.goals)

    def singles(self, limit: int) -> list[tuple[Recipe, float]]:
        """The built-in recipes within a size, with the divergence predicted for each."""
        found = []
        for single in map(load_recipe, SINGLE_RECIPES):
            rules = [*single.rules, *(rule for rule in self.asked.rules if rule.skip)]
            changes = {"method": single.method, "options": single.options, "rules": rules, "search": False}
            if self.size(recipe := self.asked.model_copy(update=changes)) <= limit:
                choice = self.allocator.choice_of(make_plan(self.source.float_weights, recipe))
                found.append((recipe, self.allocator.loss(choice)))
        return found

    def attempt(self, recipe: Recipe) -> Trial:
        """Builds and measures a recipe, unless it has been tried already."""
        if (key := recipe.model_dump_json()) not in self.trials:
            build, folder = replace(self.build, recipe=recipe), self.scratch / f"trial-{len(self.trials)}"
            folder.mkdir()
            report = build.write(folder)
            figures = self.source.bench.quality(self.source.load(folder))
            shown = ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
            log.info("Tried %.1f MB: %s", report.weight_bytes / 1e6, shown)
            self.trials[key] = Trial(build, folder, report, figures)
        return self.trials[key]


def _shortfall(figure: str, value: float) -> float:
    """How far a fidelity figure is from perfect, on a scale that grows in step with the squared error."""
    distance = {"kl": value, "perplexity_ratio": value - 1}.get(figure, 1 - value)
    return max(distance, 0) ** (2 if figure == "agreement" else 1)


def _used(goal: Requirement, figures: dict[str, float]) -> float:
    """The share of a requirement's allowed shortfall that a model uses: above 1, it fails.

    A task's own metric, such as accuracy, is not proportional to the error. It gives a fixed share for passing and
    another for failing, which moves the aim by a factor of two to three.
    """
    if goal.figure not in FIDELITY_FIGURES or goal.figure not in figures:
        return 0.4 if goal.holds(figures.get(goal.figure, math.nan)) else 2.5
    return _shortfall(goal.figure, figures[goal.figure]) / max(_shortfall(goal.figure, goal.bound), 1e-12)
