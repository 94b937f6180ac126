"""Distillation with the codes fixed, at high effort."""

import logging
import re
from dataclasses import replace

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import hfquant
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.calibration import effort
from hfquant.methods.calibration.needs import Work
from hfquant.methods.training import distillation
from hfquant.methods.training.loop import Training
from hfquant.recipes.plan import make_plan
from hfquant.targets.recipes import load_recipe
from hfquant.tasks import Batch

# This holds out eight windows of the tiny language model. One alone is too noisy to show what training gains.
RECIPE = {"extends": "pq-2bit", "effort": "high", "calibration_tokens": 6144, "options": {"correct_drift": False}}


@pytest.fixture
def distilling(monkeypatch):
    """A tiny model is too small to be distilled, and a random one diverges too little for scales to move."""
    monkeypatch.setattr(distillation, "RATE_PER_ERROR", 0.02)
    monkeypatch.setattr(effort.Effort, "distillation_tokens", lambda self, weights: 6000)


def load(folder, kind):
    return getattr(transformers, type(tiny.build(kind)).__name__).from_pretrained(folder)


def untrained(monkeypatch, make):
    with monkeypatch.context() as patch:
        patch.setattr(distillation.Distillation, "run", lambda *arguments: None)
        return make()


@pytest.mark.parametrize(("kind", "base", "figure"), [("bert", "pq-2bit", "cosine"), ("llama", "int4", "kl")])
def test_it_keeps_the_codes_improves_fidelity_and_repeats(
    distilling, monkeypatch, source, tmp_path, kind, base, figure
):
    recipe = RECIPE | {"extends": base}

    def convert(name):
        gate = "cosine>=0" if figure == "cosine" else "kl<=9"
        return hfquant.convert(source(kind), recipe, tmp_path / name, benchmark=False, require=gate)

    results = untrained(monkeypatch, lambda: convert("gptq")), convert("distilled"), convert("again")
    before, after, again = (load_file(result.folder / "model.safetensors") for result in results)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert not any(re.search("codes|codebook|grids|choices|outlier_columns", name) for name in changed)
    assert all(any(part in name.lower() for name in changed) for part in ("scale", "offset", "norm"))
    assert all(torch.equal(after[name], again[name]) for name in after)
    was, now = (result.figures[figure] for result in results[:2])
    assert now > was if figure == "cosine" else now < was


def harm(training):
    for parameter in training.student.parameters():
        parameter.data += 0.1


def fail(training):
    harm(training)
    raise RuntimeError("no backward pass")


@pytest.mark.parametrize(("run", "message"), [(harm, "is discarded"), (fail, "distillation failed: no backward")])
def test_training_that_harms_or_fails_is_discarded(distilling, monkeypatch, source, caplog, run, message):
    def quantized():
        return tiny.output(hfquant.quantize(load(source("bert"), "bert"), RECIPE))

    expected = untrained(monkeypatch, quantized)
    monkeypatch.setattr(Training, "run", run)
    with caplog.at_level(logging.INFO, "hfquant"):
        assert torch.equal(quantized(), expected)
    assert message in caplog.text


def test_an_interrupt_leaves_a_loaded_model_as_it_was(distilling, monkeypatch, source):
    def interrupt(training):
        harm(training)
        raise KeyboardInterrupt

    model = load(source("bert"), "bert")
    expected = tiny.output(model)
    monkeypatch.setattr(Training, "run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        hfquant.quantize(model, RECIPE)
    assert torch.equal(tiny.output(model), expected) and all(p.requires_grad for p in model.parameters())


def test_it_trains_a_half_precision_model_under_inference_mode(distilling, source, caplog):
    with torch.inference_mode(), caplog.at_level(logging.INFO, "hfquant"):
        model = hfquant.quantize(load(source("llama"), "llama").bfloat16(), RECIPE)
        assert tiny.error(tiny.output(model), tiny.output(tiny.build("llama"))) < 0.9
    assert "is kept" in caplog.text


def test_only_high_effort_distils_and_only_within_its_budget():
    def weights(width, layers, vocabulary=30_000):
        model = transformers.BertModel(transformers.BertConfig(**tiny.TEXT))
        jobs = make_plan(FloatWeights.in_memory(model), load_recipe("int4")).jobs
        table, matrix = jobs[0].weight, next(job.weight for job in jobs if job.weight.kinds == {"linear"})
        shaped = [(table, (vocabulary, width)), *[(matrix, (width, width))] * 12 * layers]
        return [replace(weight, geometry=replace(weight.geometry, shape=shape)) for weight, shape in shaped]

    high, small = effort.EFFORTS["high"], weights(384, 6)
    assert 100_000 < high.distillation_tokens(small) < 120_000
    high = high.with_tokens(1)
    assert Work(small, high).seconds() > Work(small, replace(high, distillation_flops=0)).seconds()
    assert effort.EFFORTS["medium"].distillation_tokens(small) == 0
    for other in (weights(64, 2, 300), weights(768, 12), weights(384, 6, 1_000_000)):  # tiny, slow, and too large
        assert high.distillation_tokens(other) == 0


def test_long_batches_are_cut_and_lose_no_text():
    ids = torch.arange(32 * 128).view(32, 128)
    cut = distillation.pieces(Batch({"input_ids": ids}, extras={"first": ids[:, 0]}))
    assert {piece.arguments["input_ids"].numel() for piece in cut} == {distillation.TOKENS_PER_UPDATE}
    assert all(torch.equal(piece.extras["first"], piece.arguments["input_ids"][:, 0]) for piece in cut)
    assert torch.equal(torch.cat([piece.extras["first"] for piece in cut]).sort().values, ids[:, 0])
