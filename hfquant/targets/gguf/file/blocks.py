"""Packs the parts of a ggml format into the bytes of its super-blocks, field by field as ggml's structs have them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hfquant.formats import Matrix
from hfquant.formats.ggml import GGML_FORMATS, CodebookFormat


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


def _codebook_fields(name: str, f: Fields) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the float16 scale's bytes, each group's index in the codebook, the sign bits, and the 4-bit scales."""
    format = GGML_FORMATS[name]
    assert isinstance(format, CodebookFormat)
    count, points = len(format.levels) // 2, format.points
    is_negative, digits = f.codes < count, count ** torch.arange(points.shape[1])
    magnitudes = torch.where(is_negative, count - 1 - f.codes.long(), f.codes.long() - count)
    index_of = torch.zeros(count ** points.shape[1], dtype=torch.int64)
    index_of[points @ digits] = torch.arange(len(points))
    indices = index_of[(magnitudes.view(len(magnitudes), -1, len(digits)) * digits).sum(2)]
    return _half(f.scale * format.stored_scale), indices, _planes(is_negative, 1, 1), f.block_scale >> 1


def _iq2_s(f: Fields) -> list[Tensor]:
    scale, indices, signs, scales = _codebook_fields("IQ2_S", f)
    return [scale, indices & 255, signs, _planes(indices >> 8, 2, 1), _planes(scales, 4, 1)]


def _iq3_s(f: Fields) -> list[Tensor]:
    scale, indices, signs, scales = _codebook_fields("IQ3_S", f)
    return [scale, indices & 255, _planes(indices >> 8, 1, 1), signs, _planes(scales, 4, 1)]


def _iq3_xxs(f: Fields) -> list[Tensor]:
    """A block's 32-bit word holds seven of each eight signs, and then its scale."""
    scale, indices, signs, scales = _codebook_fields("IQ3_XXS", f)
    words = ((signs & 127).view(len(signs), -1, 4) << torch.arange(0, 28, 7)).sum(2) | scales.long() << 28
    return [scale, indices, (words[:, :, None] >> torch.arange(0, 32, 8) & 255).flatten(1)]


def _mxfp4(f: Fields) -> list[Tensor]:
    """A code is a sign bit and a magnitude. The levels are doubled, so the exponent's bias is 128."""
    from_zero = (f.codes.int() - 7) * f.scale.sign().int()
    return [f.scale.abs().log2().round() + 128, _planes(from_zero.abs() | (from_zero < 0) * 8, 4, 16)]


def repack_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """Turns MXFP4 as safetensors hold it, [rows, blocks, 16] and [rows, blocks], into ggml's [rows, bytes of a row]."""
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2)
    return torch.cat([scales[..., None], codes[..., :16] | codes[..., 16:] << 4], -1).flatten(1)


STRUCTS: dict[str, Callable[[Fields], list[Tensor]]] = {
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
    "MXFP4": _mxfp4,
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
