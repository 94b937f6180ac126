"""One quantized layer's tensors in MLX, by the ending of their names. A weight is scale * code + bias.

    weight   uint32 of [rows, columns * bits / 32]. A row's codes are one stream of bits, low bits first
    scales   [rows, groups], in the model's dtype
    biases   likewise

Stacked experts have a further axis in front.
"""

import torch
from torch import Tensor

from hfquant.formats import Matrix
from hfquant.formats.base import CHUNK
from hfquant.formats.bits import unpack_bits
from hfquant.formats.blocks import BlockFormat

ENDINGS = ("weight", "scales", "biases")


def bits_of(format: BlockFormat) -> int:
    return (len(format.levels) - 1).bit_length()


def pack(matrix: Matrix) -> dict[str, Tensor]:
    format, codes = matrix.format, matrix.parts["codes"]
    assert isinstance(format, BlockFormat)
    bits, step = bits_of(format), matrix.rows if codes.is_meta else max(1, CHUNK // matrix.columns)
    shifts = bits * torch.arange(8, device=codes.device)
    # Eight codes fill the first `bits` bytes of an int64.
    words = ((rows.unflatten(1, (-1, 8)).long() << shifts).sum(2, keepdim=True) for rows in codes.split(step))
    packed = torch.cat([own.view(torch.uint8)[:, :, :bits].flatten(1) for own in words]).view(torch.uint32)
    scales, biases = (matrix.parts[name].to(format.scale_dtype) for name in ("scale", "offset"))
    return {"weight": packed, "scales": scales, "biases": biases}


def decode(columns: int, weight: Tensor, scales: Tensor, biases: Tensor) -> Tensor:
    """Returns float32 of [..., columns]. The tensors' shapes tell the bits and the group."""
    shape, bits = scales.shape, 32 * weight.shape[-1] // columns
    if weight.is_meta:
        return torch.empty(*shape[:-1], columns, dtype=torch.float32, device="meta")
    codes = unpack_bits(weight.view(torch.uint8).flatten(0, -2), bits, columns).view(*shape, -1)
    return torch.addcmul(biases.float()[..., None], scales.float()[..., None], codes).flatten(-2)
