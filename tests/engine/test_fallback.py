"""A quantized model is still an ordinary one: what the engine cannot do, the plain layers do, and `explain` says why.

test_changed_models.py has the changes to a model and to its code.
"""

import copy
import inspect
import pickle
import warnings

import peft
import pytest
import tiny
import torch
import transformers
from architectures import tiny_model
from engine_checks import assert_same, ran_natively, with_engine
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import hfquant
from hfquant.engine.attach import detach_engine

IDS = torch.randint(5, tiny.VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(1))
pytestmark = pytest.mark.filterwarnings("ignore:Gradients are on")


@pytest.fixture(params=["bert", "llama"])
def folder(request, converted):
    return converted(request.param)


@pytest.fixture
def native(folder):
    """It has already run in the engine, with keys and values in float32 as on the plain layers."""
    hfquant.set_kv_cache_bits(model := hfquant.from_pretrained(folder), 32)
    assert call(model).isfinite().all() and ran_natively(model)
    return model


@pytest.fixture
def plain(folder):
    detach_engine(model := hfquant.from_pretrained(folder))
    return model


@torch.no_grad()
def call(model, **options):
    return model(IDS, **options)[0]


def declined(model, reason):
    assert reason in hfquant.explain(model)
    return True


def agree(found, expected):
    """Between the two paths, where the last bit of a norm may tip a rounding."""
    return found.dtype == expected.dtype and found.shape == expected.shape and tiny.error(found, expected) < 5e-3


def test_it_is_on_by_default_and_forward_keeps_its_signature(native, plain):
    assert hfquant.explain(native).startswith(f"{type(native).__name__} runs in the engine (")
    assert agree(call(native), call(plain)) and inspect.signature(native.forward) == inspect.signature(plain.forward)


def test_it_can_be_switched_off(folder, plain, monkeypatch):
    monkeypatch.setenv("HFQUANT_FUSE", "0")
    model = hfquant.from_pretrained(folder)
    assert "forward" not in vars(model) and torch.equal(call(model), call(plain))
    assert declined(model, "layer by layer") and declined(model, "HFQUANT_FUSE is 0")


def test_other_architectures_and_modules_run_layer_by_layer():
    assert declined(hfquant.quantize(tiny_model("opt")), "does not support this class")
    assert declined(hfquant.quantize(nn.Linear(64, 64)), "only transformers models")


def test_a_supported_model_without_the_engine_says_why(plain):
    assert declined(plain, "loaded without the engine")
    assert declined(plain.dequantize(), "no quantized layer")


@torch.no_grad()
def test_a_users_own_forward_runs_once_a_call_around_the_engine(source):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.seen = transformers.AutoModel.from_pretrained(source("bert")), []

        def forward(self, ids):
            self.seen.append(y := self.encoder(ids)[0])
            return y

    model, hooked = hfquant.quantize(Wrapper().eval()), []
    model.encoder.register_forward_hook(lambda *_: hooked.append(True))
    model(IDS), model(IDS)
    assert [type(y) for y in model.seen] == [torch.Tensor] * 2 and len(hooked) == 2
    assert ran_natively(model.encoder) and hfquant.explain(model).startswith("BertModel runs in the engine")


def test_gradients_flow_with_one_warning(native, plain):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for model in (native, native, plain, plain):
            model(IDS)[0].square().sum().backward()
    assert ["torch.no_grad()" in str(warning.message) for warning in caught] == [True]
    pairs = [
        (a.grad, b.grad) for a, b in zip(native.parameters(), plain.parameters(), strict=True) if b.grad is not None
    ]
    assert pairs and all(torch.equal(*pair) for pair in pairs) and declined(native, "gradients are on")


@pytest.mark.filterwarnings("error")
def test_a_frozen_model_needs_no_no_grad(native):
    assert torch.equal(native.requires_grad_(False)(IDS)[0], call(native))
    native(IDS)
    assert ran_natively(native)


def test_gradients_reach_the_inputs_of_a_frozen_model(native, plain):
    x = torch.randn(2, 12, 64, requires_grad=True)
    found, expected = (
        torch.autograd.grad(model.requires_grad_(False)(inputs_embeds=x)[0].square().sum(), x)[0]
        for model in (native, plain)
    )
    assert torch.equal(found, expected)


