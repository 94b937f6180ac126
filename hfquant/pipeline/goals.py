"""What `auto` aims at, and how it corrects its aim from one trial to the next."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from hfquant.methods.allocation import Allocator
from hfquant.recipes.figures import DROPS, FIDELITY, QUALITY, base_name
from hfquant.recipes.requirements import Requirement

DIVERGENCES = ("kl", "cosine", "correlation")  # the figures that the allocator predicts
MARGIN = 0.9  # aim at this share of the divergence that a requirement allows, since the user's data will differ
CLOSE_ENOUGH = 0.7  # once a passing model uses this share of the allowance, another trial would save few bytes
TRIALS = 4  # the most mixes to try for a fidelity goal, before the last resort


class Measured(Protocol):
    @property
    def figures(self) -> dict[str, float]: ...

    @property
    def nbytes(self) -> int: ...


Trial = TypeVar("Trial", bound=Measured)


@dataclass(frozen=True)
class Goals:
    """A recipe's requirements as goals for a search. A size limit, if there is one, leads the search."""

    fidelity: list[Requirement]
    max_size: int | None

    @classmethod
    def of(cls, require: Iterable[str]) -> "Goals":
        requirements = list(map(Requirement.parse, require))
        limits = [goal for goal in requirements if goal.figure == "megabytes" and goal.comparison[0] == "<"]
        max_size = min((round(goal.bound * 1e6) - (goal.comparison == "<") for goal in limits), default=None)
        return cls([goal for goal in requirements if goal.figure in QUALITY], max_size)

    def met_by(self, trial: Measured) -> bool:
        return all(goal.figure in trial.figures and goal.holds(trial.figures[goal.figure]) for goal in self.fidelity)

    def smallest_passing(
        self, allocator: Allocator, attempt: Callable[[np.ndarray], Trial], middling_rung: int
    ) -> tuple[Trial, float]:
        """The smallest trial that meets every fidelity goal, or else the most faithful, and its predicted divergence.

        `aim` is the predicted divergence that the allocator is asked for. Each trial shows what share of the goals'
        allowance that really uses, and the aim is rescaled to bring the share to `MARGIN`. If that leaves the bracket
        between the predictions known to pass and to fail, the bracket is bisected on a log scale.
        """
        met = []
        direct = [shortfall(goal.figure, goal.bound) for goal in self.fidelity if base_name(goal.figure) in DIVERGENCES]
        aim = MARGIN * min(direct) if direct else allocator.loss(np.full(len(allocator.jobs), middling_rung))
        too_much, too_little = math.inf, 0.0  # the least prediction that has failed, and the greatest that has passed
        for number in range(TRIALS + 1):
            aim = 0.0 if number == TRIALS else aim  # a last resort: the most faithful there is
            choice = allocator.solve(enough=aim)
            trial, predicted = attempt(choice), allocator.loss(choice)
            used = max(_used(goal, trial.figures) for goal in self.fidelity)
            if self.met_by(trial):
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


def shortfall(figure: str, value: float) -> float:
    """How far a fidelity figure is from perfect, on a scale that grows in step with the squared error."""
    distances = {"kl": value, "perplexity_ratio": value - 1}
    distance = value if figure in DROPS else distances.get(base_name(figure), 1 - value)
    return max(distance, 0) ** (2 if figure == "agreement" else 1)


def _used(goal: Requirement, figures: dict[str, float]) -> float:
    """The share of a requirement's allowed shortfall that a model uses: above 1, it fails.

    A task's own metric, such as accuracy, is not proportional to the error. It gives a fixed share for passing and
    another for failing, which moves the aim by a factor of two to three.
    """
    is_proportional = base_name(goal.figure) in FIDELITY or goal.figure == "perplexity_drop"
    if not is_proportional or goal.figure not in figures:
        return 0.4 if goal.holds(figures.get(goal.figure, math.nan)) else 2.5
    return shortfall(goal.figure, figures[goal.figure]) / max(shortfall(goal.figure, goal.bound), 1e-12)
