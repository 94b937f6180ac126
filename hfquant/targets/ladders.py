"""Ladders whose rungs are a recipe's methods, so that what `auto` chooses is saved as an ordinary recipe."""

import glob
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from hfquant.methods.allocation import Allocator, relative_error
from hfquant.methods.base import Job
from hfquant.methods.calibration.error_samples import Sensitivity
from hfquant.methods.calibration.needs import Work
from hfquant.methods.calibration.sensitivity import measure_sensitivity
from hfquant.recipes.plan import Plan, make_plan
from hfquant.recipes.schema import Recipe, build_method
from hfquant.targets.base import Ladder, Target
from hfquant.tasks.language.causal import CausalLanguage
from hfquant.workbench.resources import announce_search

SEARCH_TOKENS = 16384  # the most calibration data to measure sensitivity on
CAUSAL_SEARCH_TOKENS = 8192  # a language model needs less, since each of its tokens is a prediction
GROUPS = (128, 64, 32)

Rung = tuple[str, dict[str, Any]]  # a method and its options


def sensitivity_of(target: Target[Any], jobs: list[Job], work: Work) -> dict[str, Sensitivity]:
    """Announces a search whose every trial is about this much `work`, and measures the jobs' sensitivities for it."""
    most = CAUSAL_SEARCH_TOKENS if isinstance(target.source.task, CausalLanguage) else SEARCH_TOKENS
    tokens = min(most, target.recipe.calibration_tokens or most)
    announce_search(work, tokens // 2)  # each of the two passes takes half
    return measure_sensitivity(jobs, target.calibration(tokens, target.recipe.sampled_text))


class RecipeLadder(Ladder):
    """`rungs` go about from the smallest up, and after the last comes float. Each unit of weights takes one."""

    def __init__(self, asked: Target[Recipe], rungs: tuple[Rung, ...]) -> None:
        self.asked, self.rungs = asked, rungs

    @abstractmethod
    def units(self, jobs: list[Job]) -> list[list[Job]]:
        """The sets of weights that must share a rung. A weight that is in none stays float."""

    @abstractmethod
    def costs(self, units: list[list[Job]], sensitivity: dict[str, Sensitivity] | None) -> Allocator:
        """What each unit costs on each rung. Without sensitivities, no weight is read and all losses are zero."""

    def rung_for(self, unit: list[Job], number: int) -> int:
        """The rung that stands in for `number`, if the runtime cannot hold this unit on that one."""
        return number

    def following(self, rung: Rung, rules: list[Any]) -> Target[Recipe]:
        """The target with a recipe that does not search. The skips of the user's recipe come last, and so hold."""
        recipe = self.asked.recipe
        changes = {"method": rung[0], "options": rung[1], "rules": [*rules, *recipe.rules], "search": False}
        return self.asked.with_recipe(Recipe.model_validate(dict(recipe) | changes))

    @cached_property
    def widest(self) -> Target[Recipe]:
        return self.following(self.rungs[-1], [])

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.asked.weights, self.widest.recipe)

    @cached_property
    def allocator(self) -> Allocator:
        jobs = self.plan.jobs
        work = Work([job.weight for job in jobs], self.plan.effort)
        return self.costs(self.units(jobs), sensitivity_of(self.asked, jobs, work))

    def smallest(self) -> Target[Recipe]:
        jobs = make_plan(self.asked.source.outline(), self.widest.recipe).jobs
        return self._target(jobs, self.costs(self.units(jobs), None).solve())

    def target(self, choice: np.ndarray) -> Target[Recipe]:
        return self._target(self.plan.jobs, choice)

    def _target(self, jobs: list[Job], choice: np.ndarray) -> Target[Recipe]:
        """The recipe has a rule for each rung, which names its weights."""
        actions: list[dict[str, Any]] = [{"method": method, "options": options} for method, options in self.rungs]
        actions.append({"skip": True})
        chosen = dict.fromkeys((job.weight.name for job in jobs), len(self.rungs))
        for unit, number in zip(self.units(jobs), choice.tolist(), strict=True):
            chosen |= dict.fromkeys((job.weight.name for job in unit), self.rung_for(unit, number))
        rules = [
            {"name": [f"^{glob.escape(name)}" for name in chosen if chosen[name] == number], **actions[number]}
            for number in sorted(set(chosen.values()))
        ]
        return self.following(self.rungs[-1], rules)


def uniform_rungs(int8: Rung) -> tuple[Rung, ...]:
    """int4-uniform in each size of group, and then a runtime's own `int8`."""
    return (*(("int4-uniform", {"group": group}) for group in GROUPS), int8)


class GroupLadder(RecipeLadder):
    """Rungs without a rotation. One with a `group` holds only weights of these `kinds` whose rows are whole groups.

    `shared` takes the names of the weights that the runtime can hold quantized, and returns the sets of them that it
    needs in one format.
    """

    def __init__(
        self,
        asked: Target[Recipe],
        rungs: tuple[Rung, ...],
        kinds: set[str],
        shared: Callable[[list[str]], list[list[str]]] = lambda names: [],
    ) -> None:
        super().__init__(asked, rungs)
        self.kinds, self.shared = kinds, shared
        four_bits = (i for i, (_, options) in enumerate(rungs) if "group" in options and options.get("bits", 4) == 4)
        self.middling_rung = max(four_bits)

    def units(self, jobs: list[Job]) -> list[list[Job]]:
        held = {layer.name for layer in self.widest.planned().layers}
        left = {job.weight.name: job for job in jobs if job.weight.name in held}
        units = [[left.pop(name) for name in names if name in left] for names in self.shared(list(left))]
        return [*filter(None, units), *([job] for job in left.values())]

    def rung_for(self, unit: list[Job], number: int) -> int:
        if number == len(self.rungs) or (group := self.rungs[number][1].get("group")) is None:
            return number
        fits = all(job.weight.kinds <= self.kinds and job.weight.geometry.columns % group == 0 for job in unit)
        return number if fits else self.rung_for(unit, number + 1)

    def costs(self, units: list[list[Job]], sensitivity: dict[str, Sensitivity] | None) -> Allocator:
        """Without a rotation, matrices differ in how heavy their tails are. So each one's errors are measured."""
        sizes, losses = np.zeros((2, len(units), len(self.rungs) + 1))
        for i, unit in enumerate(units):
            sizes[i, -1] = sum(job.stored.nbytes for job in unit)
            for number in range(len(self.rungs)):
                if self.rung_for(unit, number) != number:
                    continue
                method = build_method(*self.rungs[number])
                for job in (replace(job, method=method) for job in unit):
                    sizes[i, number] += job.encoding.nbytes
                    if sensitivity is not None:
                        own = sensitivity[job.weight.name]  # a tied head gains little from GPTQ
                        factor = own.rounded if "embedding" in job.weight.kinds else own.to(method)
                        losses[i, number] += relative_error(job) * factor
            stand_ins = [self.rung_for(unit, number) for number in range(len(self.rungs) + 1)]
            sizes[i], losses[i] = sizes[i, stand_ins], losses[i, stand_ins]
        return Allocator(sizes, losses)
