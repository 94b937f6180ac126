"""Rows of small unsigned integers, packed low bits first. Each row starts on a byte."""

import torch
from torch import Tensor

from hfquant.formats.base import split_columns


def pack_bits(values: Tensor, bits: int) -> Tensor:
    """Packs integers of [rows, count] into uint8 [rows, ceil(count * bits / 8)]."""
    if bits == 8:
        return values.to(torch.uint8)
    if bits == 4:
        pairs = split_columns(values.to(torch.uint8), 2)
        return pairs[:, :, 0] | pairs[:, :, 1] << 4
    places = torch.arange(max(bits, 8), device=values.device, dtype=torch.int32)
    stream = (values.int()[:, :, None] >> places[:bits] & 1).flatten(1)
    return (split_columns(stream, 8) << places[:8]).sum(-1).to(torch.uint8)


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    """Undoes `pack_bits`, giving int32 [rows, count]. A value of up to 16 bits spans at most three bytes."""
    if bits == 8:
        return packed.int()
    starts = torch.arange(count, device=packed.device, dtype=torch.int32) * bits
    padded, byte = torch.nn.functional.pad(packed, (0, 2)).int(), starts // 8
    window = padded[:, byte] | padded[:, byte + 1] << 8 | padded[:, byte + 2] << 16
    return window >> starts % 8 & (1 << bits) - 1
