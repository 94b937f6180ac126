"""`explain` names the one cause that decides, and following its cure brings the engine back."""

import pytest
import torch
from architectures import tiny_model
from engine_checks import ran_natively
from tiny_decoders import decoder, ids, pair
from transformers import DynamicCache

import hfquant
from hfquant.engine import program
from hfquant.kernels import cpu


@pytest.fixture
def native():
    return pair("llama", recipe="int8-dynamic")[0]


def test_each_cause_in_turn_as_the_one_before_is_cured(native):
    hook = native.model.norm.register_forward_hook(lambda *_: None)
    native.bfloat16().config.rms_norm_eps *= 2
    assert "computes in bfloat16" in hfquant.explain(native)
    assert "config.rms_norm_eps changed after loading. Set it back" in hfquant.explain(native.to(torch.float32))
    native.config.rms_norm_eps /= 2
    assert "model.norm has a hook. Remove it" in hfquant.explain(native)
    hook.remove()
    assert "runs in the engine" in hfquant.explain(native)


def test_a_missing_library_comes_before_all_else(native, monkeypatch):
    monkeypatch.setattr(cpu, "backend", lambda: None)
    monkeypatch.setattr(program, "supported", list)
    monkeypatch.setattr(program, "why_unsupported", lambda: "its C library was not built")
    native.bfloat16().model.norm.register_forward_hook(lambda *_: None)
    assert "its C library was not built" in hfquant.explain(native)


def test_switching_the_engine_off_is_not_blamed_where_it_would_not_run(monkeypatch):
    monkeypatch.setenv("HFQUANT_FUSE", "0")
    assert "does not support this class" in hfquant.explain(hfquant.quantize(tiny_model("opt")))
    assert "no quantized layer" in hfquant.explain(decoder("llama"))


def test_a_static_cache_is_blamed_and_not_the_mask_that_comes_with_it(native):
    native.generate(ids(1, 4), max_new_tokens=2, cache_implementation="static", disable_compile=True)
    assert "its cache is a StaticCache. Pass a plain DynamicCache" in hfquant.explain(native)
    native(ids(1, 4), cache=DynamicCache())
    assert ran_natively(native) and "latest" not in hfquant.explain(native)


def test_with_labels_the_base_model_still_runs_in_the_engine(native):
    native(x := ids(1, 4), labels=x)
    assert "only LlamaModel did, because the engine does not take the argument labels" in hfquant.explain(native)


def test_a_default_device_is_not_taken_for_autocast(native):
    with torch.device("cpu"):
        native(ids(1, 4))
    assert "a default device" in hfquant.explain(native)


def test_a_compiled_model_runs_layer_by_layer(native):
    assert "torch.compile" in hfquant.explain(torch.compile(native, backend="eager"))
    assert "runs in the engine" in hfquant.explain(native)
    native.compile(backend="eager")
    assert "torch.compile" in hfquant.explain(native)


def test_a_replaced_forward_is_not_taken_for_a_gpu():
    base = pair("llama", "", "int8-dynamic")[0]
    base.forward = lambda **arguments: type(base).forward(base, **arguments)
    assert "its forward is replaced" in hfquant.explain(base)
