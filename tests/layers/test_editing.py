"""A quantized weight reads as its decoded values do, and a write to it takes effect or raises."""

import copy
import ctypes

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matrices import normal
from torch import nn
from transformers.pytorch_utils import Conv1D

import hfquant
from hfquant.layers.lazy import LazyTensor
from hfquant.layers.swap import quantized_weights


class Experts(nn.Module):
    num_experts = 6

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 64, 64))


LAYERS = {
    "linear": lambda: nn.Linear(64, 64),
    "transposed": lambda: Conv1D(64, 64),
    "embedding": lambda: nn.Embedding(64, 64),
    "conv": lambda: nn.Conv2d(16, 32, 3),
    "experts": Experts,
}
WRITES = [
    "w[5] = 0",
    "w.data[5] = 0",
    "w[[1, 3]] = 2",
    "w[w > 0] = 0",
    "w[:, 3].mul_(0)",
    "w.data[5].zero_()",
    "w.transpose(-1, -2)[2].unsqueeze(0).detach()[0].fill_(3)",
    "w.view(-1)[7:90].add_(1)",
    "w.flatten()[3] = 9",
    "w.chunk(2)[1].neg_()",
    "[row.add_(i) for i, row in enumerate(w)]",
    "w.float().contiguous().cpu().clamp_(min=0)",
    "w.transpose(-1, -2).contiguous().zero_()",  # a copy
    "w.data += 1",
    "w.data = w.data + 1",
    "w.data = w.data[:3]",
    "w.mul_(-2)",
    "w[1].mul_(2)",
    "v = w[:2]; w.mul_(2); w[2:4] = v",
    "v = w[:2]; w.add_(1); v.mul_(3)",
    "v = w.data; v += 1; layer.weight.data = v",
    "v = w.data; w.add_(1); layer.weight.data = v",
    "v = w.data; w.mul_(2); (other := torch.zeros(1)).data = v; layer.weight.data = other",
    "v = w.data; w.data = w + 1; layer.weight.data = v",
    "v = w.detach(); w.data = w + 1; layer.weight.copy_(v)",
    "w.untyped_storage().fill_(0)",
    "ctypes.memset(w.data.data_ptr(), 0, 64)",
    "w.share_memory_().zero_()",
    "copy.copy(layer).weight = nn.Parameter(w + 1)",
    "twin = copy.copy(layer); twin._parameters = dict(twin._parameters); twin.weight = nn.Parameter(w + 1)",
    "torch.add(w, 1, out=w)",
    "torch.neg(w[1], out=w[0])",
    "torch._foreach_add_([w, w[0]], 1.0)",
    "nn.init.normal_(w)",
    "nn.init.orthogonal_(w)",
    "nn.init.zeros_(w[1])",
    "nn.functional.relu(w, inplace=True)",
    "w[0].apply_(abs)",
    "torch.from_dlpack(w[0]).zero_()",
    "layer.load_state_dict({'weight': torch.ones(w.shape)}, strict=False)",
    "layer.weight = nn.Parameter(w.transpose(-1, -2))",
]


def pair(kind):
    """A quantized layer, and a float one with its decoded values."""
    twin = LAYERS[kind]()
    layer = hfquant.quantize(copy.deepcopy(twin))
    assert isinstance(layer.weight, LazyTensor)
    twin.weight.data = layer.weight.clone()
    return layer, twin.requires_grad_(False)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", LAYERS)
def test_every_write_does_what_it_does_to_a_float_weight(kind, mode):
    layers = pair(kind)
    for statement in WRITES:
        found, expected = copies = copy.deepcopy(layers)
        for layer in copies:
            torch.manual_seed(0)
            names = {"layer": layer, "w": layer.weight, "torch": torch, "nn": nn, "copy": copy, "ctypes": ctypes}
            with mode():
                exec(statement, names)
        assert torch.allclose(found.weight, expected.weight, atol=1e-6), statement


