"""Finds the task metrics that cannot judge a quantized model, because its source does no better than a guess.

A source that scores nothing loses nothing, so even a ruined model would pass a gate on the drop. The test is a
permutation test: the source must beat every one of `GUESSES` scores that are drawn with no skill.
"""

import math
from random import Random
from statistics import fmean
from typing import Any

from hfquant.common.progress import log
from hfquant.recipes.figures import METRICS, Figure
from hfquant.recipes.requirements import LAST_BITS
from hfquant.tasks.metrics.scores import Score

GUESSES = 199  # a source with no skill beats them all once in 200
LEAST_SKILL = 0.02  # the share of the way from chance to a perfect score that counts, however many samples


def unfit_metrics(scores: dict[str, Score], config: Any) -> dict[str, str]:
    """Returns the figures on which no requirement may pass, each with the reason. `scores` are the source's."""
    found: dict[str, str] = {}
    for name, score in scores.items():
        if name not in METRICS or not math.isfinite(score.value):
            continue
        if reason := _reason(score, METRICS[name]):
            found |= dict.fromkeys((name, f"{name}_drop"), reason)
        # Even odds give the vocabulary's size, and half of that saves only one bit a token. A bound on the perplexity
        # itself still means what it says.
        elif name == "perplexity" and 2 * score.value > (tokens := _vocabulary_size(config)):
            found["perplexity_drop"] = (
                f"the source's perplexity of {score.value:,.0f} is at chance: guessing among its tokens gives "
                f"{tokens:,}. It may be untrained, or have another model's tokenizer"
            )
    for reason in dict.fromkeys(found.values()):
        log.warning("A task metric cannot judge the model, because %s.", reason)
    return found


def _vocabulary_size(config: Any) -> float:
    return getattr(config.get_text_config(decoder=True), "vocab_size", math.inf)


def _reason(score: Score, figure: Figure) -> str | None:
    if score.misnumbered:
        return f"the data numbers its labels in another order than the model: {score.misnumbered}. Write them as names"
    if score.guess is None:
        return None
    random = Random(0)
    guesses = [score.guess(random) for _ in range(GUESSES)]
    if (chance := fmean(guesses)) != figure.perfect:
        skill, *luck = ((value - chance) / (figure.perfect - chance) for value in (score.value, *guesses))
        # On a few samples a guess can be perfect, so a source that gets over halfway there has skill in any case.
        if skill > min(0.5, max(LEAST_SKILL, *luck) + LAST_BITS):
            return None
    return (
        f"the source itself scores at chance: its {figure.label} is {figure.form.format(score.value)}, and guessing "
        f"gives {figure.form.format(chance)}. The labels may be misnumbered, in another column, or too few, or the "
        "model may not be trained for this task"
    )
