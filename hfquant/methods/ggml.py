"""The GGUF types: rounds each block on several grids at once, by GPTQ or to nearest, and keeps the best.

GPTQ moves a block's values while it rounds them, so a scale that suits the values as they stand is not the best one.
Each candidate is therefore carried through the whole block, and judged by the output error that it really leaves.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from operator import itemgetter

import torch
from torch import Tensor

from hfquant.checkpoint.reader import Stored
from hfquant.formats import Matrix, Parts
from hfquant.formats.ggml import GGML_FORMATS, GgmlFormat
from hfquant.layers.find import Use, Weight
from hfquant.layers.geometry import Geometry
from hfquant.methods.base import Job
from hfquant.methods.gptq import Gptq, GptqMethod
from hfquant.methods.rows import EncodeChunks, encode_rows
from hfquant.methods.slabs import Chunk, map_in_slabs

CANDIDATES = 16  # a square, since types with an offset try each lower end with each upper end
REACH = 1.5  # in steps: how far a candidate's range can be from the block's own
LEAST_SHRINK = 0.04  # with many levels, candidates that are only a step apart would round most values alike
HEADROOM = 1.1  # the factor on a super-block's largest scale, since GPTQ widens the blocks that it reaches late
IMPORTANCE_DAMPING = 0.1  # times the mean importance, added since a quiet channel may not be so on other text
RATED_WEIGHTS = 1 << 14  # how many weights `relative_error` samples
SMALLEST_HALF, LARGEST_HALF = 2.0**-24, 65504.0


class RoundGgml(GptqMethod):
    type: str

    def format(self) -> GgmlFormat:
        return GGML_FORMATS[self.type]

    def encode(self, job: Job, observed: Tensor | None) -> Parts:
        """Quantizes the job's weight. `observed` is a Hessian for GPTQ, or its diagonal to weight the scale search."""
        return encode_rows(job, {}, observed, partial(self._encoder_for, job))

    def _encoder_for(self, job: Job, observed: Tensor | None) -> EncodeChunks:
        format, gptq, importance = self.format(), None, None
        order = torch.arange(job.weight.geometry.columns)
        if observed is not None and observed.ndim == 1:
            importance = observed / observed.mean().clamp(min=1e-30) + IMPORTANCE_DAMPING
        elif observed is not None:
            # Gptq puts whole blocks in act-order. This does the same for the columns inside each.
            within = observed.diagonal().view(-1, format.block).argsort(descending=True, stable=True).cpu()
            order = order.view_as(within).gather(1, within).flatten()
            gptq = Gptq.prepare(observed[order][:, order], format.block, self.damping)
        names = list(job.encoding.layout)

        def round_rows(rows: Tensor) -> Chunk:
            parts = Rounder(format, rows[:, order], importance).round(gptq)
            return itemgetter(*names)(parts | {"codes": parts["codes"][:, order.argsort()]})

        def encode_chunks(chunks: Iterable[Tensor]) -> Iterator[Parts]:
            return (dict(zip(names, chunk, strict=True)) for chunk in map_in_slabs(round_rows, zip(chunks), observed))

        return encode_chunks


def round_matrix(type: str, rows: Tensor, hessian: Tensor | None = None) -> Matrix:
    """Quantizes a bare matrix, which is no module's weight, to the GGUF type `type`."""
    weight = Weight((Use("", torch.nn.Module(), "matrix", "linear"),), Geometry(tuple(rows.shape), "out_in"))
    job = Job(weight, RoundGgml(type=type), Stored.of(rows))
    return job.matrix(job.method.encode(job, hessian))


