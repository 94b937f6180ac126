"""A bound means what its writer meant, or is refused."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hfquant import InputError
from hfquant.recipes.figures import FIGURES, drop
from hfquant.recipes.requirements import COMPARISONS, Requirement
from hfquant.targets.recipes import load_recipe


@pytest.mark.parametrize(
    ("spellings", "echo", "passes", "fails"),
    [
        (["wer<=5", "wer<=5%", "wer<=0.05", "WER ≤ 5 %"], "wer<=5%", 0.05, 0.375),
        (["spearman>=0.8", "spearman>=80", "spearman>=80%"], "spearman>=80%", 80, 7),
        (["accuracy>=0.925", "accuracy>=92.5"], "accuracy>=92.5%", 0.925, 0.92),
        (["agreement>=1", "agreement>=100", "agreement>=100%"], "agreement>=100%", 1, 0.999),
        (["cosine>=0.99", "cosine>=99", "cosine>=99%"], "cosine>=0.99", 0.99, 0.98),
        (["ndcg_drop<=1", "ndcg-drop<=1%", "ndcg_drop<=0.01"], "ndcg_drop<=1%", -0.2, 0.011),
        (["accuracy_drop<=0.5%", "accuracy_drop<=0.005"], "accuracy_drop<=0.5%", 0.9 - 0.895, 0.006),
        (["spearman_drop<=2", "spearman_drop<=0.02"], "spearman_drop<=2%", 0.02, 0.03),
        (["wer<=0.5%"], "wer<=0.5%", 0.005, 0.006),
        (["code_kl<=2"], "code_kl<=2", 2, 2.1),
    ],
)
def test_spellings_of_one_bound(spellings, echo, passes, fails):
    for gate in map(Requirement.parse, spellings):
        gate.check()
        assert str(gate) == echo and gate.holds(passes) and not gate.holds(fails)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("wer<=1", "Write 'wer<=1%' or 'wer<=100%'"),
        ("spearman>=1", "Write 'spearman>=1%' or 'spearman>=100%'"),
        ("accuracy_drop<=0.5", "Write 'accuracy_drop<=0.5%' or 'accuracy_drop<=50%'"),
        ("cosine>=1.5", "could be a fraction or a percentage"),
        *((text, "cannot fail") for text in ("accuracy>=0", "agreement<=1", "cosine>=-1", "kl>=0", "speedup>0")),
        *((text, "cannot fail") for text in ("f1<=120%", "wer>=0", "ndcg_drop<=100%", "perplexity>=1")),
    ],
)
def test_a_doubtful_bound_is_refused(text, complaint):
    with pytest.raises(InputError, match=complaint):
        Requirement.parse(load_recipe({"method": "int8", "require": text}).require[0]).check()


def test_a_near_miss_is_not_shown_as_the_bound():
    gate = Requirement.parse("accuracy>=90%")
    assert [gate.told_from_bound(value) for value in (0.754298, 0.8999991, 0.9)] == ["75.43%", "89.9999%", "90%"]


def test_only_shares_and_correlations_take_a_percentage():
    with pytest.raises(InputError, match="kl is a plain number"):
        Requirement.parse("kl<=5%")


@settings(derandomize=True, max_examples=300)
@given(st.sampled_from(list(FIGURES)), st.sampled_from(list(COMPARISONS)), st.integers(-2000, 15000), st.booleans())
def test_the_echo_reads_back_as_the_same_requirement(figure, comparison, hundredths, in_percent):
    unit = "%" if in_percent and FIGURES[figure].unit != "number" else ""
    try:
        gate = Requirement.parse(f"{figure}{comparison}{hundredths / 100}{unit}")
    except InputError as error:
        assert not unit and "could be a fraction or a percentage" in str(error)
    else:
        assert Requirement.parse(str(gate)) == gate


@pytest.mark.parametrize(
    ("metric", "before", "after", "expected"),
    [
        ("accuracy", 0.9, 0.88, 0.02),
        ("spearman", 80, 81, -0.01),
        ("wer", 0.05, 0.08, 0.03),
        ("perplexity", 20, 21, 0.05),
    ],
)
def test_a_drop_is_positive_when_the_model_is_worse(metric, before, after, expected):
    assert drop(metric, before, after) == pytest.approx(expected)
