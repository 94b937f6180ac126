"""int4-uniform: a grid search for each group's scale, then rounding by GPTQ or to nearest."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from hfquant.formats import Parts
from hfquant.formats.base import split_columns
from hfquant.formats.bits import pack_bits
from hfquant.formats.uniform_int4 import Group, UniformInt4
from hfquant.methods.base import Job, snap_up
from hfquant.methods.gptq import Gptq, GptqMethod
from hfquant.methods.rows import EncodeChunks, encode_rows
from hfquant.methods.slabs import SLAB_WEIGHTS, Chunk, map_in_slabs

SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75)  # the scales tried, as shares of the one that clips nothing


class RoundUniformInt4(GptqMethod):
    group: Group = 64

    def format(self) -> UniformInt4:
        return UniformInt4(group=self.group)

    def encode(self, job: Job, observed: Tensor | None) -> Parts:
        return encode_rows(job, {}, observed, partial(self._encoder_for, job))

    def _encoder_for(self, job: Job, observed: Tensor | None) -> EncodeChunks:
        gptq = None if observed is None else Gptq.prepare(observed, 1, self.damping)
        importance = torch.ones(job.weight.geometry.columns) if observed is None else observed.diagonal().cpu()
        importance = split_columns(importance / importance.max().clamp(min=1e-30), self.group)

        def round_rows(rows: Tensor, scale: Tensor) -> Chunk:
            steps = scale.repeat_interleave(self.group, 1)[:, : rows.shape[1]]
            return _levels(rows / steps) if gptq is None else _round_with_gptq(gptq, rows, steps), scale

        def encode_chunks(chunks: Iterable[Tensor]) -> Iterator[Parts]:
            scaled = ((rows, _best_scales(split_columns(rows, self.group), importance)) for rows in chunks)
            for levels, scale in map_in_slabs(round_rows, scaled, SLAB_WEIGHTS if gptq else 0):
                yield {"codes": pack_bits(levels + 8, 4), "scale": scale}

        return encode_chunks


def _levels(values: Tensor) -> Tensor:
    return values.round().clamp_(-8, 7)


def _best_scales(groups: Tensor, importance: Tensor) -> Tensor:
    """Returns the [rows, groups] scales of least squared error, weighting each column by the Hessian's diagonal."""
    full = torch.maximum(groups.amax(2) / 7, groups.amin(2) / -8)
    tried = torch.stack([snap_up(full * shrink) for shrink in SHRINKS])
    scaled = (groups / scale[..., None] for scale in tried)
    errors = torch.stack([((x - _levels(x)).square() * importance).sum(2) for x in scaled])
    errors = errors * (tried / tried[0]).square()
    return tried.gather(0, errors.argmin(0, keepdim=True))[0]


def _round_with_gptq(gptq: Gptq, rows: Tensor, steps: Tensor) -> Tensor:
    steps = steps.T.cpu().contiguous()
    levels = torch.empty_like(steps)

    def round_column(column: int, values: Tensor) -> Tensor:
        levels[column] = _levels(values / steps[column])
        return levels[column] * steps[column]

    gptq.round_columns(rows, round_column)
    return levels.T.contiguous()
