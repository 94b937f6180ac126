"""The block types of GGUF files, whose blocks are 16 or 32 columns. targets/gguf/file/blocks.py packs them.

The K types and IQ4_XS have super-blocks. MXFP4's scales are powers of two, and all others are float16.

In IQ2_S, IQ3_XXS and IQ3_S, the magnitudes of each 4 or 8 neighbouring weights must be one of a few hundred points, of
which the file stores the index.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from hfquant.formats.base import Format, Parts, Slot
from hfquant.formats.blocks import E2M1_LEVELS, BlockFormat, signed_levels

NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class CodebookFormat(BlockFormat):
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

    stored: BlockFormat
    order: tuple[int, ...]  # stored column i is the model's column order[i]

    def layout(self, rows: int, columns: int) -> dict[str, Slot]:
        return self.stored.layout(rows, columns)

    def nbytes(self, rows: int, columns: int) -> int:
        return self.stored.nbytes(rows, columns)

    def decode(self, parts: Parts, columns: int) -> Tensor:
        return self.stored.decode(parts, columns)[:, torch.tensor(self.order).argsort()]


def _either_sign(*magnitudes: int) -> tuple[int, ...]:
    return tuple(sorted({sign * magnitude for magnitude in magnitudes for sign in (-1, 1)}))


GGML_FORMATS: dict[str, BlockFormat] = {
    format.name: format
    for format in (
        CodebookFormat("IQ2_S", 16, _either_sign(8, 25, 43), 82, range(1, 32, 2), stored_scale=8),
        BlockFormat("Q2_K", 16, (*range(4),), 84, range(16), has_offset=True),
        CodebookFormat(
            "IQ3_XXS", 32, _either_sign(*range(4, 53, 8), 62), 98, range(1, 32, 2), even_signs=True, stored_scale=4
        ),
        CodebookFormat("IQ3_S", 32, _either_sign(*range(1, 16, 2)), 110, range(1, 32, 2)),
        BlockFormat("Q3_K", 16, (*signed_levels(3),), 110, signed_levels(6)),
        BlockFormat("MXFP4", 32, E2M1_LEVELS, 17, scale_dtype=torch.float8_e8m0fnu),
        BlockFormat("IQ4_XS", 32, NONLINEAR_LEVELS, 136, signed_levels(6)),
        BlockFormat("IQ4_NL", 32, NONLINEAR_LEVELS, 18),
        BlockFormat("Q4_0", 32, (*signed_levels(4),), 18),
        BlockFormat("Q4_K", 32, (*range(16),), 144, range(64), has_offset=True),
        BlockFormat("Q4_1", 32, (*range(16),), 20, has_offset=True),
        BlockFormat("Q5_0", 32, (*signed_levels(5),), 22),
        BlockFormat("Q5_K", 32, (*range(32),), 176, range(64), has_offset=True),
        BlockFormat("Q5_1", 32, (*range(32),), 24, has_offset=True),
        BlockFormat("Q6_K", 16, (*signed_levels(6),), 210, signed_levels(8)),
        BlockFormat(
            "Q8_0", 32, (*range(-127, 128),), 34
        ),  # ggml's AVX2 kernel negates codes, which -128 would overflow
    )
}
