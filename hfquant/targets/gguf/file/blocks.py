"""Packs the parts of a ggml format into the bytes of its super-blocks, field by field as ggml's structs have them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hfquant.formats import Matrix


class Fields(NamedTuple):
    """A matrix's parts, with a super-block in each row."""

    codes: Tensor
    scale: Tensor
    block_scale: Tensor
    offset: Tensor = torch.empty(0)
    block_offset: Tensor = torch.empty(0)


def pack(matrix: Matrix) -> Tensor:
    """A quantized matrix as ggml stores it: uint8 [rows, bytes of a row]."""
    packed = []
    for chunk in matrix.chunks():
        count = chunk.parts["scale"].numel()
        fields = Fields(**{name: part.reshape(count, -1) for name, part in chunk.parts.items()})
        pieces = [piece.to(torch.uint8) for piece in STRUCTS[matrix.format.name](fields)]
        packed.append(torch.cat(pieces, 1).view(chunk.rows, -1))
    return torch.cat(packed)


def _half(values: Tensor) -> Tensor:
    return values.half().view(torch.uint8)


def _planes(values: Tensor, bits: int, lanes: int) -> Tensor:
    """The low `bits` of each value, packed for a vector of `lanes` bytes: the first `lanes` values take the lowest
    bits of those bytes, the next `lanes` the bits above them, and so on until the bytes are full."""
    planes = (values.int() & (1 << bits) - 1).view(len(values), -1, 8 // bits, lanes)
    return (planes << torch.arange(0, 8, bits)[:, None]).sum(2).flatten(1)


def _six_bit_pairs(scales: Tensor, offsets: Tensor) -> Tensor:
    """Packs a super-block's eight 6-bit scales and eight 6-bit minimums into 12 bytes.

    The first four scales and minimums have a byte each, whose spare bits hold the top two bits of the other four.
    """
    first, last = zip(scales.int().chunk(2, 1), offsets.int().chunk(2, 1), strict=True)
    whole = [low | high >> 4 << 6 for low, high in zip(first, last, strict=True)]
    return torch.cat([*whole, _planes(torch.cat(last, 1), 4, 4)], 1)


def _q2_k(f: Fields) -> list[Tensor]:
    return [f.block_scale.int() | f.block_offset.int() << 4, _planes(f.codes, 2, 32), _half(f.scale), _half(-f.offset)]


def _q3_k(f: Fields) -> list[Tensor]:
    scales = f.block_scale + 32
    codes = [_planes(f.codes >> 2, 1, 32), _planes(f.codes, 2, 32)]
    return [*codes, _planes(scales, 4, 8), _planes(scales >> 4, 2, 4), _half(f.scale)]


def _iq4_xs(f: Fields) -> list[Tensor]:
    scales = f.block_scale + 32
    return [_half(f.scale), _planes(scales >> 4, 2, 1), _planes(scales, 4, 1), _planes(f.codes, 4, 16)]


def _k_head(f: Fields) -> list[Tensor]:
    return [_half(f.scale), _half(-f.offset), _six_bit_pairs(f.block_scale, f.block_offset)]


STRUCTS: dict[str, Callable[[Fields], list[Tensor]]] = {
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "IQ4_XS": _iq4_xs,
    "IQ4_NL": lambda f: [_half(f.scale), _planes(f.codes, 4, 16)],
    "Q4_0": lambda f: [_half(f.scale), _planes(f.codes, 4, 16)],
    "Q4_1": lambda f: [_half(f.scale), _half(f.offset), _planes(f.codes, 4, 16)],
    "Q4_K": lambda f: [*_k_head(f), _planes(f.codes, 4, 32)],
    "Q5_0": lambda f: [_half(f.scale), _planes(f.codes >> 4, 1, 1), _planes(f.codes, 4, 16)],
    "Q5_1": lambda f: [_half(f.scale), _half(f.offset), _planes(f.codes >> 4, 1, 1), _planes(f.codes, 4, 16)],
    "Q5_K": lambda f: [*_k_head(f), _planes(f.codes >> 4, 1, 32), _planes(f.codes, 4, 32)],
    "Q6_K": lambda f: [_planes(f.codes, 4, 64), _planes(f.codes >> 4, 2, 32), f.block_scale, _half(f.scale)],
    "Q8_0": lambda f: [_half(f.scale), f.codes.int() - 127],
}
