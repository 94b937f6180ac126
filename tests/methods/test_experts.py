"""Fused experts are calibrated on the tokens that were routed to each."""

from copy import deepcopy

import pytest
import tiny
import torch
import transformers as tf
from mixtures import MODELS, first_call, words

import hfquant
from hfquant.formats.int4 import Int4
from hfquant.formats.trellis import Trellis
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.calibration import experts
from hfquant.methods.calibration.sensitivity import measure_sensitivity
from hfquant.methods.int4 import RoundInt4
from hfquant.pipeline.in_memory import calibrator
from hfquant.recipes.plan import make_plan
from hfquant.targets.recipes import load_recipe
from hfquant.tasks.outputs import Outputs, divergence

pytestmark = pytest.mark.usefixtures("no_gradients")
SKIP = {"kind": ["linear", "embedding"], "skip": True}


@pytest.mark.parametrize("kind", MODELS)
def test_a_hessian_predicts_the_output_error_of_its_own_expert(kind, monkeypatch):
    monkeypatch.setattr(experts, "PRIOR_TOKENS_PER_COLUMN", 0)
    model, inputs = MODELS[kind](), words(8, 0)
    seen, encode = {}, RoundInt4.encode
    monkeypatch.setattr(
        RoundInt4, "encode", lambda self, job, h: encode(self, seen.setdefault(job.weight.name, job), h)
    )
    hfquant.quantize(model_copy := deepcopy(model), {"method": "int4", "rules": [SKIP]}, calibration=[inputs])
    job, (stack, arguments) = seen["model.layers.0.mlp.experts.down_proj"], first_call(model, inputs)
    stack.gate_up_proj.copy_(model_copy.model.layers[0].mlp.experts.gate_up_proj)  # which was rounded first
    assert len(seen) == 4
    for expert in range(4):
        changed, error = deepcopy(stack), torch.randn(64, 136)
        changed.down_proj[expert] += error.T if stack.is_transposed else error
        measured = (changed(*arguments) - stack(*arguments)).square().sum() / arguments[2].square().mean()
        predicted = float(torch.trace(error @ job.calibrate_expert(expert, error)[1] @ error.T))
        assert predicted == pytest.approx(float(measured), rel=1e-3)


@pytest.mark.parametrize(("kind", "is_large"), [("mixtral", False), ("llama", False), ("llama", True)])
@pytest.mark.parametrize("name", ["int4", "int4-rounded"])
def test_int4_gives_a_fifth_bit_to_attention_in_mixtures_and_large_models(kind, is_large, name, monkeypatch):
    if is_large:
        monkeypatch.setattr("hfquant.layers.find.LARGE_MODEL", 1)
    recipe = load_recipe({"extends": name, "options": {"damping": 0.5}})
    jobs = make_plan(FloatWeights.in_memory(tiny.build(kind)), recipe).jobs
    found = {job.weight.name: job.method for job in jobs if job.weight.name.startswith("model.layers.0.")}
    for weight, method in found.items():
        is_sensitive = ".self_attn." in weight or ".mlp.down_proj." in weight
        is_wide = name == "int4" and (is_large or kind == "mixtral") and is_sensitive
        assert method.format() == (Trellis(bits=5) if is_wide else Int4())
        assert method.damping == 0.5 and method.feedback == (name == "int4")
    assert len(found) == (6 if kind == "mixtral" else 7)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("method", ["int4", "int4-uniform", "pq", "trellis"])
def test_calibration_lowers_the_experts_error_on_other_text(kind, method):
    model, errors = MODELS[kind](), []
    stack, arguments = first_call(model, words(4, 1))
    for feedback in (False, True):
        recipe = {"method": method, "options": {"feedback": feedback}, "rules": [SKIP]}
        copy = hfquant.quantize(deepcopy(model), recipe, calibration=[words(16, 0)] if feedback else None)
        errors.append(tiny.error(copy.model.layers[0].mlp.experts(*arguments), stack(*arguments)))
    # With inputs in about a quarter of the directions, GPTQ leaves about a quarter of the squared error.
    assert errors[1] < 0.75 * errors[0]


def test_an_expert_that_no_token_chose_gets_a_hessian_of_full_rank():
    model, generator = MODELS["mixtral"](), torch.Generator().manual_seed(0)
    stack, tokens = model.model.layers[0].mlp.experts, torch.randn(2048, 64, generator=generator)
    routing = experts.Routing(
        stack, False, tokens, tokens, torch.zeros(2048, 1, dtype=torch.int64), torch.ones(2048, 1)
    )
    first, down = filter(
        experts.is_routed, make_plan(FloatWeights.in_memory(model.model.layers[0]), load_recipe("int4")).jobs
    )
    down = routing.for_down(down, True, lambda expert, rows, _: rows @ stack.gate_up_proj[expert].T)[0]
    for job in (routing.for_first_weight(first, True)[0], down):
        columns = job.encoding.columns
        assert torch.linalg.matrix_rank(job.calibrate_expert(3, torch.zeros(1, columns))[1].double()) == columns


def test_drift_correction_undoes_a_linear_error_in_the_experts_inputs():
    """Inputs shrunk to 0.8 call for weights 1.25 times as large. The ridge holds back a share of 1 / (1 + ridge)."""
    model, tokens = MODELS["mixtral"](), torch.randn(16384, 64, generator=torch.Generator().manual_seed(0))
    chosen = torch.arange(16384)[:, None] % 4
    routing = experts.Routing(
        model.model.layers[0].mlp.experts, False, 0.8 * tokens, tokens, chosen, torch.ones(16384, 1)
    )
    first = next(filter(experts.is_routed, make_plan(FloatWeights.in_memory(model), load_recipe("int4")).jobs))
    corrected = routing.for_first_weight(first, True)[0].stored.load()
    assert tiny.error(corrected, first.stored.load() * (1 + 0.25 / 1.1)) < 0.01


def test_a_router_that_is_a_linear_layer_stays_float():
    config = tf.SwitchTransformersConfig(
        vocab_size=300,
        d_model=256,
        d_ff=64,
        num_layers=2,
        num_decoder_layers=2,
        num_experts=32,
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
    )
    plan = make_plan(FloatWeights.in_memory(tf.SwitchTransformersModel(config)), load_recipe("int4"))
    routers = [name for name in plan.float_weights.tensors if "router" in name]
    assert routers and all("a router" in plan.kept_float[name] for name in routers)


@pytest.mark.parametrize("kind", MODELS)
def test_sensitivity_predicts_the_effect_of_noise_in_the_experts(kind):
    model = MODELS[kind]()
    data = calibrator(model, [words(8, seed) for seed in range(4)])(1024)
    jobs = make_plan(FloatWeights.in_memory(model), load_recipe("int4")).jobs
    predicted = measure_sensitivity(jobs, data)

    def logits():
        return Outputs(logits=torch.cat([data.run(batch).logits for batch in data.batches]).double())

    # In the last block, since noise in an earlier one also changes the routers' choices, which no gradient shows.
    routed, expected, noise = list(filter(experts.is_routed, jobs))[-2:], logits(), 0.05
    assert {job.weight.uses[0].parameter for job in routed} == {"gate_up_proj", "down_proj"}
    for job in routed:
        weight = model.get_parameter(job.weight.name)
        own, weight.data = weight.data, weight + noise * weight.std() * torch.randn_like(weight)
        measured, weight.data = float(divergence(expected, logits())), own
        assert 1 / 1.5 < predicted[job.weight.name].rounded * noise**2 / measured < 1.5, job.weight.name
