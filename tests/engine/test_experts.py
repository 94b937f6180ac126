"""Mixtures of experts, in the engine and in their quantized layer, against loops over decoded weights."""

import copy

import pytest
import torch
import transformers
from engine_checks import lively, ran_natively, with_engine
from matrices import RECIPES, normal
from tiny import error
from tiny_decoders import MIXTURES, SIZES, TOKENS, agree, decoder, falls_back, ids, pair

import hfquant
from hfquant.layers import editing
from hfquant.layers.experts import QuantizedExperts

FORMATS = {name: recipe for name, recipe in RECIPES.items() if name != "int8-static"}
# Mixtures that the engine has no file for, each with another layout of its experts.
OTHERS = {
    "olmoe": {"intermediate_size": 48, "num_experts": 4, "num_experts_per_tok": 2},
    "aria_text": {"intermediate_size": 48, "moe_num_experts": 4, "moe_topk": 2, "num_key_value_heads": 2},
    "nemotron_h": {
        "layers_block_type": ["attention", "moe"],
        "n_routed_experts": 4,
        "moe_intermediate_size": 48,
        "moe_shared_expert_intermediate_size": 48,
        "num_key_value_heads": 2,
    },
    "jetmoe": {"intermediate_size": 48, "num_local_experts": 4, "num_key_value_heads": 2, "kv_channels": 16},
}


def other(family):
    sizes = {name: size for name, size in SIZES.items() if (family, name) != ("jetmoe", "num_attention_heads")}
    config = transformers.AutoConfig.for_model(family, **TOKENS | sizes | OTHERS[family])
    return lively(transformers.AutoModelForCausalLM.from_config(config))


def experts_of(model):
    return next(module for module in model.modules() if isinstance(module, QuantizedExperts))


def own_loop(experts, *arguments):
    """transformers' loop over the experts, which multiplies by each through the dense layers' kernel."""
    return experts.float_class.forward(experts, *arguments)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@torch.no_grad()
def test_the_layer_equals_the_models_own_loop_in_every_format(family, name):
    model = hfquant.quantize(
        decoder(family, intermediate_size=48, hidden_size=80), FORMATS[name], calibration=[{"input_ids": ids(8, 32)}]
    )
    experts = experts_of(model)
    for tokens in (1, 2, 5, 40, 700):  # the last gives an expert more tokens than one task takes
        chosen = normal(tokens, experts.num_experts).topk(2).indices
        arguments = normal(tokens, 80), chosen, normal(tokens, 2, seed=1)
        assert experts.kernel("down_proj").routed_linear(normal(tokens, 48), chosen, experts.num_experts) is not None
        assert error(experts(*arguments), own_loop(experts, *arguments)) < 2e-3  # a last bit can tip a rounding


@pytest.mark.parametrize("family", OTHERS)
@torch.no_grad()
def test_any_other_mixture_runs_without_decoding_its_experts(family, monkeypatch):
    source, x = other(family), ids(2, 12)
    model = hfquant.quantize(copy.deepcopy(source))
    monkeypatch.setattr(editing, "decode", lambda *_: pytest.fail("a weight was decoded"))
    errors = (model(x).logits - (expected := source(x).logits)).norm(dim=-1) / expected.norm(dim=-1)
    assert 0 < errors.median() < 0.1  # the median, since a near tie sends a token to another expert


@torch.no_grad()
def test_a_choice_that_is_no_expert_adds_nothing():
    experts = experts_of(hfquant.quantize(decoder("mixtral")))
    x, weights = normal(3, 72), torch.ones(3, 2)
    found = experts(x, torch.tensor([[0, 3], [3, 3], [2, 1]]), weights)
    assert not found[1].any() and torch.equal(found[:1], experts(x[:1], torch.tensor([[0]]), weights[:1, :1]))


def test_gradients_reach_the_tokens_and_the_router():
    model = hfquant.quantize(decoder("gpt_oss"))
    with pytest.warns(UserWarning, match="Gradients are on"):
        model(x := ids(2, 9), labels=x).loss.backward()
    mlp = model.model.layers[0].mlp
    assert all(
        x.grad.any()
        for x in (mlp.router.weight, mlp.experts.down_proj_bias, model.model.layers[0].input_layernorm.weight)
    )


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ("fp8", "row-int8")])
@torch.no_grad()
def test_the_engine_runs_experts_in_every_format(name):
    source, x = decoder("granitemoe", intermediate_size=48, hidden_size=80), ids(3, 150)
    native, plain = with_engine(source, FORMATS[name], calibration=[{"input_ids": ids(8, 32)}])
    found, expected, exact = (model(x).logits for model in (native, plain, source))
    assert ran_natively(native) and (found - expected).norm() < (expected - exact).norm()
    assert torch.equal(native(x[1:2, :3]).logits, found[1:2, :3])


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_experts_wider_than_one_product(family):
    agree(
        *pair(
            family, intermediate_size=600, num_hidden_layers=1, **({"layer_types": None} if family == "gpt_oss" else {})
        ),
        ids(2, 120),
    )


@pytest.mark.parametrize("family", MIXTURES)
def test_router_logits_take_the_plain_layers(family):
    falls_back(*pair(family), "output_router_logits", ids(2, 5), output_router_logits=True)
