"""`--recipe auto` and `compare`."""

import itertools
import re

import numpy as np
import pytest
import tiny
import torch
import transformers

import hfquant
from hfquant.formats import Matrix
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.allocation import Allocator
from hfquant.methods.calibration.error_samples import Sensitivity
from hfquant.methods.calibration.sensitivity import measure_sensitivity
from hfquant.methods.calibration.sequential import encode_jobs
from hfquant.pipeline.in_memory import calibrator
from hfquant.recipes.plan import make_plan
from hfquant.report.bench import Bench
from hfquant.targets.native import ladder as native_ladder
from hfquant.targets.native.ladder import costs, ladder
from hfquant.targets.recipes import load_recipe
from hfquant.tasks.outputs import Outputs, divergence

AUTO = {"extends": "auto", "calibration_tokens": 1024}


def sensitivities(folder, kind):
    """The jobs, their predicted sensitivities, the data, and a function that measures a changed weight's divergence."""
    model = getattr(transformers, type(tiny.build(kind)).__name__).from_pretrained(folder)
    data = calibrator(model, None)(2048)  # half for the Hessians, and half for the gradients
    jobs = make_plan(FloatWeights.in_memory(model), load_recipe("int4")).jobs
    predicted = measure_sensitivity(jobs, data)

    def outputs():  # in float64: a query or key matrix moves the divergence by less than float32 can resolve
        found = [data.run(batch) for batch in data.batches]
        name = "vectors" if found[0].logits is None else "logits"
        return Outputs(**{name: torch.cat([getattr(one, name) for one in found]).double()})

    @torch.no_grad()
    def measure(job, values):
        weight = model.get_parameter(job.weight.name)
        own, weight.data = weight.data, values
        changed, weight.data = outputs(), own
        return float(divergence(expected, changed))

    with torch.no_grad():
        expected = outputs()
    return [job for job in jobs if job.weight.layer != "pooler.dense"], predicted, data, measure  # the pooler is unused


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_sensitivity_predicts_the_effect_of_real_noise(source, kind):
    jobs, predicted, _, measure = sensitivities(source(kind), kind)
    assert len(jobs) >= 14  # embeddings, attention and MLP
    for job in jobs:
        weight = job.stored.load()
        for noise in (0.05, 0.2) if job.weight.layer.endswith(("up_proj", "down_proj")) else (0.05,):
            measured = measure(job, weight + noise * weight.std() * torch.randn_like(weight))
            assert 1 / 2.5 < predicted[job.weight.name].rounded * noise**2 / measured < 2.5, job.weight.name


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_sensitivity_predicts_the_effect_of_real_gptq(source, kind):
    jobs, predicted, data, measure = sensitivities(source(kind), kind)
    for job in jobs:
        ((_, parts),) = encode_jobs([job], lambda: data)
        rounded, compensated = (
            Matrix(job.encoding.format, job.encoding.rows, job.encoding.columns, one).decode()
            for one in (job.method.encode(job, None), parts)
        )
        forecast = predicted[job.weight.name].with_gptq * tiny.error(rounded, job.stored.load()) ** 2
        assert 1 / 2.5 < forecast / measure(job, compensated) < 2.5, job.weight.name


def test_the_allocation_is_close_to_the_best_of_all():
    random = np.random.default_rng(0)
    bits = np.array([2, 3, 4, 4.2, 5, 6, 8, 32])
    allocator = Allocator(
        (random.integers(50, 99, (4, 1)) * bits).astype(int), random.lognormal(size=(4, 1)) * 4.0**-bits
    )
    every = [
        (allocator.size(choice), allocator.loss(choice))
        for choice in map(np.array, itertools.product(range(8), repeat=4))
    ]
    for budget in (900, 1300, 1700):
        choice = allocator.solve(budget)
        assert allocator.size(choice) <= budget
        assert allocator.loss(choice) <= 1.3 * min(loss for size, loss in every if size <= budget)


