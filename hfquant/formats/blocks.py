"""Formats that other runtimes read, in which each block of a row's columns has a grid of its own:

    weight = (scale * block_scale) * levels[code] + offset * block_offset

In some of ggml's types, a super-block of 256 columns shares a `scale` and an `offset`, which each of its blocks
multiplies by small integers. In all others, every block has its own, and the integers are 1.

Here each code takes a byte, and each target packs them as its runtime does. No hfquant checkpoint holds these formats.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hfquant.formats.base import Format, Parts, Slot

SUPER_BLOCK = 256
E2M1_LEVELS = (-12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12)  # twice the values of a 4-bit float


@dataclass(frozen=True)
class BlockFormat(Format):
    block: int  # columns in a block
    levels: tuple[int, ...]
    packed_bytes: int  # the bytes of one super-block in the runtime's file
    block_scales: range | None = None  # the integers that a block's scale can be; None if there are no super-blocks
    has_offset: bool = False  # `block_offset` then has the range of `block_scale`
    scale_dtype: torch.dtype = torch.float16  # of `scale` and `offset` in the runtime's file
    scale_unit: float = 1.0  # the file holds `scale` divided by this

    @property
    def super_block(self) -> int:
        return self.block if self.block_scales is None else SUPER_BLOCK

    def storable(self, wanted: Tensor) -> Tensor:
        """Returns the nearest scales or offsets that the file can hold. Those of 8 bits have no sign."""
        if self.scale_dtype == torch.float8_e8m0fnu:
            return wanted.abs().log2().round().clamp(-126, 126).exp2()
        limits, wanted = torch.finfo(self.scale_dtype), wanted / self.scale_unit
        if self.scale_dtype == torch.float8_e4m3fn:
            wanted = wanted.abs().clamp(min=limits.smallest_normal)  # Marlin's kernels flush subnormal scales to zero
        return wanted.clamp(-limits.max, limits.max).to(self.scale_dtype).float() * self.scale_unit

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


def signed_levels(bits: int) -> range:
    return range(-(1 << bits - 1), 1 << bits - 1)
