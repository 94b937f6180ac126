"""The damping of unrotated formats, whose Hessians can have most of their trace in a few channels."""

import pytest
import torch

from hfquant.checkpoint.reader import Stored
from hfquant.layers.find import find_weights
from hfquant.methods.base import Job
from hfquant.methods.cholesky import damped_factor
from hfquant.methods.ggml import RoundGgml
from hfquant.methods.gptq import damping_units
from hfquant.methods.uniform_int4 import RoundUniformInt4


def errors(method, weight, hessian, **fields):
    [found] = find_weights(torch.nn.Sequential(torch.nn.Linear(*weight.shape[::-1], bias=False)), [["0.weight"]])[0]
    job = Job(found, method, Stored.of(weight), **fields)
    return job.matrix(method.encode(job, hessian)).decode() - weight


def correlated(seed, columns=256):
    """Returns weights, and inputs that nearly lie in an eighth of their space."""
    generator = torch.Generator().manual_seed(seed)
    weight, few, mix, noise = (
        torch.randn(shape, generator=generator)
        for shape in ((128, columns), (4096, columns // 8), (columns // 8, columns), (4096, columns))
    )
    return weight, few @ mix / len(mix) ** 0.5 + 0.1 * noise


@pytest.mark.parametrize("seed", range(3))
def test_a_large_channel_leaves_the_others_their_compensation(seed):
    """A share of the mean would damp them ten times as hard."""
    (weight, x), method = correlated(seed), RoundGgml(type="Q4_0")
    hessian, large = x.T @ x, torch.zeros(256)
    hessian[7], hessian[:, 7] = 0, 0
    large[7] = 9 * hessian.trace()
    plain, beside_large, damped_hard = (
        ((found := errors(rounder, weight, given)) @ hessian * found).sum()
        for rounder, given in (
            (method, hessian),
            (method, hessian + large.diag()),
            (RoundGgml(type="Q4_0", damping=10 * method.damping), hessian),
        )
    )
    assert beside_large < (plain + damped_hard) / 2


@pytest.mark.parametrize("size", [0, 1e-12])
def test_channels_that_are_mostly_dead_do_not_take_away_the_damping(size):
    diagonal = torch.tensor([size] * 3 + [1.0]).repeat(8)
    assert (damping_units(diagonal) >= diagonal.mean() / 32).all()


@pytest.mark.parametrize("seed", range(3))
def test_each_column_keeps_its_own_damping_in_any_order(seed):
    generator = torch.Generator().manual_seed(seed)
    x, damping = torch.randn(20, 40, generator=generator), torch.rand(40, generator=generator) + 0.01
    hessian, order = x.T @ x, torch.randperm(40, generator=generator)
    factor, expected = damped_factor(hessian, damping, order), hessian / hessian.diagonal().mean() + damping.diag()
    torch.testing.assert_close(factor @ factor.T, expected[order][:, order])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("method", "columns"), [(RoundGgml(type="Q3_K"), 256), (RoundUniformInt4(), 200)])
def test_errors_cancel_along_the_sink(method, columns, seed):
    """The Hessian alone asks for no compensation. With the sink, about the last columns' errors remain along it."""
    weight, x = correlated(seed, columns)
    sink, hessian = 2 * x[0].sign(), torch.eye(columns)
    without, given = ((errors(method, weight, hessian, sink=one) @ sink).square().sum() for one in (None, sink))
    assert given < without / 4
