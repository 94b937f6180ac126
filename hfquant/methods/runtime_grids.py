"""Methods for the formats that only vLLM or only MLX reads. Their scales are rounded to the file's own type."""

from typing import ClassVar, Literal, Self

import torch
from pydantic import PrivateAttr

from hfquant.formats import Parts
from hfquant.formats.blocks import E2M1_LEVELS, BlockFormat, signed_levels
from hfquant.formats.tiles import TILE, TiledFp8
from hfquant.formats.uniform_int4 import Group
from hfquant.methods.base import Job, Method, snap_up
from hfquant.methods.blocks import BlockMethod

LARGEST_E4M3 = torch.finfo(torch.float8_e4m3fn).max


class IntegerGroups(BlockMethod):
    """Groups of integers, whose scales have the dtype that the model runs in."""

    group: Group = 64
    _dtype: torch.dtype = PrivateAttr(torch.bfloat16)

    def in_dtype(self, dtype: torch.dtype) -> Self:
        method = self.model_copy()
        method._dtype = dtype
        return method


class RoundAffine(IntegerGroups):
    """MLX's format: weight = scale * code + bias."""

    only_for: ClassVar = "mlx"
    bits: Literal[2, 3, 4, 5, 6, 8] = 4

    def grid(self) -> BlockFormat:
        size, levels = self.group * self.bits // 8 + 2 * self._dtype.itemsize, (*range(1 << self.bits),)
        name = f"{self.bits}-bit/{self.group}"
        return BlockFormat(name, self.group, levels, size, has_offset=True, scale_dtype=self._dtype)


class RoundUniformInt8(IntegerGroups):
    only_for: ClassVar = "compressed-tensors"
    group: Group = 128
    feedback: bool = False

    def grid(self) -> BlockFormat:
        size = self.group + self._dtype.itemsize
        return BlockFormat("W8A16", self.group, (*signed_levels(8),), size, scale_dtype=self._dtype)


class RoundNvfp4(BlockMethod):
    """4-bit floats, with an e4m3 scale for each 16, under one float32 scale for the whole matrix."""

    only_for: ClassVar = "compressed-tensors"
    weight_only: bool = False
    _peak: float = PrivateAttr(1.0)

    def up_to(self, peak: float) -> Self:
        """Returns the method whose largest scale just holds a weight of this magnitude."""
        method = self.model_copy()
        method._peak = peak or 1.0
        return method

    def grid(self) -> BlockFormat:
        name, unit = "NVFP4A16" if self.weight_only else "NVFP4", self._peak / (LARGEST_E4M3 * E2M1_LEVELS[-1])
        return BlockFormat(name, 16, E2M1_LEVELS, 9, scale_dtype=torch.float8_e4m3fn, scale_unit=unit)


class RoundMxfp4(BlockMethod):
    """4-bit floats, with a power of two for each 32."""

    only_for: ClassVar = "compressed-tensors"

    def grid(self) -> BlockFormat:
        return BlockFormat("MXFP4", 32, E2M1_LEVELS, 17, scale_dtype=torch.float8_e8m0fnu)


class RoundTiledFp8(Method[None]):
    """Rounds to the nearest e4m3, with a scale that just holds each tile's peak."""

    only_for: ClassVar = "compressed-tensors"
    worst_error: ClassVar[float] = 1.0

    def format(self) -> TiledFp8:
        return TiledFp8()

    def encode(self, job: Job, observed: None) -> Parts:
        peaks = torch.cat([self.format().tile_peaks(rows) for rows in job.chunks()])  # [rows, tiles]
        scale = torch.cat([snap_up(rows.amax(0) / LARGEST_E4M3).expand_as(rows) for rows in peaks.split(TILE)])
        chunks, start = [], 0
        for rows in job.chunks():
            own = scale[start : (start := start + len(rows))]
            codes = (rows / own.repeat_interleave(TILE, 1)[:, : rows.shape[1]]).to(torch.float8_e4m3fn)
            chunks.append({"codes": codes.view(torch.uint8), "scale": own})
        return job.gather({}, chunks)
