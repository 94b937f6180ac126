"""Requirements from end to end: refused early, measured against float, and not passed on layers that never ran."""

import logging

import datasets
import gguf_models
import pytest
import tiny
import torch
import transformers as tf

import hfquant
from hfquant.pipeline import build
from hfquant.report.coverage import Coverage
from hfquant.report.results import Report

WORDS = tiny.tokenizer().convert_ids_to_tokens(range(10, 200))


def reviews(count, labels=("bad", "good")):
    return [{"text": " ".join(WORDS[i : i + 9]), "label": labels[i % len(labels)]} for i in range(count)]


@pytest.fixture
def classifier(tmp_path):
    return tiny.save(tiny.build("classifier"), tmp_path / "source")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder of a classifier that has learnt `reviews(40)`."""
    model, rows = tiny.build("classifier"), reviews(40)
    inputs = tiny.tokenizer()([row["text"] for row in rows], padding=True, return_tensors="pt")
    labels = torch.tensor([list(model.config.id2label.values()).index(row["label"]) for row in rows])
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(60):
        optimizer.zero_grad()
        model(**inputs, labels=labels).loss.backward()
        optimizer.step()
    return tiny.save(model, tmp_path_factory.mktemp("trained"))


@pytest.mark.parametrize(
    ("require", "data", "complaint"),
    [
        ("accuracy_drop<=1%", None, "takes data. Give --eval-data data with a column of labels"),
        ("accuracy>=90", ["some text", "more text"], "cannot measure accuracy. Give --eval-data"),
        ("accuracy>=90", reviews(4, ["spam"]), "The label 'spam' is none of this model's"),
        ("wer<=5", reviews(4), "has no figure wer"),
        ("accuracy_drop<=0.5", reviews(4), "could be a fraction or a percentage"),
    ],
)
def test_a_gate_that_cannot_be_decided_is_refused_first(classifier, tmp_path, monkeypatch, require, data, complaint):
    monkeypatch.delattr(build.Build, "run")
    with pytest.raises(hfquant.InputError, match=complaint):
        hfquant.convert(classifier, output=tmp_path / "out", eval_data=data, require=require)


def test_a_drop_passes_with_a_warning_when_the_data_is_too_small(trained, tmp_path, caplog):
    options = {"eval_data": reviews(20), "require": "accuracy_drop<=0.5%", "benchmark": False}
    result = hfquant.convert(trained, output=tmp_path / "out", **options)
    assert result.figures["accuracy_drop"] == result.figures["float_accuracy"] - result.figures["accuracy"] == 0
    words = "accuracy_drop<=0.5% (measured 0%, but the data is too small to decide: the 95% interval is -15% to 15%)"
    assert words in (result.folder / "README.md").read_text()
    assert any(words in record.getMessage() for record in caplog.records if record.levelno == logging.WARNING)


def test_auto_aims_at_a_drop(trained, tmp_path):
    options = {"eval_data": reviews(40), "require": "accuracy_drop<=5%", "benchmark": False}
    result = hfquant.convert(trained, "auto", tmp_path / "out", **options)
    in_int8 = hfquant.convert(trained, output=tmp_path / "int8", benchmark=False)
    assert result.figures["accuracy_drop"] <= 0.05 and result.figures["megabytes"] < in_int8.figures["megabytes"]


@pytest.mark.parametrize("to", [None, "onnx", "compressed-tensors"])
def test_no_gate_on_a_metric_passes_when_the_source_guesses(classifier, tmp_path, to):
    require = ["accuracy_drop<=50%", "accuracy>=1%", "kl<=1"]
    with pytest.raises(hfquant.RequirementError, match="the source itself scores at chance"):
        hfquant.convert(classifier, None, tmp_path / "out", eval_data=reviews(40), require=require, to=to)
    assert [check.met for check in Report.read(tmp_path / "out").checks if check.explicit] == [False, False, True]
    assert "at chance" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize("to", [None, "gguf"])
def test_an_untrained_language_model_passes_no_gate_on_its_drop_in_perplexity(tmp_path, to):
    gguf_models.save(source := tmp_path / "source", "llama")
    options = {"eval_data": [" ".join(WORDS)], "require": ["perplexity_drop<=50%", "perplexity<=1e9"], "to": to}
    with pytest.raises(hfquant.RequirementError, match="at chance"):
        hfquant.convert(source, "F16" if to else None, tmp_path / "out", benchmark=False, **options)
    assert [check.met for check in Report.read(tmp_path / "out").checks if check.explicit] == [False, True]


def test_classes_numbered_in_another_order_are_read_by_their_names_or_give_no_figure(trained, tmp_path):
    swapped = [
        {"bad": "good", "good": "bad"}.get(name, name) for name in tiny.build("classifier").config.id2label.values()
    ]
    rows = [row | {"label": swapped.index(row["label"])} for row in reviews(40)]
    options = {"require": "accuracy_drop<=5%", "benchmark": False}
    with pytest.raises(hfquant.RequirementError, match="numbers its labels in another order"):
        hfquant.convert(trained, output=tmp_path / "out", eval_data=rows, **options)
    assert "accuracy" not in Report.read(tmp_path / "out").figures

    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=swapped))
    named = datasets.Dataset.from_list([*rows, {"text": WORDS[99], "label": -1}], features)
    named.to_parquet(tmp_path / "named.parquet")
    for data in (named, tmp_path / "named.parquet"):
        result = hfquant.convert(trained, output=tmp_path / "out", eval_data=data, overwrite=True, **options)
        assert result.figures["float_accuracy"] == 1
        assert "leaves out 1 sample marked as unlabelled" in (result.folder / "README.md").read_text()


@pytest.mark.parametrize("kind", ["bert", "classifier", "llama"])
def test_labels_that_no_figure_uses_are_reported(kind, tmp_path, caplog):
    source, data = tiny.save(tiny.build(kind), tmp_path / "source"), reviews(6, ["private"])
    figure = "cosine>=0.5" if kind == "bert" else "kl<1"
    result = hfquant.convert(source, output=tmp_path / "out", eval_data=data, require=figure, benchmark=False)
    card = (result.folder / "README.md").read_text()
    assert "labels that no figure uses" in card and "labels that no figure uses" in caplog.text
    assert "private" not in card


def test_a_fidelity_gate_fails_on_layers_that_the_data_never_ran(tmp_path):
    config = tiny.build("gpt2").config
    config.add_cross_attention = True  # which text alone never runs
    source = tiny.save(tf.GPT2LMHeadModel(config), tmp_path / "source")
    with pytest.raises(hfquant.RequirementError, match="did not reach 6 quantized layers"):
        hfquant.convert(source, output=tmp_path / "out", require=["kl<=1", "megabytes<9"], benchmark=False)
    assert [check.met for check in Report.read(tmp_path / "out").checks] == [False, True]
    assert "`transformer.h.1.crossattention.q_attn.weight` | not reached" in (tmp_path / "out/README.md").read_text()

    skipping = {"method": "int8", "rules": [{"name": "crossattention", "skip": True}]}
    assert hfquant.convert(source, skipping, tmp_path / "float", require="kl<=1", benchmark=False).figures["kl"] < 1


def test_experts_that_no_token_chose_are_only_listed(tmp_path):
    source, data = tmp_path / "source", [{"input_ids": [7, 7]}]
    tiny.build("mixtral").save_pretrained(source)  # with a tokenizer, the probe would reach every expert
    result = hfquant.convert(source, output=tmp_path / "out", eval_data=data, require="kl<=1", benchmark=False)
    idle = Report.read(result.folder).measurements.idle_experts
    with torch.no_grad():
        routed = tiny.build("mixtral")(torch.tensor([[7, 7]]), output_router_logits=True).router_logits[0]
    assert idle["model.layers.0.mlp.experts.down_proj"] == sorted(
        {0, 1, 2, 3} - set(routed.topk(2)[1].flatten().tolist())
    )
    assert "no token chose its experts" in (result.folder / "README.md").read_text()


def test_a_weight_is_reached_by_its_use_and_not_by_its_layers_call():
    model = torch.nn.ModuleDict({"attention": torch.nn.MultiheadAttention(8, 2), "spare": torch.nn.Linear(8, 8)})
    x, coverage = torch.randn(3, 8), Coverage(model)
    with coverage.watching():
        model["attention"](x, x, x)  # which never calls out_proj
        x.to(model["spare"].weight.dtype).view(-1, model["spare"].weight.shape[0])
    assert coverage.unreached(model) == (["spare.weight"], [])
    assert coverage.unreached(model["attention"]) == ([], ["spare.weight"])
