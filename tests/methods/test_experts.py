"""Fused experts are calibrated on the tokens that were routed to each."""

from copy import deepcopy

import pytest
import tiny
import torch
import transformers as tf

import hfquant
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.calibration import experts
from hfquant.pipeline.in_memory import calibrator
from hfquant.recipes.plan import make_plan
from hfquant.targets.recipes import load_recipe

pytestmark = pytest.mark.usefixtures("no_gradients")


def gpt_oss():
    """Its experts are transposed, have biases, and interleave the gate with the values."""
    config = tf.GptOssConfig(**tiny.DECODER, head_dim=32, num_local_experts=4, num_experts_per_tok=2)
    model = tf.GptOssForCausalLM(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.normal_(0, 0.1)
    return model


MODELS = {"mixtral": lambda: tiny.build("mixtral"), "gpt-oss": gpt_oss}


def words(count, seed):
    """From a vocabulary of 16, so that the first layer's inputs span few directions."""
    return {"input_ids": torch.randint(5, 21, (count, 32), generator=torch.Generator().manual_seed(seed))}


def first_call(model, inputs):
    stack, calls = model.model.layers[0].mlp.experts, []
    with stack.register_forward_pre_hook(lambda _, args: calls.append(args)):
        model(**inputs)
    return stack, calls[0]


@pytest.mark.parametrize("kind", MODELS)
def test_a_hessian_predicts_the_output_error_of_its_own_expert(kind, monkeypatch):
    monkeypatch.setattr(experts, "PRIOR_TOKENS_PER_COLUMN", 0)
    model, inputs = MODELS[kind](), words(8, 0)
    jobs = list(filter(experts.is_routed, make_plan(FloatWeights.in_memory(model), load_recipe("int4")).jobs))
    found = {job.weight.name: job for job, _ in experts.routed_hessians(jobs, calibrator(model, [inputs])(1))}
    job, (stack, arguments) = found["model.layers.0.mlp.experts.down_proj"], first_call(model, inputs)
    assert len(found) == 4
    for expert in range(4):
        changed, error = deepcopy(stack), torch.randn(64, 136)
        changed.down_proj[expert] += error.T if stack.is_transposed else error
        measured = (changed(*arguments) - stack(*arguments)).square().sum() / arguments[2].square().mean()
        predicted = float(torch.trace(error @ job.expert_hessian(expert) @ error.T))
        assert predicted == pytest.approx(float(measured), rel=1e-3)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("method", ["int4", "int4-uniform", "pq", "trellis"])
def test_calibration_lowers_the_experts_error_on_other_text(kind, method):
    model, errors = MODELS[kind](), []
    stack, arguments = first_call(model, words(4, 1))
    for feedback in (False, True):
        skip = {"kind": ["linear", "embedding"], "skip": True}
        recipe = {"method": method, "options": {"feedback": feedback}, "rules": [skip]}
        copy = hfquant.quantize(deepcopy(model), recipe, calibration=[words(16, 0)] if feedback else None)
        errors.append(tiny.error(copy.model.layers[0].mlp.experts(*arguments), stack(*arguments)))
    # With inputs in about a quarter of the directions, GPTQ leaves about a quarter of the squared error.
    assert errors[1] < 0.75 * errors[0]
