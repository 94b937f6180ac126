"""Output Hessians, and the feedback between rows that they allow."""

import weakref

import pytest
import tiny
import torch
from mixtures import words
from torch import nn
from torch.overrides import TorchFunctionMode

from hfquant.common.ranks import Ranks
from hfquant.layers.find import find_weights
from hfquant.layers.lazy import LazyTensor
from hfquant.methods import two_sided
from hfquant.methods.calibration import offloading, output_hessian
from hfquant.methods.two_sided import OutputHessian
from hfquant.pipeline.in_memory import calibrator


def to_quarters(rows):
    rounded = (4 * rows).round() / 4
    return {"values": rounded}, rounded


@pytest.mark.parametrize("count", [5, 61, 64])
def test_independent_outputs_are_rounded_as_they_are(count):
    rows = torch.randn(count, 32) * torch.rand(count, 1)
    rows[2] = 0
    found = two_sided.round_two_sided(rows, OutputHessian(torch.diag(torch.rand(count) + 0.1), 0.5), to_quarters)
    assert torch.equal(found["values"], to_quarters(rows)[1])


def test_errors_cancel_in_the_directions_that_are_read():
    """With 4 directions in 128 rows, only the last group's errors stay whole. That is an eighth of them."""
    rows, read = torch.randn(128, 256), torch.randn(4, 128)
    found = two_sided.round_two_sided(rows, OutputHessian(read.T @ read, 0.5), to_quarters)["values"]
    assert (read @ (found - rows)).square().sum() < 0.25 * (read @ (to_quarters(rows)[1] - rows)).square().sum()


@pytest.mark.parametrize(("refines", "damping", "groups"), [(False, 0.5, 8), (True, 0.5, 16), (True, 4, 8)])
def test_refining_takes_finer_groups_where_the_hessian_is_well_known(refines, damping, groups):
    sizes = []
    hessian = OutputHessian(torch.eye(1024), damping)
    two_sided.round_two_sided(torch.randn(1024, 4), hessian, lambda x: sizes.append(len(x)) or to_quarters(x), refines)
    assert sizes == [1024 // groups] * groups


def test_entries_between_heads_are_shrunk_for_queries_and_keys_alone(tmp_path, monkeypatch):
    model = tiny.build("llama")
    names = {role: f"model.layers.0.self_attn.{role}_proj.weight" for role in "qkvo"}
    weights, _ = find_weights(model, [[name] for name in names.values()])
    forms = output_hessian.output_hessians(weights, calibrator(model, [words(2, 0)])(1), tmp_path)
    shrunk, head_dim = {name: form().matrix for name, form in forms.items()}, model.config.head_dim
    monkeypatch.setattr(output_hessian, "ACROSS_HEADS", 1)
    for role, name in names.items():
        whole = forms[name]().matrix
        inside = torch.block_diag(*torch.ones(len(whole) // head_dim, head_dim, head_dim)).to(whole)
        assert not inside.all()
        torch.testing.assert_close(shrunk[name], whole * (0.4 + 0.6 * inside) if role in "qk" else whole)


def test_an_output_hessian_spans_what_later_layers_read(tmp_path, monkeypatch):
    monkeypatch.setattr(offloading, "ACTIVATION_BYTES", 0)  # the backward pass reads its activations from disk
    model = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 4))
    weights, _ = find_weights(model, [["0.weight"], ["1.weight"]])
    found = output_hessian.output_hessians(weights, calibrator(model, [torch.randn(64, 16)])(1), tmp_path)
    first, second, read = found["0.weight"]().matrix, found["1.weight"]().matrix, model[1].weight.detach()
    # The chain rule holds exactly, but for the few tokens whose weight is capped.
    assert torch.cosine_similarity(first.flatten(), (read.T @ second @ read).flatten(), 0) > 0.99
    assert torch.linalg.matrix_rank(first, rtol=1e-4) == 4


@pytest.mark.parametrize("tokens", [256, 4096])
def test_the_damping_follows_the_noise_in_the_estimate(tokens, tmp_path):
    """Off the diagonal, an entry of a sum of Gaussian products has a variance of about `tokens`."""
    correlation, generator = 0.1, torch.Generator().manual_seed(tokens)
    shared = torch.randn(tokens, 1, generator=generator).sign()  # of one size, so the signal's size is known
    gradients = torch.randn(tokens, 128, generator=generator) * (1 - correlation) ** 0.5 + shared * correlation**0.5
    (tmp_path / "0").write_bytes(gradients.bfloat16().view(torch.uint8).numpy().tobytes())
    found = output_hessian._form(tmp_path / "0", 128, Ranks()).damping - output_hessian.LEAST_DAMPING
    expected = output_hessian.DAMPING_PER_NOISE / (tokens * correlation**2)
    assert expected / 2 < found < expected * 2


@pytest.mark.parametrize("bias", [None, torch.ones(8)])
@pytest.mark.parametrize("shape", [(5, 16), (2, 5, 16)])
def test_a_backward_pass_holds_no_weight_that_is_on_disk(shape, bias):
    weight, read = torch.randn(8, 16), []

    def produce():
        read.append(weakref.ref((values := weight.clone()).untyped_storage()))
        return values

    x = torch.randn(shape, requires_grad=True)
    y = nn.functional.linear(x, LazyTensor((8, 16), torch.float32, torch.device("cpu"), produce), bias)
    assert read and not any(storage() for storage in read)
    assert torch.allclose(y, nn.functional.linear(x, weight, bias), atol=1e-5)
    assert torch.allclose(torch.autograd.grad(y.sum(), x)[0], weight.sum(0).expand(shape), atol=1e-5)


@pytest.mark.parametrize(
    "product", [lambda x, w: x @ w.transpose(-2, -1), lambda x, w: nn.functional.linear(x[0], w[1])]
)
def test_a_backward_pass_holds_no_stack_of_experts(product):
    weight, read = torch.randn(3, 8, 16), []

    def produce():
        read.append(weakref.ref((values := weight.clone()).untyped_storage()))
        return values

    x = torch.randn(3, 5, 16, requires_grad=True)
    with offloading.activations_on_disk(None):
        y = product(x, LazyTensor((3, 8, 16), torch.float32, torch.device("cpu"), produce))
        assert read and not any(storage() for storage in read)
        found = torch.autograd.grad(y.square().sum(), x)[0]
    assert torch.allclose(found, torch.autograd.grad(product(x, weight).square().sum(), x)[0], atol=1e-4)


def test_one_expert_of_a_stack_on_disk_is_cast_alone():
    stack, cast = torch.randn(3, 8, 16).bfloat16(), []

    class CountCasts(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            cast.extend([args[0].numel()] if func is torch.Tensor.to else [])
            return func(*args, **(kwargs or {}))

    expert = LazyTensor((3, 8, 16), torch.float32, torch.device("cpu"), lambda: stack)[-1]
    with CountCasts():
        assert torch.equal(expert.materialize(), stack[2].float())
    assert cast == [8 * 16]
