"""The sweeps of block formats, held to the cost that they minimise."""

import pytest
import torch

from hfquant.checkpoint.reader import Stored
from hfquant.layers.find import find_weights
from hfquant.methods.base import Job
from hfquant.methods.ggml import RoundGgml
from hfquant.methods.gptq import DAMPING, Gptq, damping_units
from hfquant.methods.sweeps import SweptGptq


def problem(seed, rows, columns):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(4 * columns, columns, generator=generator) @ torch.randn(columns, columns, generator=generator)
    return torch.randn(rows, columns, generator=generator), x.T @ x


def costs(errors, hessian):
    return ((errors.double() @ hessian) * errors).sum(1)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("type", ["Q2_K", "Q3_K", "Q4_0", "IQ4_XS", "IQ2_S", "IQ3_XXS", "MXFP4"])
def test_no_row_of_the_stored_matrix_gets_worse_and_the_whole_gets_better(type, seed):
    weight, hessian = problem(seed, 32, 512)
    damped = hessian.double() + DAMPING * damping_units(hessian.diagonal()).diag()
    [found] = find_weights(torch.nn.Sequential(torch.nn.Linear(512, 32, bias=False)), [["0.weight"]])[0]
    jobs = (Job(found, RoundGgml(type=type), Stored.of(weight), refines=refines) for refines in (False, True))
    once, swept = (costs(job.matrix(job.method.encode(job, hessian)).decode() - weight, damped) for job in jobs)
    assert (swept <= once * (1 + 1e-5)).all() and swept.sum() < once.sum()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sweeps", [1, 3])
def test_it_is_coordinate_descent_on_the_whole_hessian(sweeps, seed):
    """The reference takes each column in turn to the integer nearest its least-squares value, given all the others."""
    weight, hessian = problem(seed, 8, 160)
    damped = hessian.double() / hessian.diagonal().mean() + DAMPING * torch.eye(160)
    gptq, found = Gptq.prepare(hessian.double(), 1, DAMPING), torch.zeros(8, 160, 1)

    def to_integers(number, values, factor):
        found[:, number] = values.round()
        return found[:, number].clone()

    gptq.round(weight, to_integers)
    expected = found[:, :, 0].double()
    for column in gptq.order.repeat(sweeps):
        expected[:, column] += ((weight - expected) @ damped[column] / damped[column, column]).round()
    assert not torch.equal(expected.float(), found[:, :, 0])
    SweptGptq(gptq, sweeps).round(weight, to_integers, [found])
    assert torch.equal(found[:, :, 0], expected.float())
