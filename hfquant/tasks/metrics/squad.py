"""SQuAD's two measures of an answer's text, which ignore case, punctuation and English articles."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from operator import eq
from random import Random
from statistics import fmean

from hfquant.tasks.metrics.scores import Score, shuffled

NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def answer_scores(
    gold: Sequence[Sequence[str]], predicted: Sequence[str], contexts: Sequence[str] | None = None
) -> dict[str, Score]:
    """Scores exact match and F1 against each question's best gold answer, which is "" if it is unanswerable.

    Chance is measured on random spans of the `contexts`, each with the length of another question's answer.
    """
    right, answers = [list(map(_words, texts or [""])) for texts in gold], list(map(_words, predicted))
    passages = list(map(_words, contexts or ()))

    def score(measure: Callable[[list[str], list[str]], float]) -> Score:
        def rows(given: list[list[str]]) -> list[float]:
            return [max(measure(words, answer) for words in own) for own, answer in zip(right, given, strict=True)]

        def guess(random: Random) -> float:
            spans = []
            for words, length in zip(passages, map(len, shuffled(answers, random)), strict=True):
                start = random.randint(0, max(0, len(words) - length))
                spans.append(words[start : start + length])
            return fmean(rows(spans))

        return Score.of(rows(answers), guess=guess if passages else None)

    return {"exact_match": score(eq), "f1": score(_word_f1)}


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(NO_PUNCTUATION)).split()


def _word_f1(right: list[str], answer: list[str]) -> float:
    if not right or not answer:
        return float(right == answer)
    return 2 * (Counter(right) & Counter(answer)).total() / (len(right) + len(answer))