def relative_error(format: GgmlFormat, rows: Tensor) -> float:
    """Returns the relative squared error of rounding to nearest, on a sample of these rows' super-blocks."""
    some = torch.nn.functional.normalize(rows[:: len(rows) // 256 + 1]).reshape(-1, format.super_block)
    some = some[torch.randperm(len(some), generator=torch.Generator().manual_seed(0))[: RATED_WEIGHTS // some.shape[1]]]
    decoded = format.decode(Rounder(format, some).round(None), format.super_block)
    return float((decoded - some).square().sum() / some.square().sum().clamp(min=1e-30))


@dataclass
class Rounder:
    """Rounds some rows of a matrix. Inside a block, values are [columns, rows, candidates]."""

    format: GgmlFormat
    rows: Tensor
    importance: Tensor | None = None  # [columns]: the weight of each column's squared error, when there is no GPTQ

    def round(self, gptq: Gptq | None) -> Parts:
        format, blocks = self.format, self.rows.unflatten(1, (-1, self.format.block))
        codes = torch.empty_like(blocks, dtype=torch.uint8)
        scales, offsets = torch.empty_like(blocks[:, :, 0]), torch.empty_like(blocks[:, :, 0])

        def round_block(number: int, values: Tensor, factor: Tensor | None) -> Tensor:
            values = values.float()
            scale, offset = self.storable(number, *self.candidates(values))
            levels, cost = self.try_grids(number, values, scale, offset, factor)
            best = cost.argmin(1, keepdim=True)
            scale, offset = scale.gather(1, best), offset.gather(1, best)
            levels = levels.gather(2, best.expand(format.block, -1, -1))[:, :, 0].T.contiguous()
            codes[:, number] = torch.bucketize(levels, self.levels)
            scales[:, number], offsets[:, number] = scale[:, 0], offset[:, 0]
            return levels * scale + offset

        if gptq:
            gptq.round(self.rows, round_block)
        else:
            for number in range(blocks.shape[1]):
                round_block(number, blocks[:, number], None)

        parts = {"codes": codes.flatten(1)}
        for name, values, units in zip(("scale", "offset"), (scales, offsets), self.units or (None, None), strict=True):
            if units is None:
                parts |= {name: values, f"block_{name}": torch.ones_like(values)}
            else:
                integers = values.unflatten(1, (units.shape[1], -1)) / units[:, :, None]
                parts |= {name: units, f"block_{name}": integers.round().flatten(1)}
        return {name: parts[name] for name in format.layout(*self.rows.shape)}

    def candidates(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the scales and offsets to try for blocks of [..., columns], each as [..., candidates]."""
        levels, (low, high) = self.format.levels, values.aminmax(dim=-1, keepdim=True)
        reach = REACH / len(levels)
        if self.format.has_offset:
            low = low.clamp(max=0) if self.format.block_scales else low  # the K types' offsets cannot be positive
            cuts = torch.linspace(-reach / 4, reach / 2, round(CANDIDATES**0.5), device=values.device)
            from_low, from_high = torch.cartesian_prod(cuts, cuts).T
            return (high - low) * (1 - from_low - from_high) / levels[-1], low + (high - low) * from_low
        # The lowest level is further from zero than the highest. A scale may be negative, so either can take the peak.
        peak = torch.where(high > -low, high, low)
        stretches = torch.linspace(1 - max(reach, LEAST_SHRINK), 1 + reach, CANDIDATES, device=values.device)
        ends = torch.tensor([levels[0], levels[-1]], device=values.device).repeat(CANDIDATES // 2)
        scales = peak / (ends * stretches)
        return scales, torch.zeros_like(scales)

    @cached_property
    def units(self) -> tuple[Tensor, Tensor] | None:
        """The super-blocks' scales and offsets, each [rows, super-blocks]: just large enough for all their blocks."""
        format = self.format
        if format.block_scales is None:
            return None
        blocks = self.rows.unflatten(1, (-1, format.super_block // format.block, format.block))
        scales, offsets = (tried.abs().median(-1).values.amax(-1) for tried in self.candidates(blocks))
        scale, offset = (
            _half(HEADROOM * x / format.block_scales[-1]).clamp(min=SMALLEST_HALF) for x in (scales, offsets)
        )
        return scale, -offset

    def storable(self, number: int, scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the nearest scales and offsets that the format can store for block `number`."""
        if self.units is None or self.format.block_scales is None:
            return _half(scale), _half(offset)
        allowed, at = self.format.block_scales, number * self.format.block // self.format.super_block
        scale, offset = (
            (wanted / unit[:, at, None]).round_().clamp_(allowed[0], allowed[-1]) * unit[:, at, None]
            for wanted, unit in zip((scale, offset), self.units, strict=True)
        )
        return scale, offset

    def try_grids(
        self, number: int, values: Tensor, scale: Tensor, offset: Tensor, factor: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns each candidate's levels, and its cost as [rows, candidates]. `factor` is GPTQ's U for this block."""
        # The work is in units of each candidate's scale. A scale of zero takes a tiny unit, to keep its cost right.
        unit = torch.where(scale == 0, SMALLEST_HALF / 256, scale)
        pending = (values.T[:, :, None] - offset).div_(unit).contiguous()
        if factor is None:
            levels = self.nearest(pending)
            squares = pending.sub_(levels).square_()
            if self.importance is not None:
                squares *= self.importance.view(-1, self.format.block, 1, 1)[number]
            return levels, squares.sum(0) * unit.square()
        feedback, weights = (factor / factor.diagonal()[:, None]).float(), factor.diagonal().float() ** -2
        levels, errors = torch.empty_like(pending), pending.flatten(1)  # each column is overwritten by its error
        for i, (column, rounded) in enumerate(zip(errors, levels.flatten(1), strict=True)):
            if i:
                column.addmv_(errors[:i].T, feedback[:i, i], alpha=-1)
            column -= self.nearest(column, out=rounded)
        return levels, (weights @ errors.square_()).view_as(scale) * unit.square()

    def nearest(self, values: Tensor, out: Tensor | None = None) -> Tensor:
        levels = self.format.levels
        if levels[-1] - levels[0] < len(levels):
            return torch.round(values, out=out).clamp_(levels[0], levels[-1])
        halves = torch.add(self.table_start, values, alpha=2).clamp_(0, len(self.table) - 1).int()
        return self.table[halves] if out is None else torch.index_select(self.table, 0, halves, out=out)

    @cached_property
    def levels(self) -> Tensor:
        return torch.tensor(self.format.levels, dtype=torch.float32, device=self.rows.device)

    @cached_property
    def table_start(self) -> Tensor:
        return -2 * self.levels[0]

    @cached_property
    def table(self) -> Tensor:
        """The nearest level for each half unit from the lowest level up. Levels are integers, so this is exact."""
        centers = torch.arange(self.format.levels[0], self.format.levels[-1], 0.5, device=self.rows.device) + 0.25
        return self.levels[(centers[:, None] - self.levels).abs().argmin(1)]


def _half(x: Tensor) -> Tensor:
    return x.clamp(-LARGEST_HALF, LARGEST_HALF).half().float()
