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
