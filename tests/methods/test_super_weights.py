"""A lone weight far above the others (Yu et al., 2024, arXiv:2411.07191) must not be clipped."""

import pytest
import torch
from torch import nn

import hfquant
from hfquant.formats.rotated import GROUP
from hfquant.kernels.cpu.library import supported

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