@torch.no_grad()
def test_forward_derivatives_are_not_dropped(source):
    tangents = []
    for model in with_engine(transformers.AutoModel.from_pretrained(source("bert"), attn_implementation="eager")):
        with forward_ad.dual_level():
            weight = model.embeddings.LayerNorm.weight
            dual = {"embeddings.LayerNorm.weight": forward_ad.make_dual(weight, torch.ones_like(weight))}
            tangents.append(forward_ad.unpack_dual(torch.func.functional_call(model, dual, IDS)[0]).tangent)
    assert tangents[0] is not None and torch.equal(*tangents)


def test_training_mode_drops_out_as_the_plain_layers_do(native, plain):
    expected, results = call(native), []
    for model in (native, plain):
        torch.manual_seed(0)
        results.append(call(model.train()))
    assert torch.equal(*results) and declined(native, "training mode")
    assert torch.equal(call(native.eval()), expected) and ran_natively(native)


def test_an_adapter_takes_effect_and_unloads_or_merges(native, plain):
    before, adapted = call(native), []
    for model in (native, plain):
        torch.manual_seed(0)
        adapted.append(peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).eval())
    expected = call(adapted[1])
    assert torch.equal(call(adapted[0]), expected) and tiny.error(expected, before) > 0.01
    assert declined(adapted[0], "has an adapter. Merge it")
    unloaded, merged = copy.deepcopy(adapted[0]).unload(), adapted[0].merge_and_unload()
    assert torch.equal(call(unloaded), before) and ran_natively(unloaded)
    assert agree(call(merged), call(adapted[1].merge_and_unload())) and ran_natively(merged)


@pytest.mark.parametrize("edit", ["codes", "scales", "weight"])
@torch.no_grad()
def test_an_edit_to_a_quantized_weight_takes_effect(native, plain, edit):
    before = call(native)
    for table in (model.get_input_embeddings() for model in (native, plain)):
        {"codes": table.weight_codes, "scales": table.weight_scale, "weight": table.weight}[edit][IDS[0, 0]] *= -1
    assert agree(call(native), call(plain)) and ran_natively(native) and tiny.error(call(native), before) > 0.05


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_another_dtype_and_back(native, plain, dtype):
    assert torch.equal(call(native.to(dtype)), call(plain.to(dtype))) and declined(native, f"in {str(dtype)[6:]}, and")
    assert agree(call(native.to(torch.float32)), call(plain.to(torch.float32))) and ran_natively(native)


def test_autocast(native, plain):
    with torch.autocast("cpu"):
        assert torch.equal(call(native), call(plain))
    assert declined(native, "autocast")


def test_explaining_under_autocast_does_not_cost_the_engine(folder):
    model = hfquant.from_pretrained(folder)
    with torch.autocast("cpu"):
        hfquant.explain(model)
    assert call(model).isfinite().all() and ran_natively(model)


def test_a_counter_of_operations_sees_the_layers(native, plain):
    counts = []
    for model in (native, plain):
        with FlopCounterMode(display=False) as counter:
            call(model)
        counts.append(counter.get_flop_counts())
    assert counts[0] == counts[1]


def test_a_model_first_called_in_inference_mode_runs_outside_it(folder):
    model = hfquant.from_pretrained(folder)
    with torch.inference_mode():
        expected = model(IDS)[0]
    found = call(model)
    assert torch.equal(found, expected) and not found.is_inference() and ran_natively(model)


def test_the_first_call_draws_no_random_numbers(folder):
    model, state = hfquant.from_pretrained(folder), torch.get_rng_state()
    call(model)
    assert torch.equal(torch.get_rng_state(), state) and ran_natively(model)


@pytest.mark.parametrize(
    "arguments",
    [
        {"made_up": 1},
        {"attention_mask": torch.rand(2, 1, 12, 12, generator=torch.Generator().manual_seed(0))},
    ],
    ids=["made up", "a mask for each query"],
)
def test_an_argument_that_it_does_not_know(native, plain, arguments):
    assert torch.equal(call(native, **arguments), call(plain, **arguments)) and declined(
        native, "Its latest call did not"
    )


@pytest.mark.parametrize("is_causal", [False, True])
def test_an_argument_that_turns_the_attention(native, plain, is_causal):
    before = call(native)
    assert agree(call(native, is_causal=is_causal), call(plain, is_causal=is_causal))
    assert torch.equal(call(native), before) and ran_natively(native)


@torch.no_grad()
def test_labels_give_a_loss(converted):
    model = hfquant.from_pretrained(converted("llama"))
    expected = nn.functional.cross_entropy(call(model)[:, :-1].flatten(0, 1), IDS[:, 1:].flatten())
    assert model(IDS, labels=IDS).loss == pytest.approx(float(expected), rel=1e-5)


