"""Task metrics, which score a model against the data's labels and not against its float source."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from hfquant.tasks.scores import Score, ratio_of_sums

RUN_TOKENS = 64


def spearman(a: Tensor, b: Tensor) -> float:
    """Spearman's rank correlation, times 100. Tied values share their mean rank."""

    def ranks(values: Tensor) -> Tensor:
        _, which, counts = values.cpu().unique(return_inverse=True, return_counts=True)
        return (counts.cumsum(0) - (counts - 1) / 2).double()[which]

    return 100 * float(torch.stack([ranks(a), ranks(b)]).corrcoef()[0, 1])


def rank_correlation(predicted: Tensor, gold: Tensor) -> Score:
    return Score.of(torch.stack([predicted.cpu().double(), gold.double()], 1), lambda rows: spearman(*rows.T))


def word_errors(references: Sequence[str], transcripts: Sequence[str]) -> Score:
    """Word substitutions, insertions and deletions, over the references' words. Ignores case and punctuation."""
    pairs = [(_words(reference), _words(heard)) for reference, heard in zip(references, transcripts, strict=True)]
    return Score.of([(_edit_distance(*pair), len(pair[0])) for pair in pairs], ratio_of_sums)


def perplexity(losses: Tensor) -> Score:
    """From each token's loss. Neighbouring tokens are not independent, so they are resampled in runs."""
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
