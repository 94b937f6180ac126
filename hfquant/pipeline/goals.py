"""What `auto` aims at, and how near a trial comes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from hfquant.recipes.figures import DROPS, FIDELITY, QUALITY, base_name
from hfquant.recipes.requirements import Requirement

DIVERGENCES = ("kl", "cosine", "correlation")  # the figures that the allocator predicts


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

    def met_by(self, figures: dict[str, float]) -> bool:
        return all(goal.figure in figures and goal.holds(figures[goal.figure]) for goal in self.fidelity)

    @property
    def divergence(self) -> float | None:
        """The most that they allow, if any of them is on a figure that the allocator predicts."""
        direct = (goal for goal in self.fidelity if base_name(goal.figure) in DIVERGENCES)
        return min((shortfall(goal.figure, goal.bound) for goal in direct), default=None)

    def used_by(self, figures: dict[str, float]) -> float:
        return max(_used(goal, figures) for goal in self.fidelity)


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