@given(st.lists(st.sampled_from([".mT", "[1:]", "[None]", ".data", "[..., ::2]", ".flip(0)", ".movedim(0, -1)"])))
def test_a_write_through_any_chain_of_views(chain):
    found, expected = pair("transposed")
    for layer in (found, expected):
        eval("layer.weight" + "".join(chain[:6]), {"layer": layer}).add_(1)
    assert torch.equal(found.weight, expected.weight)


@pytest.mark.parametrize("statement", ["w.numpy()[5] = 0", "np.asarray(w[1])[:] = 0", "w.t_()", "w[0].data = w[1]"])
def test_a_write_that_cannot_take_effect_raises(statement):
    layer, twin = pair("linear")
    with pytest.raises(ValueError, match=r"read-only|memory"):
        exec(statement, {"w": layer.weight, "np": np})
    assert torch.equal(layer.weight, twin.weight) and list(quantized_weights(layer))


@pytest.mark.parametrize("kind", LAYERS)
def test_reads_agree_and_leave_the_weight_quantized(kind):
    layer, twin = pair(kind)
    reads = ["w.norm()", "w.double()", "w.abs().max()", "w.mT.norm(dim=0)", "w.mT.reshape(-1)", "w[1].mT.abs()"]
    reads = reads[:-1] if twin.weight.ndim == 2 else reads
    reads += ["w @ w.mT", "torch.cat([w, w])", "w.mT[1] * 2", "torch.tensor(np.array(w[:2]))", "copy.deepcopy(w[2:])"]
    for read in reads:
        found, expected = (eval(read, globals() | {"w": each.weight}) for each in (layer, twin))
        assert torch.allclose(found, expected, atol=1e-5), read
    layer.weight.data = layer.weight.data.cpu()
    (other := nn.Parameter()).data = layer.weight.data
    assert torch.equal(other, twin.weight)
    assert f"{layer.weight.flatten()[0]:.3f}" == f"{twin.weight.flatten()[0]:.3f}"
    assert list(quantized_weights(layer))


def test_whatever_takes_a_weights_memory_gets_its_values_or_raises(python):
    """In a process of its own, since the failure is a segmentation fault."""
    script = """
import copy, ctypes, io, pickle, numpy, torch, hfquant
from multiprocessing.reduction import ForkingPickler
from safetensors.torch import load, save
from torch.utils.dlpack import from_dlpack, to_dlpack

def at(address):
    return torch.frombuffer(bytearray(ctypes.string_at(address, w.nbytes)), dtype=w.dtype).view(w.shape)

original = hfquant.quantize(torch.nn.Linear(64, 64))
expected = original.weight.clone()
refused = ["other.data = w", "other = from_dlpack(to_dlpack(w))"]
served = [
    "other = w.share_memory_(); assert other.is_shared()",
    "other = torch.from_dlpack(w)",
    "other = torch.tensor(numpy.from_dlpack(w))",
    "other = at(w.data_ptr())",
    "other = at(w.const_data_ptr())",
    "other.set_(w.untyped_storage(), 0, w.shape, w.stride())",
    "other = pickle.loads(pickle.dumps(w))",
    "other = ForkingPickler.loads(ForkingPickler.dumps(w))",
    "other = load(save({'w': w}))['w']",
]
for view in ("layer.weight", "layer.weight.detach()", "layer.weight.contiguous()", "layer.weight.data"):
    for statement in refused + served:
        layer, other = copy.deepcopy(original), torch.zeros(64, 64)
        w = eval(view)
        try:
            exec(statement)
        except RuntimeError:
            assert statement in refused and view != "layer.weight.data" and not other.any(), (view, statement)
        else:
            assert torch.equal(other, expected), (view, statement)
        assert torch.equal(layer.weight, expected), (view, statement)
"""
    python(script)


def test_tied_layers_give_one_weight():
    model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 100), nn.Linear(64, 100))
    model[1].weight = model[0].weight
    hfquant.quantize(model)
    before = model[0].weight
    assert before is model[1].weight and before is not model[2].weight and before.is_cpu and not before.is_meta
    assert model.double()[0].weight.dtype == torch.float64


