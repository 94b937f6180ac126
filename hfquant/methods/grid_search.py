"""Rounds a block of columns on 16 candidate grids at once, and keeps each row's best.

GPTQ moves a block's values while it rounds them, so a grid that suits the values as they stand is not the best one.
Each candidate is therefore carried through the whole block, and judged by the output error that it really leaves.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hfquant.kernels.cpu import backend, grid_search
from hfquant.kernels.cpu.grid_search import CANDIDATES

TINY_UNIT = 2.0**-32  # stands for a scale of zero, to keep its cost right


class Found(NamedTuple):
    codes: Tensor  # [rows, width] of uint8: each value's index among its grid's levels
    best: Tensor  # [rows]: the winning candidate
    rounded: Tensor  # [rows, width]


class GridSearch:
    """Searches among grids of integer `levels`: [1, count] if candidates differ in scale alone, or else [16, count].

    It works on the CPU wherever the values are, since on a GPU each column would take several kernel launches.
    """

    def __init__(self, levels: Tensor) -> None:
        levels = levels.to("cpu", torch.float32)
        self.lowest, highest = int(levels.min()), int(levels.max())
        self.is_uniform = len(levels) == 1 and highest - self.lowest < levels.shape[1]
        # Midpoints between integers are multiples of a half, so bins that wide round exactly.
        centers = self.lowest + 0.25 + torch.arange(2 * (highest - self.lowest) + 1).to(levels) / 2
        nearest = (centers[:, None] - levels[:, None]).abs().argmin(2)
        self.code_of_bin, self.level_of_bin = nearest.to(torch.uint8), levels.gather(1, nearest)

    def __call__(
        self,
        values: Tensor,
        factor: Tensor | None = None,
        scale: Tensor | None = None,
        offset: Tensor | None = None,
        importance: Tensor | None = None,
    ) -> Found:
        """Rounds values of [rows, width] to scale * level + offset, where those are [rows, 16].

        `factor` is GPTQ's U for the block. Without it, values go to the nearest level, and `importance` of [width]
        weights their squared errors.
        """
        values, feedback = values.T.to("cpu", torch.float32), None
        if factor is not None:
            diagonal = (factor := factor.to(values)).diagonal()
            feedback, importance = factor / diagonal[:, None], diagonal**-2
        importance = values.new_ones(len(values)) if importance is None else importance
        if native := backend():
            floats = {
                "values": values,
                "scale": scale,
                "offset": offset,
                "feedback": feedback,
                "importance": importance,
            }
            floats["level_of_bin"] = self.level_of_bin
            codes, best, rounded = grid_search.search(native, self.lowest, self.is_uniform, self.code_of_bin, floats)
            return Found(codes, best, rounded.T)
        scale = values.new_ones(values.shape[1], CANDIDATES) if scale is None else scale
        return self._in_torch(
            values, scale, torch.zeros_like(scale) if offset is None else offset, feedback, importance
        )

    def _in_torch(
        self, values: Tensor, scale: Tensor, offset: Tensor, feedback: Tensor | None, importance: Tensor
    ) -> Found:
        tables, bins = self.level_of_bin.shape
        starts, unit = torch.arange(CANDIDATES) % tables * bins, torch.where(scale == 0, TINY_UNIT, scale)
        errors = ((values[:, :, None] - offset) / unit).contiguous()  # [width, rows, candidates], once rounded
        places = torch.empty_like(errors, dtype=torch.int64)
        for i, column in enumerate(errors):
            if feedback is not None:
                column -= torch.tensordot(feedback[:i, i], errors[:i], 1)
            places[i] = (2 * (column - self.lowest)).clamp_(0, bins - 1).long() + starts
            column -= self.level_of_bin.take(places[i])
        best = torch.tensordot(importance, (errors * unit).square_(), 1).argmin(1, keepdim=True)
        won = places.gather(2, best.expand(len(values), -1, -1))[:, :, 0].T
        rounded = self.level_of_bin.take(won) * scale.gather(1, best) + offset.gather(1, best)
        return Found(self.code_of_bin.take(won), best[:, 0], rounded)
