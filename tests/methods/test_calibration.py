"""Layers that are called several times, and the settings that a forward pass changes."""

import contextvars
import copy
from contextlib import contextmanager, nullcontext
from dataclasses import astuple

import pytest
import tiny
import torch
import transformers
from matrices import normal
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode
from transformers.pytorch_utils import Conv1D

import hfquant
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.calibration import block_weights, repeated
from hfquant.methods.calibration.sensitivity import measure_sensitivity
from hfquant.methods.int4 import RoundInt4
from hfquant.pipeline.in_memory import calibrator
from hfquant.recipes.plan import make_plan
from hfquant.recipes.static_ranges import settle_ranges
from hfquant.targets.recipes import load_recipe

DATA = [normal(96, 64, seed=seed) for seed in range(3)]


class Pair(nn.Module):
    """Two layers, which may be one module or share one weight, and a function that says how they are called."""

    def __init__(self, run, share=None):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.run = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False), run
        if share == "module":
            self.b = self.a
        elif share == "weight":
            self.b.weight = self.a.weight

    def forward(self, x):
        return self.run(self, x)


def plan_of(model, recipe):
    return make_plan(FloatWeights.in_memory(model), load_recipe(recipe), True)


@pytest.fixture
def hessians(monkeypatch):
    seen, encode = {}, RoundInt4.encode
    monkeypatch.setattr(
        RoundInt4, "encode", lambda self, job, h: encode(self, job, seen.setdefault(job.weight.name, h))
    )
    return seen


@pytest.fixture(params=["decoded", "kernel"])
def with_and_without_kernels(request, monkeypatch):
    if request.param == "kernel":
        monkeypatch.setattr(block_weights, "KERNEL_PAYS_FROM", 0)


@torch.no_grad()
def hessian_of(model, name, data):
    rows, weight, model = [], name, copy.deepcopy(model)
    for module in model.modules():
        if getattr(module, "weight", None) is model.get_parameter(weight):
            module.register_forward_pre_hook(lambda _, args: rows.append(args[0].flatten(0, -2).double()))
    for batch in data:
        model(batch)
    x = torch.cat(rows)
    return x.T @ x / len(x)


def is_last(x):
    return torch.equal(x, DATA[-1])


@pytest.mark.parametrize(
    ("run", "share"),
    [
        (lambda m, x: m.b(m.a(5 * m.a(x).relu())), None),
        (lambda m, x: m.b(5 * m.a(x).relu()), "module"),
        (lambda m, x: m.b(5 * m.a(x).relu()), "weight"),
        (lambda m, x: m.b(m.a(5 * m.a(x)) if is_last(x) else m.a(x)), None),
        (lambda m, x: m.a(5 * m.b(x)) if is_last(x) else m.b(m.a(x)), None),
    ],
    ids=["loop", "two names", "tied", "in one batch", "in another order"],
)
def test_a_hessian_covers_every_call(run, share, hessians):
    model = Pair(run, share)
    expected = hessian_of(model, "a.weight", DATA)
    hfquant.quantize(model, "int4", calibration=DATA)
    assert tiny.error(hessians["a.weight"], expected) < 1e-5
    assert all(hessian is not None for hessian in hessians.values())


def test_alberts_shared_block_in_several_passes(hessians, monkeypatch):
    monkeypatch.setattr(repeated, "HESSIAN_BYTES", 2 * 4 * 64**2)
    config = transformers.AlbertConfig(**tiny.TEXT | {"num_hidden_layers": 3}, embedding_size=64, initializer_range=0.2)
    model, ids = transformers.AlbertModel(config).eval(), torch.randint(5, 300, (2, 4, 16))
    shared = [name for name, p in model.named_parameters() if "albert_layers" in name and p.ndim == 2]
    expected = {name: hessian_of(model, name, ids) for name in shared}
    hfquant.quantize(model, {"method": "int4"}, calibration=[{"input_ids": batch} for batch in ids])
    assert len(shared) == 6 and all(tiny.error(hessians[name], expected[name]) < 1e-5 for name in shared)


@pytest.mark.parametrize("layer", [nn.Linear, Conv1D])
def test_a_wide_layer_passes_on_what_it_will_give_once_loaded(layer, hessians):
    """The kernel rounds its inputs, so the decoded weight would give another Hessian."""
    torch.manual_seed(0)
    model, data = nn.Sequential(layer(256, 256), nn.Linear(256, 8)), [normal(96, 256, seed=seed) for seed in range(3)]
    nn.init.normal_(model[0].bias, std=0.1)
    hfquant.quantize(model, "int4", calibration=data)
    with torch.no_grad():
        x = model[0](torch.cat(data)).double()
    assert tiny.error(hessians["1.weight"], x.T @ x / len(x)) < 1e-5


def test_an_input_that_changes_in_place_between_two_layers(hessians):
    hfquant.quantize(Pair(lambda m, x: m.a(y := x.clone()) + m.b(y.mul_(3))), "int4", calibration=DATA)
    assert tiny.error(hessians["b.weight"], 9 * hessians["a.weight"]) < 1e-5


@pytest.mark.parametrize("share", ["module", "weight"])
def test_ranges_cover_every_call(share):
    model = Pair(lambda m, x: m.a(x) + m.b(20 * x), share)
    (job,) = settle_ranges(plan_of(model, {"method": "row-int8"}), calibrator(model, DATA)(1)).jobs
    assert job.observed.peak == pytest.approx(20 * float(torch.cat(DATA).abs().max()))