def test_replicas_for_data_parallel_use_their_own_tensors():
    layer, other = (hfquant.quantize(nn.Linear(64, 64, bias=False)) for _ in range(2))
    replicas, x = [layer._replicate_for_data_parallel() for _ in range(2)], normal(2, 64)
    for replica, source in zip(replicas, (layer, other), strict=True):
        vars(replica).update(source._parameters)
    assert torch.equal(replicas[0](x), layer(x)) and replicas[0](x).any()
    assert [torch.equal(replica(x), other(x)) for replica in replicas] == [False, True]


def test_a_write_reaches_tied_layers_and_is_saved_but_spares_copies(tmp_path):
    def make():
        model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 64), nn.Linear(64, 100, bias=False))
        model[2].weight = model[0].weight
        return model

    original, ids = hfquant.quantize(make()), torch.tensor([4, 5])
    model = copy.deepcopy(original)
    model[0].weight[5] = 0
    assert model[2].weight is model[0].weight and not model(ids)[:, 5].any() and original(ids)[:, 5].all()
    hfquant.save(model, tmp_path / "edited")
    assert torch.equal(hfquant.restore(make(), tmp_path / "edited")(ids), model(ids))


@torch.no_grad()
def test_a_recurrent_layer_turns_float_a_weight_at_a_time():
    twin, x = nn.LSTM(64, 64), normal(3, 2, 64)
    layer = hfquant.quantize(copy.deepcopy(twin))
    for name in ("weight_ih_l0", "weight_hh_l0"):
        getattr(layer, name).copy_(getattr(twin, name))
        assert torch.allclose(layer(x)[0], twin(x)[0], atol=0.02)
    assert type(layer) is nn.LSTM and torch.equal(layer(x)[0], twin(x)[0])


def test_a_weight_that_is_asked_for_gradients_gets_them():
    layer, _ = pair("linear")
    weight = layer.weight
    weight.requires_grad = True
    layer(torch.ones(64)).sum().backward()
    assert torch.equal(weight.grad, torch.ones(64, 64))


def test_a_weight_on_disk_refuses_writes():
    weight = LazyTensor((4, 4), torch.float32, torch.device("cpu"), lambda: torch.ones(4, 4))
    with pytest.raises(hfquant.InputError, match="rewrites a weight"):
        weight.T[1:][0] = 0
    with torch.inference_mode():
        assert weight.T[1:].sum() == 12


def test_a_state_dict_loads_into_a_quantized_model_and_never_quietly_into_a_float_one():
    (layer, twin), (other, _), x = pair("linear"), pair("linear"), normal(2, 64)
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        twin.load_state_dict(layer.state_dict(), strict=False)
    before = other(x)
    assert torch.equal(torch.func.functional_call(other, layer.state_dict(), x), layer(x))
    assert torch.equal(other(x), before)
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x), layer(x)) and list(quantized_weights(other))


def test_a_diffusers_model_refuses_to_save_what_it_could_not_load(tmp_path):
    members = {"__module__": "diffusers.models.modeling_utils", "save_pretrained": lambda self, folder: None}
    model = hfquant.quantize(type("ModelMixin", (nn.Sequential,), members)(nn.Linear(64, 64)))
    with pytest.raises(hfquant.InputError, match=r"hfquant\.save"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_restoring_a_float_tensor_that_is_not_finite_raises(value, tmp_path):
    layer, twin = pair("linear")
    layer.bias.data[3] = value
    hfquant.save(layer, tmp_path / "damaged")
    with pytest.raises(hfquant.CheckpointError, match="bias is not finite"):
        hfquant.restore(twin, tmp_path / "damaged")
    assert type(twin) is nn.Linear


def test_masks_may_hold_infinity(tmp_path):
    layer, twin = pair("linear")
    layer.bias.data[3] = -torch.inf
    layer.register_buffer("mask", torch.tensor([-torch.inf, torch.inf]))
    twin.register_buffer("mask", torch.zeros(2))
    hfquant.save(layer, tmp_path / "masked")
    assert hfquant.restore(twin, tmp_path / "masked").mask.isinf().all()
