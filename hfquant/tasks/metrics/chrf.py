"""chrF, the F-score of character n-grams, with sacreBLEU's defaults: six orders, β = 2, case kept, spaces dropped."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache
from random import Random

import torch
from torch import Tensor

from hfquant.tasks.metrics.scores import Score, shuffled

ORDERS = 6
BETA = 2
ALIKE = 8  # references of about one length are shuffled together, since a fitting length alone raises chrF


def chrf(references: Sequence[Sequence[str]], outputs: Sequence[str]) -> Score:
    """Scores corpus-level chrF, from 0 to 1. Each output is compared with the closest of its references."""

    @cache
    def row(reference: int, output: int) -> list[float]:
        return max((_counts(choice, outputs[output]) for choice in references[reference]), key=_f_score)

    def statistic(rows: Tensor) -> float:
        return _f_score(rows.sum(0).tolist())

    def guess(random: Random) -> float:
        if len(set(map(tuple, references))) == 1:
            return 0.0
        by_length = sorted(range(len(references)), key=lambda i: len(references[i][0]))
        groups = [group.tolist() for group in torch.tensor(by_length).tensor_split(math.ceil(len(by_length) / ALIKE))]
        pairs = (pair for group in groups for pair in zip(shuffled(group, random), group, strict=True))
        return Score.of([row(*pair) for pair in pairs], statistic).value

    return Score.of([row(i, i) for i in range(len(references))], statistic, guess)


def _counts(reference: str, output: str) -> list[float]:
    """Returns three counts for each n-gram order: those in the output, those in the reference, and those in both."""
    counts: list[float] = []
    for order in range(1, ORDERS + 1):
        expected, found = _ngrams(reference, order), _ngrams(output, order)
        counts += [found.total() if expected else 0, expected.total(), (found & expected).total()]
    return counts


def _ngrams(text: str, order: int) -> Counter[str]:
    text = "".join(text.split())
    return Counter(text[i : i + order] for i in range(len(text) - order + 1))


def _f_score(counts: list[float]) -> float:
    triples = zip(counts[::3], counts[1::3], counts[2::3], strict=True)
    orders = [(both / found, both / expected) for found, expected, both in triples if found and expected]
    precision, recall = (sum(order[i] for order in orders) / max(1, len(orders)) for i in (0, 1))
    return (1 + BETA**2) * precision * recall / (BETA**2 * precision + recall) if precision else 0.0
