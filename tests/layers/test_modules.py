"""Plain nn.Modules: every kind of layer, saving and restoring, and their agreement with the engine."""

import copy

import pytest
import tiny
import torch
from matrices import normal
from tiny import error
from torch import nn
from torch.utils._pytree import tree_leaves

import hfquant
from hfquant.layers.swap import quantized_weights


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 3


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(66, 2, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)[0]


LAYERS = {
    "linear": (lambda: nn.Linear(67, 31), normal(2, 5, 67)),
    "embedding": (lambda: Scaled(50, 70, padding_idx=2), torch.tensor([[1, 2, 49]])),
    "conv1d": (lambda: nn.Conv1d(9, 20, 5, stride=2, padding=3, dilation=2), normal(2, 9, 30)),
    "conv2d": (lambda: nn.Conv2d(7, 33, (3, 2), stride=(2, 1), padding=(1, 2)), normal(2, 7, 11, 9)),
    "reflecting": (lambda: nn.Conv2d(8, 24, 3, padding="same", padding_mode="reflect"), normal(2, 8, 7, 7)),
    "grouped": (lambda: nn.Conv2d(16, 32, 3, groups=2), normal(2, 16, 7, 7)),
    "attention": (Attention, normal(2, 5, 66)),
    "encoder": (lambda: nn.TransformerEncoderLayer(64, 2, 96, batch_first=True), normal(2, 5, 64)),
    "lstm": (lambda: nn.LSTM(40, 48, 2, bidirectional=True, proj_size=24), normal(6, 2, 40)),
    "gru": (lambda: nn.GRU(40, 48, batch_first=True), normal(2, 6, 40)),
    "lstm cell": (lambda: nn.LSTMCell(40, 48), normal(3, 40)),
    "gru cell": (lambda: nn.GRUCell(40, 48), normal(3, 40)),
    "rnn cell": (lambda: nn.RNNCell(40, 48), normal(3, 40)),
}


def first(model, x):
    return tree_leaves(model(x))[0]


@pytest.mark.parametrize("recipe", ["int8-dynamic", "int8-static"])
@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_quantize_save_and_restore(name, recipe, tmp_path):
    torch.manual_seed(0)
    make, x = LAYERS[name]
    original = make().eval()
    model = hfquant.quantize(copy.deepcopy(original), recipe, calibration=[x])
    assert not [key for key, p in model.named_parameters() if p.ndim > 1 and p.is_floating_point()]
    assert 0 < error(first(model, x), first(original, x)) < 0.03
    hfquant.save(model, tmp_path / "model.safetensors")
    for other in (hfquant.restore(make().eval(), tmp_path / "model.safetensors"), copy.deepcopy(model)):
        assert torch.equal(first(other, x), first(model, x))
    with torch.inference_mode():
        assert error(first(model, x), first(original, x)) < 0.03


def test_restoring_into_another_model_leaves_it_alone(tmp_path):
    hfquant.save(hfquant.quantize(nn.Linear(64, 64)), tmp_path / "m.safetensors")
    with pytest.raises(hfquant.CheckpointError, match="another model"):
        hfquant.restore(other := nn.Linear(64, 32), tmp_path / "m.safetensors")
    assert type(other) is nn.Linear


def test_a_failed_quantization_leaves_the_model_float():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[1].weight.data[0, 0] = torch.inf
    with pytest.raises(hfquant.InputError, match=r"1\.weight holds NaN or infinity"):
        hfquant.quantize(model)
    assert not list(quantized_weights(model))


def test_gradients_pass_through():
    original = nn.Linear(64, 32)
    layer, x = hfquant.quantize(copy.deepcopy(original)), normal(4, 64).requires_grad_()
    found, expected = (torch.autograd.grad(model(x).sum(), x)[0] for model in (layer, original))
    assert error(found, expected) < 0.02


def test_benchmark_from_python(monkeypatch):
    original = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 64)).eval()
    quantized, elapsed = hfquant.quantize(copy.deepcopy(original)), []
    # A fake clock, which only a forward pass advances: by 5 seconds for the float model and 2 for the quantized one.
    original.register_forward_hook(lambda *_: elapsed.append(5.0))
    quantized.register_forward_hook(lambda *_: elapsed.append(2.0))
    monkeypatch.setattr("time.perf_counter", lambda: sum(elapsed))
    figures = hfquant.benchmark(original, quantized, normal(8, 256))
    assert figures["batch_speedup"] == figures["speedup"] == 2.5
    assert figures["float_megabytes"] == 4 * (257 * 256 + 257 * 64) / 1e6
    assert 3.5 < figures["compression"] < 4 and 0.999 < figures["cosine"] < 1


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [("bert", "int8-dynamic"), ("llama", "int8-dynamic"), ("gpt2", "int8-dynamic"), ("resnet", "int8-static")],
)
def test_the_engine_is_on_agrees_and_can_be_switched_off(converted, monkeypatch, kind, recipe):
    hfquant.set_kv_cache_bits(native := hfquant.from_pretrained(converted(kind, recipe)), 32)  # as the layers have
    monkeypatch.setenv("HFQUANT_FUSE", "0")
    plain = hfquant.from_pretrained(converted(kind, recipe))
    assert error(tiny.output(native), tiny.output(plain)) < 2e-3
    assert "runs in the engine" in hfquant.explain(native) and "HFQUANT_FUSE is 0" in hfquant.explain(plain)
    with torch.no_grad():
        states = [model(**tiny.inputs(model), output_hidden_states=True).hidden_states for model in (native, plain)]
    assert all(error(*pair) < 2e-3 for pair in zip(*states, strict=True))


@torch.no_grad()
def test_images_go_through_a_stage_together_as_they_do_alone(converted):
    stage = hfquant.from_pretrained(converted("resnet", "int8-static")).resnet.encoder.stages[0]
    x = normal(5, stage.layers[0].layer[0].convolution.in_channels, 48, 48).relu()
    assert torch.equal(stage(x), torch.cat([stage(image[None]) for image in x]))


def test_a_hook_sees_its_own_layers_output_and_a_new_activation_takes_effect(converted):
    model = hfquant.from_pretrained(converted("bert"))
    before, block, seen = tiny.output(model), model.encoder.layer[0].intermediate, []
    with block.dense.register_forward_hook(lambda module, args, y: seen.append(y)):
        tiny.output(model)
    assert len(seen) == 1 and seen[0].min() < -0.2  # so it was seen before the GELU
    assert torch.equal(tiny.output(model), before)
    block.intermediate_act_fn = nn.Sigmoid()
    assert error(tiny.output(model), before) > 0.01


@torch.no_grad()
def test_a_forward_that_looks_at_its_input_takes_either_branch():
    class Fickle(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(64, 64)

        def forward(self, x):
            return self.linear(x).relu() if len(x) > 1 else self.linear(x) + x

    original = nn.Sequential(Fickle()).eval()
    model = hfquant.quantize(copy.deepcopy(original))
    assert all(error(model(x), original(x)) < 0.03 for x in (normal(1, 64), normal(2, 64)))
