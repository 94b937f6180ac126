"""Each task metric, for a source that has skill and for one that has none."""

from random import Random
from statistics import fmean

import pytest
import torch

from hfquant.data.retrieval.relevance import Collection
from hfquant.data.samples import Sample, Samples
from hfquant.report.chance import unfit_metrics
from hfquant.tasks.metrics import ranking
from hfquant.tasks.metrics.basic import accuracy, misnumbering, rank_correlation, word_errors
from hfquant.tasks.metrics.chrf import chrf
from hfquant.tasks.metrics.squad import answer_scores

COUNT = 60


def sentence(random, length):
    return " ".join("".join(random.choices("bcdefghij", k=4)) for _ in range(length))


def mostly(right, wrong, skill):
    """The right answer for a share `skill` of the samples."""
    return [*right[: round(skill * len(right))], *wrong[round(skill * len(right)) :]]


def classes(random, skill):
    gold, wrong = (random.choices(range(3), [6, 3, 1], k=4 * COUNT) for _ in range(2))
    return {"accuracy": accuracy(mostly(gold, wrong, skill), gold, 3)}


def similarities(random, skill):
    gold, wrong = ([random.random() for _ in range(4 * COUNT)] for _ in range(2))
    return {"spearman": rank_correlation(torch.tensor(mostly(gold, wrong, skill)), torch.tensor(gold))}


def texts(random, skill):
    """Even the wrong texts are of the right length."""
    gold, wrong = ([sentence(random, 1 + i % 12) for i in range(COUNT)] for _ in range(2))
    written = mostly(gold, wrong, skill)
    return {"wer": word_errors(gold, written), "chrf": chrf([[text] for text in gold], written)}


def answers(random, skill):
    """Even the wrong answers come from the right context."""
    contexts = [sentence(random, 6) for _ in range(COUNT)]
    gold, wrong = ([random.choice(context.split()) for context in contexts] for _ in range(2))
    return answer_scores([[text] for text in gold], mostly(gold, wrong, skill), contexts)


def rankings(random, skill):
    rows = [Sample(f"query {i}", f"passage {i}", 1, ids=(str(i), str(i))) for i in range(COUNT)]
    collection = Collection.of(Samples("rows", rows))
    right = [[float(place in query.grades) for place in range(COUNT)] for query in collection.queries]
    wrong = [[random.random() for _ in range(COUNT)] for _ in range(COUNT)]
    return ranking.scores(collection, torch.tensor(mostly(right, wrong, skill)))


@pytest.mark.parametrize("task", [classes, similarities, texts, answers, rankings])
def test_a_source_is_at_chance_only_if_it_has_no_skill(task):
    assert not unfit_metrics(task(Random(0), skill=0.45), None)
    # One in 200 such sources passes by luck, so two of three do in fewer than one run of 10,000 for each metric.
    trials = [task(Random(seed), skill=0) for seed in range(3)]
    verdicts = [unfit_metrics(scores, None) for scores in trials]
    for name in trials[0]:
        assert sum("at chance" in found.get(f"{name}_drop", "") and name in found for found in verdicts) >= 2


def test_a_random_ranking_finds_its_share_of_the_passages():
    guess, random = rankings(Random(0), skill=1)["recall"].guess, Random(0)
    share, draws = ranking.DEPTH / COUNT, 100
    deviation = (share * (1 - share) / (draws * COUNT)) ** 0.5
    assert fmean(guess(random) for _ in range(draws)) == pytest.approx(share, abs=5 * deviation)


@pytest.mark.parametrize(
    ("chosen", "gold", "is_at_chance"),
    [
        ([0] * 100, [0] * 90 + [1] * 10, True),  # 90% right, by always giving the commonest class
        ([0] * 99 + [1], [0] * 100, False),  # data of one class
        ([0, 1] * 50, [0] * 100, True),
        ([0, 1, 1, 0], [0, 1, 1, 0], False),  # few samples, all right
    ],
)
def test_accuracy_on_lopsided_or_little_data(chosen, gold, is_at_chance):
    assert bool(unfit_metrics({"accuracy": accuracy(chosen, gold, 2)}, None)) == is_at_chance


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({(0, 0): 900, (1, 3): 60, (1, 0): 5}, (1, 3)),  # the data's one entity tag
        ({(0, 0): 50, (1, 1): 50, (2, 3): 45, (3, 2): 44, (2, 2): 5}, (2, 3)),  # two of four, and well above chance
        ({(0, 0): 80, (0, 1): 20, (1, 0): 30, (1, 1): 70}, None),
        ({(0, 1): 70, (1, 1): 30}, None),  # a model with one answer
        ({(0, 0): 900, (0, 1): 40, (1, 1): 50, (2, 3): 9}, None),  # a rare class that the model always mistakes
    ],
)
def test_misnumbered_labels_are_told_from_a_models_errors(counts, expected):
    assert misnumbering([pair for pair, count in counts.items() for _ in range(count)]) == expected
