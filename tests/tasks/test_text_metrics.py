"""Entity F1, SQuAD's measures and chrF, against the packages that the field reports them with."""

import random

import pytest
import sacrebleu
from seqeval.metrics import f1_score
from torchmetrics.functional.text import squad

from hfquant.tasks.metrics.chrf import chrf
from hfquant.tasks.metrics.entities import entities, entity_f1
from hfquant.tasks.metrics.squad import answer_scores

WORDS = ["the", "A", "an", "Ferry", "ferry,", "noon.", "at", "it's", "Fähre", "渡轮", "-", "1,400"]


def phrase(draw, longest):
    return " ".join(draw.choices(WORDS, k=draw.randint(0, longest)))


@pytest.mark.parametrize("places", ["I", "BI", "BIES"])
def test_entity_f1_equals_seqevals(places):
    draw, tags = random.Random(0), ["O", "O", *(f"{place}-{kind}" for place in places for kind in ("PER", "A-B"))]
    gold = [draw.choices(tags, k=draw.randint(1, 12)) for _ in range(200)]
    predicted = [[draw.choice(tags) if draw.random() < 0.2 else tag for tag in sentence] for sentence in gold]
    assert entity_f1(gold, predicted).value == pytest.approx(f1_score(gold, predicted))


def test_every_scheme_gives_the_same_entities():
    schemes = ["B-X I-X B-X O B-Y", "I-X I-X B-X O I-Y", "B-X E-X S-X O S-Y", "B-x L-x U-x O U-y", "X X B-X O Y"]
    for tags in schemes:
        assert entities(tags.split()) == [("X", 0, 2), ("X", 2, 3), ("Y", 4, 5)]


def test_answer_scores_equal_torchmetrics():
    draw = random.Random(0)
    gold = [[phrase(draw, 3) for _ in range(draw.randint(0, 3))] for _ in range(300)]
    predicted = [phrase(draw, 3) for _ in gold]
    expected = squad(
        [{"id": str(i), "prediction_text": text} for i, text in enumerate(predicted)],
        [{"id": str(i), "answers": {"text": texts or [""]}} for i, texts in enumerate(gold)],
    )
    found = {name: 100 * score.value for name, score in answer_scores(gold, predicted).items()}
    assert found == pytest.approx({name: float(value) for name, value in expected.items()}, rel=1e-5)


@pytest.mark.parametrize(("references", "longest"), [(1, 12), (3, 12), (1, 1)])
def test_chrf_equals_sacrebleus(references, longest):
    draw = random.Random(0)
    gold = [[f"x{phrase(draw, longest)}" for _ in range(references)] for _ in range(60)]
    outputs = [phrase(draw, longest) for _ in gold]
    expected = sacrebleu.corpus_chrf(outputs, list(zip(*gold, strict=True))).score
    assert 100 * chrf(gold, outputs).value == pytest.approx(expected)
