"""The block types of GGUF files. All of them are

    weight = (scale * block_scale) * levels[code] + offset * block_offset

A block is 16 or 32 columns of a row. In the K types and IQ4_XS, a super-block of 256 columns shares a float16 `scale`
and `offset`, which each of its blocks multiplies by small integers. In the others, every block has its own float16
values, and the integers are 1. MXFP4's scales are powers of two.

In IQ2_S, IQ3_XXS and IQ3_S, the magnitudes of each 4 or 8 neighbouring weights must be one of a few hundred points, of
which the file stores the index.

Here each code takes a byte, and targets/gguf/file/blocks.py packs them as ggml does. Only GGUF files hold these types.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from hfquant.formats.base import Format, Parts, Slot

SUPER_BLOCK = 256
NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class GgmlFormat(Format):
    block: int  # columns in a block
    levels: tuple[int, ...]
    packed_bytes: int  # the bytes of one super-block in a GGUF file
    block_scales: range | None = None  # the integers that a block's scale can be; None if there are no super-blocks
    has_offset: bool = False  # `block_offset` then has the range of `block_scale`

    @property
    def super_block(self) -> int:
        return self.block if self.block_scales is None else SUPER_BLOCK

    def layout(self, rows: int, columns: int) -> dict[str, Slot]:
        shared = Slot((rows, columns // self.super_block), torch.float32, per_row=True)
        integers = Slot((rows, columns // self.block), torch.int8, per_row=True)
        offsets = {"offset": shared, "block_offset": integers} if self.has_offset else {}
        codes = Slot((rows, columns), torch.uint8, per_row=True)
        return {"codes": codes, "scale": shared, "block_scale": integers, **offsets}

    def nbytes(self, rows: int, columns: int) -> int:
        return rows * columns // self.super_block * self.packed_bytes

    def decode(self, parts: Parts, columns: int) -> Tensor:
        def of_blocks(name: str) -> Tensor:
            shared = parts[name].repeat_interleave(self.super_block // self.block, 1)
            return (shared * parts[f"block_{name}"])[:, :, None]

        levels = torch.tensor(self.levels, dtype=torch.float32, device=parts["codes"].device)[parts["codes"].int()]
        blocks = levels.unflatten(1, (-1, self.block)) * of_blocks("scale")
        return (blocks + of_blocks("offset") if self.has_offset else blocks).flatten(1)


@dataclass(frozen=True)
class CodebookFormat(GgmlFormat):
    """A type whose `levels` are some magnitudes with either sign, and whose magnitudes come in groups."""

    even_signs: bool = False  # whether each 8 weights must have an even number of negative ones, to save a bit
    stored_scale: int = 1  # the file holds `scale` times this

    @property
    def points(self) -> Tensor:
        """The codebook: [points, 4 or 8], of indices among the positive levels."""
        return _points(self.name, self.levels[len(self.levels) // 2 :])


@cache
def _points(name: str, magnitudes: tuple[int, ...]) -> Tensor:
    from gguf import quants  # an extra, which only GGUF files need

    (kind := getattr(quants, name)).init_grid()
    return torch.searchsorted(torch.tensor(magnitudes, dtype=torch.float32), torch.tensor(kind.grid[0, 0]))


@dataclass(frozen=True)
class Reordered(Format):
    """A matrix whose columns are stored in another order than the model has them."""

    stored: GgmlFormat
    order: tuple[int, ...]  # stored column i is the model's column order[i]

    def layout(self, rows: int, columns: int) -> dict[str, Slot]:
        return self.stored.layout(rows, columns)

    def nbytes(self, rows: int, columns: int) -> int:
        return self.stored.nbytes(rows, columns)

    def decode(self, parts: Parts, columns: int) -> Tensor:
        return self.stored.decode(parts, columns)[:, torch.tensor(self.order).argsort()]


def _either_sign(*magnitudes: int) -> tuple[int, ...]:
    return tuple(sorted({sign * magnitude for magnitude in magnitudes for sign in (-1, 1)}))


def _signed(bits: int) -> range:
    return range(-(1 << bits - 1), 1 << bits - 1)


GGML_FORMATS: dict[str, GgmlFormat] = {
    format.name: format
    for format in (
        CodebookFormat("IQ2_S", 16, _either_sign(8, 25, 43), 82, range(1, 32, 2), stored_scale=8),
        GgmlFormat("Q2_K", 16, (*range(4),), 84, range(16), has_offset=True),
        CodebookFormat(
            "IQ3_XXS", 32, _either_sign(*range(4, 53, 8), 62), 98, range(1, 32, 2), even_signs=True, stored_scale=4
        ),
        CodebookFormat("IQ3_S", 32, _either_sign(*range(1, 16, 2)), 110, range(1, 32, 2)),
        GgmlFormat("Q3_K", 16, (*_signed(3),), 110, _signed(6)),
        GgmlFormat("MXFP4", 32, _either_sign(0, 1, 2, 3, 4, 6, 8, 12), 17),  # twice the values of E2M1
        GgmlFormat("IQ4_XS", 32, NONLINEAR_LEVELS, 136, _signed(6)),
        GgmlFormat("IQ4_NL", 32, NONLINEAR_LEVELS, 18),
        GgmlFormat("Q4_0", 32, (*_signed(4),), 18),
        GgmlFormat("Q4_K", 32, (*range(16),), 144, range(64), has_offset=True),
        GgmlFormat("Q4_1", 32, (*range(16),), 20, has_offset=True),
        GgmlFormat("Q5_0", 32, (*_signed(5),), 22),
        GgmlFormat("Q5_K", 32, (*range(32),), 176, range(64), has_offset=True),
        GgmlFormat("Q5_1", 32, (*range(32),), 24, has_offset=True),
        GgmlFormat("Q6_K", 16, (*_signed(6),), 210, _signed(8)),
        GgmlFormat("Q8_0", 32, (*range(-127, 128),), 34),  # ggml's AVX2 kernel negates codes, which -128 would overflow
    )
}
