"""Requirements such as `cosine>=0.99` or `wer<=5%`: a measured figure, a comparison and a bound."""

import operator
import re
from dataclasses import dataclass
from decimal import Decimal

from hfquant.errors import InputError, suggest
from hfquant.recipes.figures import FIGURES, Figure

COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_SYNTAX = re.compile(r"\s*([\w-]+)\s*(>=|<=|>|<)\s*(-?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)\s*(%?)\s*")
LAST_BITS = 1e-12  # 90.0% - 89.5% is a drop of 0.5 points, though not in floating point


@dataclass(frozen=True)
class Requirement:
    figure: str
    comparison: str
    bound: float  # in the figure's own unit, as in JSON: 0.05 for `wer<=5%`, and 80 for `spearman>=80%`

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        """Raises InputError for a bare number that its writer may have meant as a fraction or as a percentage."""
        found = _SYNTAX.fullmatch(text.lower().replace("≥", ">=").replace("≤", "<="))
        if not found:
            raise InputError(f"{text!r} is not a requirement. Write one like 'cosine>=0.99', in quotes in a shell.")
        name, comparison, number = found[1].replace("-", "_"), found[2], float(found[3])
        if (figure := FIGURES.get(name)) is None:
            raise InputError(f"{text!r} names no figure that hfquant measures. {suggest(name, FIGURES)}")
        if figure.unit == "number" and found[4]:
            raise InputError(f"{text!r} has a percentage, and {name} is a plain number.")
        if figure.unit == "number":
            return cls(name, comparison, number)
        if not found[4] and _could_be_either(figure, number):
            bare, as_fraction = (f"{name}{comparison}{value:.12g}" for value in (number, 100 * number))
            choices = f"'{bare}%' or '{as_fraction}%'" if abs(number) <= 1 else f"'{bare}%' if you mean that"
            raise InputError(f"'{bare}' could be a fraction or a percentage. Write {choices}.")
        is_percent = found[4] or abs(number) > 1 or (figure.unit == "drop" and abs(number) == 1)
        return cls(name, comparison, float(Decimal(repr(number)) * int(figure.scale) / (100 if is_percent else 1)))

    def check(self) -> None:
        """Raises for a bound that would let any model through."""
        figure = FIGURES[self.figure]
        # No real model has a size or a speed of 0, or a cosine of -1, so even a strict bound there cannot fail.
        worst, is_strict = figure.low if self.comparison[0] == ">" else figure.high, "=" not in self.comparison
        if self.holds(worst) or (is_strict and self.bound == worst and figure.unit not in ("share", "drop")):
            raise InputError(f"'{self}' cannot fail, whatever the model. Give it a bound that a bad one would miss.")

    def holds(self, value: float) -> bool:
        """Whether a measured value meets it. NaN never does."""
        is_at_bound = FIGURES[self.figure].unit == "drop" and abs(value - self.bound) < LAST_BITS
        return COMPARISONS[self.comparison](self.bound if is_at_bound else value, self.bound)

    def with_unit(self, value: float, digits: int) -> str:
        figure = FIGURES[self.figure]
        if figure.unit in ("share", "drop"):
            return f"{100 * value / figure.scale:.{digits}g}%"
        return f"{value:.{digits}g}"

    def told_from_bound(self, value: float) -> str:
        """Formats a measured value in four digits, or in as many as it takes to differ from the bound."""
        distinct = (n for n in range(4, 12) if self.with_unit(value, n) != self.with_unit(self.bound, n))
        return self.with_unit(value, next(distinct, 4))

    def __str__(self) -> str:
        """Returns the spelling that cards and reports hold, which `parse` reads back as the same requirement."""
        is_beyond_one = FIGURES[self.figure].unit == "correlation" and abs(self.bound) > 1
        bound = f"{100 * self.bound:.12g}%" if is_beyond_one else self.with_unit(self.bound, 12)
        return f"{self.figure}{self.comparison}{bound}"


def _could_be_either(figure: Figure, number: float) -> bool:
    """Whether people write this bare number both as a fraction and as a percentage.

    Any other bare number is read as a percentage if it is above 1, and as a fraction if not.
    """
    if figure.unit == "drop":
        return 0.1 <= abs(number) < 1  # half a point, or half of all there is
    if figure.higher_is_better and 1 < number < 10:
        return True  # nobody asks for 2%, so it is a slip or a bound that nothing is meant to meet
    return number == 1 and (figure.scale == 100 or not figure.higher_is_better)


def size_limit(size: str | int) -> Requirement:
    """The requirement for `--max-size`, from a number of bytes or a text such as 90MB."""
    text = f"{size}b" if isinstance(size, int) else size.strip().lower()
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([kmg]?)(i?)b?", text)
    if not found or found[0] == found[1]:
        raise InputError(f"{size!r} is not a size. Write one with its unit, such as 90MB or 1.5GB.")
    unit = (1024 if found[3] else 1000) ** " kmg".index(found[2] or " ")
    return Requirement("megabytes", "<=", float(found[1]) * unit / 1e6)