def test_a_large_weight_gets_its_rung_before_the_small_ones_use_up_the_bytes():
    sizes = np.array([[100, 200, 9999], *[[10, 20, 9999 // 10]] * 4])
    losses = np.array([[90.0, 0, 0], *[[10.0, 0, 0]] * 4])  # by the byte, the small ones come first
    allocator = Allocator(sizes, losses)
    assert allocator.solve(240).tolist() == allocator.solve(enough=40).tolist() == [1, 0, 0, 0, 0]


def test_outliers_are_worth_most_in_a_matrix_that_has_one():
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(2)))
    model[1].weight.data[3, 5] = 2.0
    jobs = make_plan(FloatWeights.in_memory(model), load_recipe("auto")).jobs
    allocator = costs(jobs, {job.weight.name: Sensitivity(1.0, 1.0) for job in jobs})
    for budget in (30_000, 48_000, 56_000):
        method, options = ladder()[allocator.solve(budget)[1]]
        assert method == "trellis" or options["outliers"] == 1  # a trellis widens the row's scale to reach it
    assert allocator.losses[1, 3] < allocator.losses[1, 2] / 3
    plain, kept = allocator.losses[0, 2:4]  # at 2 bits
    assert 0.9 < kept / plain < 1


def test_a_size_is_met_in_real_bytes_and_the_saved_recipe_reproduces_it(source, tmp_path):
    def convert(recipe, name, **options):
        return hfquant.convert(source("llama"), recipe, tmp_path / name, benchmark=False, require="kl<9", **options)

    best = convert(AUTO, "auto", max_size="95kB")
    assert 0.09 < best.figures["megabytes"] <= 0.095
    # The mix beats the single recipes on both sides of the limit: pq-2bit, which fits, and int4, which is larger.
    smaller, larger = (convert(AUTO | {"extends": name}, name).figures for name in ("pq-2bit", "int4"))
    assert smaller["megabytes"] <= 0.095 < larger["megabytes"]
    assert best.figures["kl"] <= min(smaller["kl"], larger["kl"])
    again = convert(best.folder / "hfquant_recipe.yaml", "again")
    assert (again.folder / "model.safetensors").read_bytes() == (best.folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("benchmark", [True, False])
def test_a_lone_candidate_is_measured_only_for_its_card(source, tmp_path, monkeypatch, benchmark):
    calls, fidelity = [], Bench.fidelity
    monkeypatch.setattr(native_ladder, "SINGLE_RECIPES", ())
    monkeypatch.setattr(Bench, "fidelity", lambda *given: calls.append(1) or fidelity(*given))
    result = hfquant.convert(source("llama"), AUTO, tmp_path / "out", max_size="95kB", benchmark=benchmark)
    assert len(calls) == benchmark and ("kl" in result.figures) == benchmark


def test_a_fidelity_is_met_with_less_than_int8(source, converted, tmp_path):
    figures = hfquant.convert(source("llama"), AUTO, tmp_path / "out", require="kl<=0.0005", benchmark=False).figures
    assert (
        figures["kl"] <= 0.0005
        and figures["megabytes"] < 0.8 * (converted("llama") / "model.safetensors").stat().st_size / 1e6
    )


def test_an_impossible_budget_is_refused_with_the_nearest(source, run):
    assert "needs a goal" in run("convert", source("bert"), "--recipe", "auto", code=2).err
    refusal = run("convert", source("bert"), "--recipe", "auto", "--max-size", "1kB", code=2).err
    nearest = re.search(r"--max-size ([\d.]+)MB", refusal)[1]
    done = run("convert", source("bert"), "--recipe", "auto", "--max-size", f"{nearest}MB", "--no-benchmark", "--json")
    assert done.json["figures"]["megabytes"] <= float(nearest)


def test_compare_loads_the_source_once_for_one_table_and_one_plot(source, run, tmp_path, monkeypatch):
    from hfquant.workbench.source_model import SourceModel

    load, loaded = SourceModel.load, []
    monkeypatch.setattr(
        SourceModel, "load", lambda self, folder, *rest: loaded.append(folder) or load(self, folder, *rest)
    )
    shown = run("compare", source("bert"), "--recipe", "int8-dynamic,int4-rounded", "-o", "all").out
    assert re.search(r"recipe +megabytes.*cosine.*\n.*\n source .*\n int8-dynamic .*\n int4-rounded ", shown)
    assert loaded.count(source("bert")) == 1
    assert sorted(path.name for path in (tmp_path / "all").iterdir()) == [
        "comparison.svg",
        "int4-rounded",
        "int8-dynamic",
    ]
