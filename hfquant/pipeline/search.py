"""`--recipe auto`: allocate formats by measured sensitivity, build the result, and confirm it on held-out data.

The allocator only predicts. So candidates are written as real files (a *trial* each) and compared in their runtime. A
plain recipe that is predicted to come close to the mix gets a trial too.
"""

import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hfquant.common.progress import log
from hfquant.errors import InputError
from hfquant.pipeline.goals import DIVERGENCES, Goals, shortfall
from hfquant.recipes.figures import PART_FIDELITY
from hfquant.report.results import Report
from hfquant.targets.base import Runtime, Target

MARGIN = 0.9  # aim at this share of the divergence that a requirement allows, since the user's data will differ
CLOSE_ENOUGH = 0.7  # once a passing model uses this share of the allowance, another trial would save few bytes
TRIALS = 4  # the most mixes to try for a fidelity goal, before the last resort
RIVAL = 1.3  # a plain recipe is tried too if its predicted divergence is within this factor of the mix's


def check_search(target: Target[Any]) -> int:
    """Raises what can be known without the weights. Returns how many results the disk must hold at once."""
    source, goals, ladder = target.source, Goals.of(target.recipe.require), target.ladder(Path())
    if goals.max_size is None and not goals.fidelity:
        example = "cosine>=0.99" if "cosine" in source.task.figures else "kl<=0.05"
        raise InputError(f"Recipe auto needs a goal: --max-size 90MB, or a fidelity such as --require '{example}'.")
    source.require_calibration(target.recipe.name)
    if source.evaluation_samples is None:
        raise InputError("Recipe auto confirms its choice on data that it did not search on. Give --eval-data.")
    if goals.max_size is not None and (least := ladder.smallest().planned()).weight_bytes > goals.max_size:
        nearest = f"--max-size {math.ceil(least.weight_bytes / 1e4) / 100:g}MB"
        more = ", or a little more" if least.is_estimate else ""
        raise InputError(f"No mix of formats is that small. The nearest is {nearest}{more}.")
    if obstacle := target.runtime(Path()).obstacle(Report.unnamed()):
        raise InputError(f"Recipe auto measures its candidates, and cannot here, because {obstacle}.")
    return TRIALS + 1 if goals.max_size is None or not target.recipe.to else 2


@dataclass(frozen=True)
class Trial:
    """A candidate, written to a scratch folder. It is measured on the evaluation data when its figures are needed."""

    target: Target[Any]
    runtime: Runtime
    folder: Path
    report: Report

    @cached_property
    def figures(self) -> dict[str, float]:
        aims_at = self.target.recipe.required_figures
        figures = self.runtime.quality(self.report, self.folder, not aims_at.isdisjoint(PART_FIDELITY))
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


class Search:
    """Finds the best files for a recipe's goals. A size limit, if there is one, leads the search.

    `write` writes one candidate to a folder.
    """

    def __init__(self, asked: Target[Any], runtime: Runtime, write: Callable[[Target[Any], Path], Report]) -> None:
        self.runtime, self.write = runtime, write
        self.goals, self.ladder = Goals.of(asked.recipe.require), asked.ladder(runtime.scratch)
        self.trials: dict[object, Trial] = {}

    def run(self, folder: Path) -> tuple[Target[Any], Report]:
        limit = self.goals.max_size
        best = self.smallest_that_meets_goals() if limit is None else self.best_that_fits(limit)
        for path in best.folder.iterdir():
            shutil.move(path, folder)
        return best.target, best.report

    def best_that_fits(self, limit: int) -> Trial:
        """The most faithful trial within `limit` bytes. A lone one is not measured, as there is nothing to choose."""

        def size(choice: np.ndarray) -> int:  # a plan's may be an estimate, so the files have the last word
            planned = self.ladder.target(choice).planned().weight_bytes
            return planned if planned > limit else self.try_choice(choice).nbytes

        allocator = self.ladder.allocator
        choice = allocator.fit(limit, size)
        rivals = [rival for rival, loss in self.ladder.rivals(limit) if loss < RIVAL * allocator.loss(choice)]
        if not rivals:
            return self.try_choice(choice)
        return min([self.try_choice(choice), *map(self.try_rival, rivals)], key=lambda trial: trial.divergence)

    def smallest_that_meets_goals(self) -> Trial:
        """The smallest trial that meets every fidelity goal, or the most faithful mix if none does."""
        best, predicted = self.smallest_mix()
        if not self.goals.met_by(best.figures):
            return best
        close = (
            rival for rival, loss in self.ladder.rivals(best.nbytes - 1) if loss < RIVAL * predicted / CLOSE_ENOUGH
        )
        return next((trial for trial in map(self.try_rival, close) if self.goals.met_by(trial.figures)), best)

    def smallest_mix(self) -> tuple[Trial, float]:
        """The smallest mix that meets every fidelity goal, or else the most faithful, and its predicted divergence.

        `aim` is the predicted divergence that the allocator is asked for. Each trial shows what share of the goals'
        allowance that really uses, and the aim is rescaled to bring the share to `MARGIN`. If that leaves the bracket
        between the predictions known to pass and to fail, the bracket is bisected on a log scale.
        """
        goals, allocator, met = self.goals, self.ladder.allocator, []
        middling = np.full(len(allocator.sizes), self.ladder.middling_rung)
        aim = allocator.loss(middling) if goals.divergence is None else MARGIN * goals.divergence
        too_much, too_little = math.inf, 0.0  # the least prediction that has failed, and the greatest that has passed
        for number in range(TRIALS + 1):
            aim = 0.0 if number == TRIALS else aim  # a last resort: the most faithful there is
            choice = allocator.solve(enough=aim)
            trial, predicted = self.try_choice(choice), allocator.loss(choice)
            used = goals.used_by(trial.figures)
            if goals.met_by(trial.figures):
                met.append((trial, predicted))
                too_little = max(too_little, predicted)
            else:
                too_much = min(too_much, predicted)
            if met and (CLOSE_ENOUGH <= used <= 1 or number >= TRIALS - 1):
                break
            aim = predicted * MARGIN / max(used, 0.05)
            if not too_little < aim < too_much:
                aim = math.sqrt(max(too_little, too_much / 16) * min(too_much, 16 * too_little or too_much))
        return min(met, key=lambda pair: pair[0].nbytes) if met else (trial, predicted)

    def try_choice(self, choice: np.ndarray) -> Trial:
        return self._trial(choice.tobytes(), self.ladder.target(choice))

    def try_rival(self, rival: Target[Any]) -> Trial:
        return self._trial(rival.recipe.model_dump_json(), rival)

    def _trial(self, key: object, target: Target[Any]) -> Trial:
        if key not in self.trials:
            (folder := self.runtime.scratch / f"trial-{len(self.trials)}").mkdir()
            self.trials[key] = Trial(target, self.runtime, folder, self.write(target, folder))
        return self.trials[key]
