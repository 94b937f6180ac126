"""`--recipe auto`: allocate formats by measured sensitivity, build the result, and confirm it on held-out data.

The allocator only predicts. So every candidate is built as a real checkpoint (a *trial*) and measured, and a built-in
recipe that is predicted to come close to the mix gets a trial too.
"""

import math
import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from hfquant.common.progress import log
from hfquant.errors import InputError
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.calibration.sensitivity import measure_sensitivity
from hfquant.pipeline.auto.allocation import Allocator, five_bit_rung
from hfquant.pipeline.auto.goals import CLOSE_ENOUGH, DIVERGENCES, TRIALS, Goals, shortfall
from hfquant.pipeline.build import Build
from hfquant.recipes.figures import PART_FIDELITY
from hfquant.recipes.load import load_recipe
from hfquant.recipes.plan import make_plan
from hfquant.recipes.schema import Recipe
from hfquant.report.results import Report
from hfquant.tasks.language.causal import CausalLanguage

SINGLE_RECIPES = ("pq-2bit", "pq-4bit", "int4", "int8-dynamic")  # the built-in recipes that the mix competes with
SEARCH_TOKENS = 8192  # the most calibration data to measure sensitivity on
CAUSAL_SEARCH_TOKENS = 4096  # a language model needs less, since each of its tokens is a prediction
RIVAL = 1.3  # a built-in recipe is tried too if its predicted divergence is within this factor of the mix's


@dataclass(frozen=True)
class Trial:
    """A candidate recipe, built into a scratch folder and measured on the evaluation data."""

    build: Build
    folder: Path
    report: Report

    @cached_property
    def figures(self) -> dict[str, float]:
        source, aims_at = self.build.source, self.build.recipe.required_figures
        figures = source.bench.quality(source.load(self.folder), not aims_at.isdisjoint(PART_FIDELITY))
        worth_showing = (name for name in figures if name in aims_at or name not in PART_FIDELITY)
        shown = ", ".join(f"{name} {figures[name]:.4g}" for name in worth_showing)
        log.info("Tried %.1f MB: %s", self.nbytes / 1e6, shown)
        return figures

    @property
    def nbytes(self) -> int:
        return self.report.weight_bytes

    @property
    def divergence(self) -> float:
        name = next(name for name in DIVERGENCES if name in self.figures)
        return shortfall(name, self.figures[name])


@dataclass
class Search:
    """Stands in for the `Build` of a recipe that searches. A size limit, if there is one, leads the search."""

    build: Build

    def __post_init__(self) -> None:
        self.source, self.asked = self.build.source, self.build.recipe
        self.goals = Goals.of(self.asked.require)
        self.max_size = self.goals.max_size
        self.trials: dict[str, Trial] = {}

    def check(self) -> int:
        """Raises what can be known without the weights, and returns the disk space to allow for the trials."""
        if self.max_size is None and not self.goals.fidelity:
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
        plan = make_plan(self.source.float_weights, self.asked)
        most = CAUSAL_SEARCH_TOKENS if isinstance(self.source.task, CausalLanguage) else SEARCH_TOKENS
        tokens = min(most, self.asked.calibration_tokens or most)
        plan.effort.announce_search([job.weight for job in plan.jobs], plan.calibration_tokens, tokens)
        calibration = self.source.calibration(tokens, self.asked.sampled_text)
        return Allocator.of(plan.jobs, measure_sensitivity(plan.jobs, calibration))

    def run(self, folder: Path) -> Report:
        self.scratch = folder.parent
        best = self.smallest_that_meets_goals() if self.max_size is None else self.best_that_fits(self.max_size)
        for path in best.folder.iterdir():
            shutil.move(path, folder)
        best.report.asked = self.asked.resolved() | {"require": self.asked.require}
        return best.build.finish(best.report, folder)

    def best_that_fits(self, limit: int) -> Trial:
        """The most faithful trial within `limit` bytes."""
        allocator = self.allocator
        choice = allocator.fit(limit, lambda choice: self.size(allocator.recipe(choice, self.asked)))
        recipe = allocator.recipe(choice, self.asked)
        rivals = [single for single, loss in self.singles(limit) if loss < RIVAL * allocator.loss(choice)]
        if not rivals and self.build.benchmark:  # there is nothing to choose, and `finish` measures it
            return self.attempt(recipe)
        return min(map(self.attempt, [recipe, *rivals]), key=lambda trial: trial.divergence)

    def smallest_that_meets_goals(self) -> Trial:
        """The smallest trial that meets every fidelity goal, or the most faithful mix if none does."""
        best, predicted = self.goals.smallest_passing(
            self.allocator, lambda choice: self.attempt(self.allocator.recipe(choice, self.asked)), five_bit_rung()
        )
        if not self.goals.met_by(best):
            return best
        rivals = (
            self.attempt(single)
            for single, loss in self.singles(best.nbytes - 1)
            if loss < RIVAL * predicted / CLOSE_ENOUGH
        )
        return next(filter(self.goals.met_by, rivals), best)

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
        """Builds a recipe, unless it has been tried already."""
        if (key := recipe.model_dump_json()) not in self.trials:
            build, folder = replace(self.build, recipe=recipe), self.scratch / f"trial-{len(self.trials)}"
            folder.mkdir()
            self.trials[key] = Trial(build, folder, build.write(folder))
        return self.trials[key]
