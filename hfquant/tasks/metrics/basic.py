"""Accuracy, rank correlation, word error rate and perplexity."""

import re
from collections import Counter
from collections.abc import Sequence
from operator import eq
from random import Random
from statistics import fmean

import torch
from torch import Tensor

from hfquant.tasks.metrics.scores import Label, Score, ratio_of_sums, shuffled

RUN_TOKENS = 64
FEWEST_MISNUMBERED = 8  # labels; fewer can fall on one wrong class by accident


def accuracy(chosen: Sequence[int], expected: Sequence[int], classes: int) -> Score:
    """Scores the share of right classes. Chance is measured on shuffled labels, or random ones if all are alike."""

    def guess(random: Random) -> float:
        others = shuffled(expected, random) if len(set(expected)) > 1 else [random.randrange(classes) for _ in chosen]
        return fmean(map(eq, chosen, others))

    return Score.of(list(map(eq, chosen, expected)), guess=guess)


def misnumbering(pairs: Sequence[tuple[Label, Label]]) -> tuple[Label, Label] | None:
    """Finds a label that seems to stand for another of the model's classes, and returns it with that class.

    `pairs` has each sample's label and prediction. A misnumbered label is hardly ever predicted rightly, and it and the
    other class mostly occur together. Two other causes are ruled out: classes that a sound model confuses make up under
    a quarter of its errors, and a collapsed model gives its one answer to the other labels too.
    """
    labels, answers, both = Counter(a for a, _ in pairs), Counter(b for _, b in pairs), Counter(pairs)
    moved = [
        (label, answer)
        for (label, answer), count in both.most_common()
        if count > max(2, labels[label] / 2, answers[answer] / 2, 5 * both[label, label])
        and 2 * (answers[answer] - count) < len(pairs) - labels[label]
    ]
    errors = sum(label != answer for label, answer in pairs)
    return moved[0] if sum(both[pair] for pair in moved) >= max(FEWEST_MISNUMBERED, errors / 4) else None


def spearman(a: Tensor, b: Tensor) -> float:
    """Returns Spearman's rank correlation, times 100. Tied values share their mean rank."""

    def ranks(values: Tensor) -> Tensor:
        _, which, counts = values.cpu().unique(return_inverse=True, return_counts=True)
        return (counts.cumsum(0) - (counts - 1) / 2).double()[which]

    return 100 * float(torch.stack([ranks(a), ranks(b)]).corrcoef()[0, 1])


def rank_correlation(predicted: Tensor, gold: Tensor) -> Score:
    def guess(random: Random) -> float:
        return spearman(predicted, gold[shuffled(range(len(gold)), random)])

    return Score.of(torch.stack([predicted.cpu().double(), gold.double()], 1), lambda rows: spearman(*rows.T), guess)


def word_errors(references: Sequence[str], transcripts: Sequence[str]) -> Score:
    """Scores substitutions, insertions and deletions over the references' words, ignoring case and punctuation."""
    said, heard = list(map(_words, references)), list(map(_words, transcripts))

    def rows(expected: list[list[str]]) -> list[tuple[int, int]]:
        return [(_edit_distance(a, b), len(a)) for a, b in zip(expected, heard, strict=True)]

    def guess(random: Random) -> float:
        """Returns the error rate against shuffled references, capped at 1, which silence would score."""
        is_varied = any(words != said[0] for words in said)
        return min(1.0, Score.of(rows(shuffled(said, random)), ratio_of_sums).value) if is_varied else 1.0

    return Score.of(rows(said), ratio_of_sums, guess)


def perplexity(losses: Tensor) -> Score:
    """Scores perplexity from each token's loss. Neighbouring tokens are correlated, so the bootstrap draws runs."""
    runs = [(float(run.double().sum()), len(run)) for run in losses.split(RUN_TOKENS)]
    return Score.of(runs, lambda rows: float(torch.tensor(ratio_of_sums(rows), dtype=torch.float64).exp()))


def _words(text: str) -> list[str]:
    return re.findall(r"\w+(?:'\w+)*", text.casefold().replace("’", "'"))


def _edit_distance(a: list[str], b: list[str]) -> int:
    row = list(range(len(b) + 1))
    for i, word in enumerate(a, 1):
        above, row = row, [i]
        for j, other in enumerate(b):
            row.append(min(above[j] + (word != other), above[j + 1] + 1, row[j] + 1))
    return row[-1]