BAD_CALLS = {
    "no ids": lambda model: model(),
    "ids twice": lambda model: model(IDS, input_ids=IDS),
    "an id too large": lambda model: model(IDS + tiny.VOCABULARY),
    "a negative id": lambda model: model(-IDS),
    "float ids": lambda model: model(IDS.float()),
    "a list": lambda model: model(IDS.tolist()),
    "too few positions": lambda model: model(IDS, position_ids=torch.arange(5)[None]),
    "too many arguments": lambda model: model(IDS, *[None] * 20),
}


@torch.no_grad()
def test_a_bad_call_raises_what_the_plain_layers_raise(native, plain):
    for bad_call in BAD_CALLS.values():
        with pytest.raises(Exception) as expected:
            bad_call(plain)
        with pytest.raises(expected.type) as found:
            bad_call(native)
        assert str(found.value) == str(expected.value)


@pytest.mark.parametrize("in_config", [False, True])
@torch.no_grad()
def test_hidden_states_come_from_the_engine_even_after_the_plain_layers_gave_some(native, plain, in_config):
    before = call(native)
    native.config.output_hidden_states = plain.config.output_hidden_states = in_config
    type(native).forward(native, IDS, output_hidden_states=True)  # which leaves its hooks in place
    found, expected = (model(IDS, **{} if in_config else {"output_hidden_states": True}) for model in (native, plain))
    assert ran_natively(native) and len(found.hidden_states) == len(expected.hidden_states) == 3
    assert torch.equal(found[0], before)
    native.config.output_hidden_states = False
    assert torch.equal(call(native), before) and ran_natively(native)


@torch.no_grad()
def test_tuples(native, plain):
    assert [type(x) for x in native(IDS, return_dict=False)] == [type(x) for x in plain(IDS, return_dict=False)]
    assert ran_natively(native)
    assert_same(native(IDS, return_dict=None), plain(IDS, return_dict=None), 0.01)


def test_torch_compile_takes_the_whole_graph(native, plain):
    assert agree(call(torch.compile(native, fullgraph=True, backend="eager")), call(plain))
    torch.compiler.reset()
    assert call(native).isfinite().all() and ran_natively(native)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deep", "pickle"]
)
@torch.no_grad()
def test_a_copy_has_an_engine_of_its_own(native, clone):
    before, other = call(native), clone(native)
    assert torch.equal(call(other), before) and ran_natively(other)
    other.get_input_embeddings().weight_scale.neg_()
    assert tiny.error(call(other), before) > 0.1 and torch.equal(call(native), before)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_shallow_copy_runs_as_itself(converted, kind):
    model = hfquant.from_pretrained(converted(kind))
    before, other = tiny.output(model), copy.copy(copy.copy(model))
    assert torch.equal(tiny.output(other), before) and ran_natively(other)
    other.generation_config = transformers.GenerationConfig(max_new_tokens=2, min_new_tokens=2, bos_token_id=0)
    assert other.generate(IDS).shape[1] == 2 + (IDS.shape[1] if kind == "llama" else 1)
    other._modules = dict(other._modules)
    other.lm_head = nn.Linear(64, 3)
    assert tiny.output(other).shape[-1] == 3 and torch.equal(tiny.output(model), before)


def test_a_copy_remembers_that_its_config_was_changed(native):
    native.config.hidden_act = "relu"  # which the modules, being built, do not follow
    assert declined(copy.deepcopy(native), "config.hidden_act changed")


def test_saving_keeps_the_engine_and_so_does_loading_again(folder, tmp_path):
    before = call(native := hfquant.from_pretrained(folder))
    native.save_pretrained(tmp_path)
    for model in (native, hfquant.from_pretrained(tmp_path)):
        assert torch.equal(call(model), before) and ran_natively(model)


def test_a_dequantized_model_is_transformers_own(native, plain):
    native.dequantize(), plain.dequantize()
    assert not any("forward" in vars(module) for module in native.modules())
    assert torch.equal(call(native), call(plain))


@torch.no_grad()
def test_new_tokens(native, plain):
    for model in (native, plain):
        torch.manual_seed(0)
        model.resize_token_embeddings(tiny.VOCABULARY + 9, mean_resizing=False)
    ids = IDS.index_fill(1, torch.tensor([3]), tiny.VOCABULARY + 8)
    assert agree(native(ids)[0], plain(ids)[0]) and ran_natively(native)


