"""The output Hessians of MLPs' widening layers, held to the Jacobians of transformers' own modules."""

from copy import deepcopy

import pytest
import tiny
import torch
from mixtures import MODELS, first_call, words
from torch.autograd.functional import jacobian
from torch.func import functional_call

import hfquant
from hfquant.methods.calibration import mlp_hessian
from hfquant.methods.int4 import RoundInt4

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def quantize(monkeypatch):
    """Returns a function from a model and its inputs to the quantized model, and what each job's Hessians came to."""
    monkeypatch.setattr(mlp_hessian, "HEAVIEST_TOKEN", torch.inf)
    encode = RoundInt4.encode

    def run(model, inputs, effort="high"):
        found = {}

        def record(self, job, hessian):
            if job.calibrate_expert:
                found[job.weight.name] = [job.calibrate_expert(e, next(job.chunks())).output_hessian for e in range(4)]
            else:
                found[job.weight.name] = job.output_hessian and job.output_hessian()
            return encode(self, job, hessian)

        monkeypatch.setattr(RoundInt4, "encode", record)
        rules = [{"name": ["self_attn", "embed_tokens", "lm_head"], "skip": True}]
        recipe = {"method": "int4", "effort": effort, "rules": rules}
        hfquant.quantize(model := deepcopy(model), recipe, calibration=[inputs])
        return model, found

    return run


def squared(jacobians):
    rows = jacobians.flatten(0, -2)
    return rows.T @ rows


def test_up_has_the_squared_jacobian_of_its_mlp(quantize):
    model, inputs, seen = tiny.build("llama"), words(2, 0), []
    quantized, found = quantize(model, inputs)
    mlp = model.model.layers[0].mlp
    mlp.gate_proj.weight.copy_(quantized.model.layers[0].mlp.gate_proj.weight)  # which was rounded first
    with mlp.register_forward_pre_hook(lambda _, args: seen.extend(args)):
        model(**inputs)

    def output(error):
        with mlp.up_proj.register_forward_hook(lambda module, args, y: y + error):
            return mlp(seen[0])

    expected = squared(jacobian(output, torch.zeros(mlp.up_proj.out_features), vectorize=True))
    assert tiny.error(found["model.layers.0.mlp.up_proj.weight"].matrix, expected) < 1e-3
    assert found["model.layers.0.mlp.gate_proj.weight"] is None


@pytest.mark.parametrize("kind", MODELS)
def test_each_expert_has_the_squared_jacobian_of_its_own_tokens(kind, quantize):
    model, inputs = MODELS[kind](), words(1, 0)
    found = quantize(model, inputs)[1]["model.layers.0.mlp.experts.gate_up_proj"]
    model.set_experts_implementation("eager")
    stack, (x, chosen, weights) = first_call(model, inputs)
    first = stack.gate_up_proj
    for expert in chosen.unique().tolist():

        def output(error, token, expert=expert):
            """The change of weights adds `error` to this token's outputs."""
            change = torch.outer(x[token] / x[token].square().sum(), error)
            changed = first.index_add(0, torch.tensor([expert]), (change if stack.is_transposed else change.T)[None])
            return functional_call(stack, {"gate_up_proj": changed}, tuple(t[[token]] for t in (x, chosen, weights)))

        zeros, tokens = torch.zeros(len(found[expert].matrix)), torch.where(chosen == expert)[0].tolist()
        expected = sum(squared(jacobian(lambda e, t=t: output(e, t), zeros, vectorize=True)) for t in tokens)
        assert tiny.error(found[expert].matrix, expected / weights.square().mean()) < 1e-3


def test_medium_effort_does_without_in_a_fine_format(quantize):
    assert quantize(tiny.build("llama"), words(2, 0), "medium")[1]["model.layers.0.mlp.up_proj.weight"] is None


def test_slopes_need_no_autograd_from_the_caller():
    with torch.inference_mode():
        x = torch.randn(5, 7)
        assert torch.equal(mlp_hessian.slopes_of(torch.nn.ReLU(inplace=True), x), (x > 0).float())
