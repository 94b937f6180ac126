"""Confidence intervals, against SciPy's bootstrap and against how often they hold the truth."""

import numpy as np
import pytest
import torch
from scipy import stats

from hfquant.report.intervals import paired_intervals
from hfquant.report.results import Measurements
from hfquant.report.table import change
from hfquant.tasks.metrics.basic import rank_correlation
from hfquant.tasks.metrics.scores import Score


def answers(random, count, lost, gained):
    """Which answers the source gets right, at 80%, and which a copy does that loses and gains those shares of them."""
    before = random.random(count) < 0.8
    return before, before ^ (random.random(count) < np.where(before, lost / 0.8, gained / 0.2))


def intervals(before, after):
    return paired_intervals({"accuracy": Score.of(before)}, {"accuracy": Score.of(after)})


def test_a_rank_correlation_has_the_interval_of_scipys_paired_bootstrap():
    gold, noise, rounding = np.random.default_rng(0).normal(size=(3, 200))
    before, after = gold + noise, gold + noise + rounding / 3
    found = paired_intervals(*({"spearman": rank_correlation(*map(torch.tensor, (x, gold)))} for x in (before, after)))
    reference = stats.bootstrap(
        (gold, before, after),
        lambda gold, a, b: stats.spearmanr(a, gold)[0] - stats.spearmanr(b, gold)[0],
        paired=True,
        method="percentile",
        n_resamples=1000,
        random_state=0,
    )
    # Each 2.5% quantile of 1,000 draws errs by 0.085 sigma, so two differ by under 4 * 0.12 sigma.
    assert found["spearman_drop"] == pytest.approx(reference.confidence_interval, abs=0.48 * reference.standard_error)


@pytest.mark.parametrize("count", [30, 400])
def test_the_interval_of_a_drop_holds_the_true_drop(count, monkeypatch):
    monkeypatch.setattr("hfquant.tasks.metrics.scores.RESAMPLES", 200)
    random = np.random.default_rng(0)
    found = [intervals(*answers(random, count, 0.03, 0.01))["accuracy_drop"] for _ in range(60)]
    assert sum(low <= 0.02 <= high for low, high in found) >= stats.binom.ppf(0.001, 60, 0.95)


def test_pairing_makes_the_drop_surer_than_either_accuracy():
    found = intervals(*answers(np.random.default_rng(0), 2000, 0.01, 0.005))
    # The deviations are sqrt(0.015 / n) and sqrt(0.8 * 0.2 / n).
    assert np.ptp(found["accuracy_drop"]) / np.ptp(found["accuracy"]) == pytest.approx(0.31, rel=0.25)


def test_twenty_unchanged_answers_do_not_prove_that_nothing_changed():
    found = intervals(np.ones(20), np.ones(20))
    assert found == {"accuracy": pytest.approx((0.85, 1)), "accuracy_drop": pytest.approx((-0.15, 0.15))}


def test_the_card_gives_the_interval_in_the_metrics_own_unit():
    measured = Measurements(
        versions={},
        metrics={"spearman": (80, 79), "wer": (0.05, 0.06), "perplexity": (20, 21)},
        intervals={"spearman_drop": (-0.005, 0.025), "wer_drop": (0, 0.02), "perplexity_drop": (0.04, 0.06)},
    )
    assert [change(measured, name) for name in measured.metrics] == [
        "-1.00 (95% interval -2.50 to +0.50)",
        "+1.00% (95% interval +0.00% to +2.00%)",
        "+1.00 (95% interval +0.80 to +1.20)",
    ]