def test_a_device_map_of_the_cpu(folder):
    model = hfquant.from_pretrained(folder, device_map="cpu")
    assert torch.equal(call(model), call(hfquant.from_pretrained(folder))) and ran_natively(model)


def test_a_device_map_that_offloads(converted, tmp_path):
    places = {"embeddings": "cpu", "encoder": "disk", "pooler": "cpu"}
    model = hfquant.from_pretrained(converted("bert"), device_map=places, offload_folder=tmp_path)
    assert agree(call(model), call(hfquant.from_pretrained(converted("bert")))) and declined(model, "layer by layer")


STATE_OF_THE_PROCESS = """
import os, sys, warnings, hfquant, torch, transformers as tf
from transformers import masking_utils, modeling_utils

ids = torch.arange(5, 17)[None]

@torch.no_grad()
def use(model):
    model(ids)
    if model.can_generate():
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=2)
    return model

def state():
    places = ("torch.nn", "transformers.models", "transformers.generation", "transformers.cache_utils",
              "transformers.modeling_utils", "transformers.masking_utils", "transformers.activations")
    found = {}
    for name, module in list(sys.modules.items()):
        for key, value in vars(module).items() if name == "torch" or name.startswith(places) else ():
            if callable(value):
                found[name, key] = value
            if isinstance(value, type) and value.__module__ == name:
                found[name, key, "members"] = {k: id(v) for k, v in vars(value).items() if callable(v)}
    hooks = torch.nn.modules.module
    return found | {
        "attention": dict(modeling_utils.ALL_ATTENTION_FUNCTIONS),
        "masks": dict(masking_utils.ALL_MASK_ATTENTION_FUNCTIONS),
        "hooks": [dict(table) for key, table in vars(hooks).items() if key.startswith("_global") and table],
        "settings": (torch.get_num_threads(), torch.get_default_dtype(), torch.get_default_device(),
                     torch.is_grad_enabled(), dict(os.environ), torch.tensor(1e-42).mul(1).item()),
    }

floats = [use(tf.AutoModel.from_pretrained(sys.argv[1])), use(tf.AutoModelForCausalLM.from_pretrained(sys.argv[2]))]
before = state()
models = [use(hfquant.from_pretrained(folder)) for folder in sys.argv[3:]]
after = state()
assert all("runs in the engine" in hfquant.explain(model) for model in models)
for model, original in zip(models, floats):
    classes = [getattr(module, "float_class", type(module)) for module in model.modules()]
    assert classes == list(map(type, original.modules()))
changed = [key for key, value in before.items() if after.get(key) is not value and after.get(key) != value]
print(len(before) > 1000, changed)
"""


def test_loading_and_running_change_no_class_registry_or_global(source, converted, python):
    folders = [make(kind) for make in (source, converted) for kind in ("bert", "llama")]
    assert python(STATE_OF_THE_PROCESS, *folders).strip() == "True []"


@torch.no_grad()
def test_a_programs_own_attributes_cost_no_new_runner(native):
    expected, runner = native(IDS)[0], native.forward.verdict.runner
    for count in range(1000, 1003):
        native.requests, native.generation_config = count, object()
        assert torch.equal(native(IDS)[0], expected) and native.forward.verdict.runner is runner


@torch.no_grad()
def test_a_hook_that_comes_and_goes_costs_no_new_runner(native):
    expected, runner = native(IDS)[0], native.forward.verdict.runner
    for _ in range(2):
        with native.get_input_embeddings().register_forward_hook(lambda module, inputs, output: -output):
            assert not torch.equal(native(IDS)[0], expected)
        assert torch.equal(native(IDS)[0], expected) and native.forward.verdict.runner is runner


@torch.no_grad()
def test_a_vector_restrided_at_its_address(native, plain):
    native(IDS)
    for model in (native, plain):
        weight = next(parameter for name, parameter in model.named_parameters() if "norm" in name.lower())
        weight.data = weight.data[:1].expand(len(weight))
    assert torch.equal(native(IDS)[0], plain(IDS)[0])


@torch.no_grad()
def test_a_model_under_accelerates_hook_can_be_copied(native):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    expected = native(IDS)[0]
    add_hook_to_module(native, AlignDevicesHook("cpu"))
    assert torch.equal(copy.deepcopy(native)(IDS)[0], expected)