@pytest.mark.parametrize("share", [None, "module", "weight"])
def test_two_half_calls_are_as_sensitive_as_one_whole(share):
    def sensitivity(model):
        return astuple(measure_sensitivity(plan_of(model, "int4").jobs, calibrator(model, DATA)(1))["a.weight"])[:2]

    twice = Pair(lambda m, x: (m.a(x) + (m.b if share else m.a)(x)) / 2, share)
    assert sensitivity(twice) == pytest.approx(sensitivity(Pair(lambda m, x: m.a(x))), rel=1e-3)


class FunctionMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


class DispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


VARIABLE = contextvars.ContextVar("variable", default="unset")


@contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


CONTEXTS = {
    "autocast": lambda: torch.autocast("cpu", torch.float16),
    "grad": torch.enable_grad,
    "inference": torch.inference_mode,
    "device": lambda: torch.device("meta"),
    "default device": lambda: setting(lambda: None, torch.set_default_device, "meta"),
    "dtype": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "function mode": FunctionMode,
    "no subclasses": torch._C.DisableTorchFunctionSubclass,
    "dispatch mode": DispatchMode,
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "variable": lambda: setting(VARIABLE.get, VARIABLE.set, "inside"),
}


def state():
    made = torch.ones(2, 2) @ torch.ones(2, 2)
    modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack(), is_in_torch_dispatch_mode()
    flags = torch.is_grad_enabled(), torch.backends.cuda.flash_sdp_enabled(), torch._C._is_torch_function_enabled()
    return made.dtype, made.device, made.is_inference(), torch.get_autocast_dtype("cpu"), modes, flags, VARIABLE.get()


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("name", CONTEXTS)
@pytest.mark.usefixtures("with_and_without_kernels")
def test_each_pass_and_the_caller_keep_their_own_settings(name, fails, monkeypatch):
    seen, encode = {"before": set(), "inside": set(), "after": set(), "encoding": set()}, RoundInt4.encode

    def run(model, x):
        seen["before"].add(state())
        with CONTEXTS[name]():
            x = model.a(x)
            seen["inside"].add(state())
            if fails and seen["encoding"]:
                raise ZeroDivisionError
        seen["after"].add(state())
        return model.b(x.float())

    monkeypatch.setattr(RoundInt4, "rounds_two_sided", False)  # its pass has gradients on, and the next test covers it
    monkeypatch.setattr(RoundInt4, "encode", lambda *given: seen["encoding"].add(state()) or encode(*given))
    with setting(VARIABLE.get, VARIABLE.set, "the caller's"):
        before = state()
        with torch.no_grad():
            outside = state()
            with CONTEXTS[name]():
                inside = state()
        with pytest.raises(ZeroDivisionError) if fails else nullcontext():
            hfquant.quantize(Pair(run), "int4", calibration=DATA)
        assert state() == before
    assert seen == {"before": {outside}, "inside": {inside}, "after": {outside}, "encoding": {outside}}


@pytest.mark.parametrize("name", [*CONTEXTS, "in place"])
@pytest.mark.usefixtures("with_and_without_kernels")
def test_the_pass_for_gradients_takes_any_model_and_leaves_the_callers_settings(name):
    def run(model, x):
        with CONTEXTS.get(name, nullcontext)():
            x = model.a(x)
        return model.b(x.float().sigmoid().mul_(2) if name == "in place" else x.float())

    model, before = Pair(run), state()
    output = torch.no_grad()(lambda: model(DATA[0]))
    expected = output()
    hfquant.quantize(model, "int4", calibration=DATA)
    assert state() == before and all(parameter.grad is None for parameter in model.parameters())
    assert tiny.error(output(), expected) < 0.2  # two layers in series, each off by 9%


def test_inputs_whose_squares_underflow_are_rounded_to_nearest():
    def parts(recipe, **data):
        torch.manual_seed(0)
        return hfquant.quantize(nn.Sequential(nn.Linear(1280, 64)), recipe, **data).state_dict()

    found, expected = parts("int4", calibration=[normal(4, 1280) * 3e-22]), parts("int4-rounded")
    assert all(torch.equal(found[name], part) for name, part in expected.items())


@pytest.mark.parametrize("recipe", ["int8-dynamic", "int4", "int8-static"])
def test_a_callers_autocast_does_not_reach_the_rounding(recipe):
    def parts():
        return hfquant.quantize(Pair(lambda m, x: m.a(x) + m.b(x)), recipe, calibration=DATA).state_dict()

    with torch.autocast("cpu", torch.bfloat16):
        found = parts()
    assert all(torch.equal(found[name], part) for name, part in parts().items())


def test_one_massive_token_does_not_drown_the_hessian(hessians):
    data = [batch.clone() for batch in DATA]
    data[0][0, 5] = 1e4
    hfquant.quantize(Pair(lambda m, x: m.b(m.a(x))), "int4", calibration=data)
    usual = hessian_of(Pair(lambda m, x: m.a(x)), "a.weight", DATA)
    assert hessians["a.weight"].trace() < 1.2 * usual.trace()  # it counts as 32 of the 288 tokens
