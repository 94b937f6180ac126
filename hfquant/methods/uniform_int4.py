"""int4-uniform, whose groups are blocks with the levels from -8 to 7."""

import torch

from hfquant.formats import Parts
from hfquant.formats.bits import pack_bits
from hfquant.formats.blocks import BlockFormat, signed_levels
from hfquant.formats.uniform_int4 import Group, UniformInt4
from hfquant.methods.blocks import BlockMethod


class RoundUniformInt4(BlockMethod):
    group: Group = 64

    def format(self) -> UniformInt4:
        return UniformInt4(group=self.group)

    def grid(self) -> BlockFormat:
        """Its scales are bfloat16 values, which casting the model leaves unchanged."""
        return BlockFormat("int4", self.group, (*signed_levels(4),), self.group // 2 + 2, scale_dtype=torch.bfloat16)

    def stored(self, parts: Parts, columns: int) -> Parts:
        return {"codes": pack_bits(parts["codes"][:, :columns], 4), "scale": parts["scale"]}
