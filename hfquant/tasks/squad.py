"""SQuAD's two measures of an answer's text, which ignore case, punctuation and English articles."""

import re
import string
from collections import Counter
from collections.abc import Sequence

from hfquant.tasks.scores import Score

NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def answer_scores(gold: Sequence[Sequence[str]], predicted: Sequence[str]) -> dict[str, Score]:
    """Each question counts its best gold answer. If it has none, the right answer is the empty text."""
    pairs = [(list(map(_words, texts or [""])), _words(answer)) for texts, answer in zip(gold, predicted, strict=True)]
    return {
        "exact_match": Score.of([float(answer in right) for right, answer in pairs]),
        "f1": Score.of([max(_word_f1(words, answer) for words in right) for right, answer in pairs]),
    }


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(NO_PUNCTUATION)).split()


def _word_f1(right: list[str], answer: list[str]) -> float:
    if not right or not answer:
        return float(right == answer)
    return 2 * (Counter(right) & Counter(answer)).total() / (len(right) + len(answer))
