"""The second sweep of block formats, held to the cost that it minimises."""

import pytest
import torch

from hfquant.checkpoint.reader import Stored
from hfquant.layers.find import find_weights
from hfquant.methods.base import Job
from hfquant.methods.ggml import RoundGgml
from hfquant.methods.gptq import DAMPING, Gptq
from hfquant.methods.second_sweep import round_twice


def problem(seed, rows, columns):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(4 * columns, columns, generator=generator) @ torch.randn(columns, columns, generator=generator)
    hessian = x.T @ x
    damped = hessian.double() / hessian.diagonal().mean() + DAMPING * torch.eye(columns)
    return torch.randn(rows, columns, generator=generator), hessian, damped


def costs(errors, hessian):
    return ((errors.double() @ hessian) * errors).sum(1)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("type", ["Q2_K", "Q3_K", "Q4_0", "IQ4_XS", "IQ2_S", "IQ3_XXS", "MXFP4"])
def test_no_row_of_the_stored_matrix_gets_worse_and_the_whole_gets_better(type, seed):
    weight, hessian, damped = problem(seed, 32, 512)
    [found] = find_weights(torch.nn.Sequential(torch.nn.Linear(512, 32, bias=False)), [["0.weight"]])[0]
    jobs = (Job(found, RoundGgml(type=type), Stored.of(weight), sweeps_twice=twice) for twice in (False, True))
    once, twice = (costs(job.matrix(job.method.encode(job, hessian)).decode() - weight, damped) for job in jobs)
    assert (twice <= once * (1 + 1e-5)).all() and twice.sum() < once.sum()


@pytest.mark.parametrize("seed", range(3))
def test_it_is_coordinate_descent_on_the_whole_hessian(seed):
    """The reference takes each column in turn to the integer nearest its least-squares value, given all the others."""
    weight, hessian, damped = problem(seed, 8, 160)
    gptq, found = Gptq.prepare(hessian.double(), 1, DAMPING), torch.zeros(8, 160, 1)

    def to_integers(number, values, factor):
        found[:, number] = values.round()
        return found[:, number].clone()

    gptq.round(weight, to_integers)
    expected = found[:, :, 0].double()
    for column in gptq.order:
        expected[:, column] += ((weight - expected) @ damped[column] / damped[column, column]).round()
    assert not torch.equal(expected.float(), found[:, :, 0])
    round_twice(gptq, weight, to_integers, [found])
    assert torch.equal(found[:, :, 0], expected.float())
