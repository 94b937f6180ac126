"""The block types of GGUF files. All of them are

    weight = (scale * block_scale) * levels[code] + offset * block_offset

A block is 16 or 32 columns of a row. In the K types and IQ4_XS, a super-block of 256 columns shares a float16 `scale`
and `offset`, which each of its blocks multiplies by small integers. In the others, every block has its own float16
values, and the integers are 1.

Here each code takes a byte, and targets/gguf/file/blocks.py packs them as ggml does. Only GGUF files hold these types.
"""

from dataclasses import dataclass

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


def _signed(bits: int) -> range:
    return range(-(1 << bits - 1), 1 << bits - 1)


GGML_FORMATS = {
    format.name: format
    for format in (
        GgmlFormat("Q2_K", 16, (*range(4),), 84, range(16), has_offset=True),
        GgmlFormat("Q3_K", 16, (*_signed(3),), 110, _signed(6)),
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
