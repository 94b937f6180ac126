"""Rounds a product's weight to int8 and its bias to int32, so that no CPU's integer kernel overflows.

ONNX Runtime moves channels last, so a row's columns are [taps, channels], and vpmaddubsw pairs columns 2i and 2i + 1 of
the whole row. With an odd number of channels, as in an image's first convolution, some pairs span two taps. That is the
pairing of `StaticInt8` with one tap.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hfquant.formats.static import StaticInt8
from hfquant.methods.gptq import Gptq
from hfquant.methods.static import pair_scales, round_pairs_with_gptq
from hfquant.targets.onnx.graph.qdq_grids import Grid
from hfquant.targets.onnx.graph.qdq_plan import Product

DAMPING = 0.01  # GPTQ's, relative to the Hessian's mean diagonal
BIAS_LIMIT = 2**29  # a row's products sum to under 2^30, which leaves an int32 room for the bias
SMALLEST_SCALE = 1e-20  # for a row of zeros


@dataclass(frozen=True)
class Rounded:
    codes: Tensor  # int8, of [outputs, channels in a group, *kernel]
    scale: Tensor  # [outputs]
    bias: Tensor  # int32, of [outputs], in units of scale * the input's step
    error: float  # |decoded - source| / |source|


def round_product(product: Product, source: Grid, target: Grid | None, hessian: Tensor | None) -> Rounded:
    """Folds in the factors of the input's grid `source`, and of the output's grid `target`."""
    weight, bias = torch.tensor(product.weight).movedim(1, -1), torch.tensor(product.bias)
    factors = source.factors.view(product.groups, -1).repeat_interleave(len(weight) // product.groups, 0)
    factors = factors.repeat(1, weight[0].numel() // weight.shape[-1])  # [outputs, taps * channels in a group]
    rows = weight.flatten(1) * factors
    for_bias = bias.abs() / (source.step * BIAS_LIMIT)  # a nearly dead row's scale must still hold its bias
    scale = pair_scales(rows, StaticInt8()).maximum(for_bias).clamp(min=SMALLEST_SCALE)
    rows /= scale[:, None]
    if hessian is None:
        codes = rows.round()
    else:
        codes = round_pairs_with_gptq(
            Gptq.prepare(hessian / factors[0] / factors[0, :, None], 1, DAMPING), rows, rows.shape[1]
        )

    errors = codes * scale[:, None] / factors - weight.flatten(1)
    return Rounded(
        codes.view(weight.shape).movedim(-1, 1).to(torch.int8).contiguous(),
        scale if target is None else scale / target.factors,
        (bias.double() / scale / source.step).round().int(),
        float(errors.norm() / weight.norm().clamp(min=1e-30)),
    )
