"""chrF, the F-score of character n-grams, with sacreBLEU's defaults: six orders, β = 2, case kept, spaces dropped."""

from collections import Counter
from collections.abc import Sequence

from hfquant.tasks.scores import Score

ORDERS = 6
BETA = 2


def chrf(references: Sequence[Sequence[str]], outputs: Sequence[str]) -> Score:
    """Over the corpus, as a fraction. Of an output's references, the one that it is closest to counts."""
    rows = [
        max((_counts(reference, output) for reference in choices), key=_f_score)
        for choices, output in zip(references, outputs, strict=True)
    ]
    return Score.of(rows, lambda table: _f_score(table.sum(0).tolist()))


def _counts(reference: str, output: str) -> list[float]:
    """For each order in turn: the n-grams of the output, those of the reference, and those of both."""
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
