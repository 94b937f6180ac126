"""A lone weight far above the others (Yu et al., 2024, arXiv:2411.07191) must not be clipped."""

import pytest
import torch
from torch import nn

import hfquant
from hfquant.checkpoint.reader import Stored
from hfquant.formats.ggml import GGML_FORMATS
from hfquant.formats.rotated import GROUP
from hfquant.kernels.cpu.library import supported
from hfquant.layers.find import find_weights
from hfquant.methods.base import Job
from hfquant.methods.calibration.hessian import HessianSum
from hfquant.methods.calibration.sequential import encode_jobs
from hfquant.methods.ggml import RoundGgml
from hfquant.pipeline.in_memory import calibrator

NEEDS_KERNELS = pytest.mark.skipif(not supported(), reason="The trellis encoder is in C")


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("int4", {}),
        pytest.param("trellis", {"bits": 3}, marks=NEEDS_KERNELS),
        ("pq", {"block": 1, "centroids": 16, "outliers": 0}),
        ("pq", {"block": 2, "centroids": 64, "outliers": 0}),
        ("pq", {"block": 4, "centroids": 256, "outliers": 0}),
    ],
)
def test_a_super_weight_costs_no_more_than_a_row_that_is_as_large_throughout(method, options, seed):
    """It rotates into one group of equal magnitudes. The reference row has that RMS in every group."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(1024, 512, bias=False))
    weight = model[0].weight.data.normal_()
    weight[0, 7] = 40
    weight[1] *= 40 / GROUP**0.5
    x = torch.randn(4096, 1024)
    x[:, 7] *= 10  # its input is large too, which also brings its column's scale back to about one
    expected = model(x)
    hfquant.quantize(model, {"method": method, "options": options}, calibration=[x])
    errors = (model(x) - expected).square().mean(0)
    assert errors[0] <= errors[1]


@pytest.mark.parametrize("method", ["int4", pytest.param("trellis", marks=NEEDS_KERNELS), "pq"])
def test_a_super_weight_in_an_empty_column_is_seen_in_whichever_row_it_is(method, monkeypatch):
    """Shared parts are fitted on every other row here. With the weight in an odd row, column scales must not change."""
    monkeypatch.setattr("hfquant.methods.base.SAMPLE_WEIGHTS", 1)
    torch.manual_seed(0)
    weight, x = torch.randn(1024, 128), torch.randn(1024, 128)
    weight[:, 7] *= 0.01
    weight[0, 7] = 70
    x[::64, 7] = 1000

    def column_scales(rows):
        model = nn.Sequential(nn.Linear(128, 1024, bias=False))
        model[0].weight.data = rows.clone()
        hfquant.quantize(model, {"method": method}, calibration=[x])
        return next(part for name, part in model.state_dict().items() if name.endswith("column_scale"))

    torch.testing.assert_close(column_scales(weight.roll(1, 0)), column_scales(weight), rtol=2**-7, atol=0)


def massive_activation(seed):
    """Returns weights and inputs where a few tokens have a huge input in a column whose weights are nearly zero."""
    generator = torch.Generator().manual_seed(seed)
    weight, x = torch.randn(64, 256, generator=generator), torch.randn(2048, 256, generator=generator)
    weight[:, 7] *= 1e-3
    x[::256, 7] = 1e4
    return weight, x


@pytest.mark.parametrize("seed", range(3))
def test_the_capped_hessian_and_its_excess_add_up_to_the_true_diagonal(seed):
    (_, x), total = massive_activation(seed), HessianSum()
    for rows in x.split(512):
        total.add_rows(rows, None, torch.full((512, 1), 3.0))
    diagonal = total.mean("layer").diagonal()
    assert diagonal[7] < 100 * diagonal.median()
    torch.testing.assert_close(diagonal + total.excess, 3 * x.square().mean(0), rtol=1e-4, atol=0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("type", ["IQ2_S", "IQ3_XXS", "IQ3_S"])
def test_a_codebook_with_no_zero_gives_a_massive_activation_its_least_value(type, seed):
    """That is the least level at the least block scale. At the block's usual scale it is over ten times as large."""
    weight, x = massive_activation(seed)
    model = nn.Sequential(nn.Linear(256, 64, bias=False))
    model[0].weight.data = weight
    [found] = find_weights(model, [["0.weight"]])[0]
    job = Job(found, RoundGgml(type=type), Stored.of(weight))
    [(_, parts)] = encode_jobs([job], lambda: calibrator(model, [x])(2048))
    format = GGML_FORMATS[type]
    least = parts["scale"][:, 0] * format.block_scales[0] * min(map(abs, format.levels))
    torch.testing.assert_close(job.matrix(parts).decode()[:, 7].abs(), least.float(), rtol=1e-3, atol=0)
