"""Block formats: proposes each block's scales and offsets, and rounds on the best, by GPTQ or to nearest."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from hfquant.formats import Format, Parts
from hfquant.formats.base import split_columns
from hfquant.formats.blocks import E2M1_LEVELS, BlockFormat
from hfquant.formats.ggml import CodebookFormat
from hfquant.methods.base import Job
from hfquant.methods.ggml_codebooks import SMALLEST_HALF, round_to_codebook
from hfquant.methods.gptq import Gptq, GptqMethod, damping_units
from hfquant.methods.grid_search import CANDIDATES, Found, GridSearch
from hfquant.methods.rows import EncodeChunks, encode_rows
from hfquant.methods.slabs import SLAB_WEIGHTS, Chunk, map_in_slabs
from hfquant.methods.sweeps import SWEEPS, SweptGptq

REACH = 1.5  # in steps: how far a candidate's range can be from the block's own
WIDE_REACH = 2.0  # the same for more than 32 columns, whose extremes are further from the bulk
NEARBY = 0.45  # the second round's spacing, over the first's
LEAST_SHRINK = 0.04  # with many levels, candidates that are only a step apart would round most values alike
HEADROOM = 1.1  # the factor on a super-block's largest scale, since GPTQ widens the blocks that it reaches late
IMPORTANCE_DAMPING = 0.1  # times the mean importance, added since a quiet channel may not be so on other text
RATED_WEIGHTS = 1 << 14  # how many weights `relative_error` samples


class BlockMethod(GptqMethod):
    """Rounds to a `BlockFormat`. A row that is not whole blocks is padded with zeros."""

    @property
    def rounds_two_sided(self) -> bool:
        return self.feedback

    @abstractmethod
    def grid(self) -> BlockFormat:
        """Returns the blocks and the levels to round to."""

    def format(self) -> Format:
        return self.grid()

    def stored(self, parts: Parts, columns: int) -> Parts:
        """Returns the parts of `format`, given those of `grid`."""
        return parts

    def order_of_columns(self) -> list[int] | slice:
        """Returns the model's column for each of the file's. Blocks follow the file's order."""
        return slice(None)

    def encode(self, job: Job, observed: Tensor | None) -> Parts:
        """Quantizes the job's weight. `observed` is a Hessian for GPTQ, or its diagonal to weight the scale search."""
        return encode_rows(job, {}, observed, partial(self._encoder_for, job))

    def _encoder_for(self, job: Job, observed: Tensor | None, excess: Tensor | None) -> EncodeChunks:
        format, order, gptq, importance = self.grid(), self.order_of_columns(), None, None
        if observed is not None and observed.ndim == 1:
            importance = observed[order] / observed.mean().clamp(min=1e-30) + IMPORTANCE_DAMPING
        elif observed is not None:
            gptq = SweptGptq(self._prepare(job, observed, excess), SWEEPS if job.refines else 0)
        names = list(job.encoding.layout)

        def round_rows(rows: Tensor) -> Chunk:
            padded = split_columns(rows[:, order], format.block).flatten(1)
            parts = _round(format, padded, importance, gptq)
            return itemgetter(*names)(self.stored(parts, rows.shape[1]))

        def encode_chunks(chunks: Iterable[Tensor]) -> Iterator[Parts]:
            slabs = map_in_slabs(round_rows, zip(chunks), SLAB_WEIGHTS if gptq else SLAB_WEIGHTS // 4)
            return (dict(zip(names, slab, strict=True)) for slab in slabs)

        return encode_chunks

    def _prepare(self, job: Job, hessian: Tensor, excess: Tensor | None) -> Gptq:
        """Adds the sink, damps, and factors in the file's order of columns."""
        format, order, units = self.grid(), self.order_of_columns(), damping_units(hessian.diagonal())
        if job.sink is not None:  # attention averages over tokens, which leaves the directions that are best estimated
            hessian, units = hessian.addr(job.sink, job.sink), units / 2
        damping: float | Tensor = self.damping
        # A table's rows are looked up, so its damping stands for a cost that is the same in every column.
        if "embedding" not in job.weight.kinds and (mean := hessian.diagonal().double().mean()) > 0:
            damping = self.damping * units[order] / mean
        has_groups = isinstance(format, CodebookFormat)  # whose columns must stay neighbours
        hessian, excess = hessian[order][:, order], None if excess is None else excess[order]
        return Gptq.prepare(hessian, format.block, damping, "blocks" if has_groups else "columns", excess)


def relative_error(format: BlockFormat, rows: Tensor) -> float:
    """Returns the relative squared error of rounding to nearest, on a sample of these rows' super-blocks."""
    some = torch.nn.functional.normalize(rows[:: len(rows) // 256 + 1]).reshape(-1, format.super_block)
    some = some[torch.randperm(len(some), generator=torch.Generator().manual_seed(0))[: RATED_WEIGHTS // some.shape[1]]]
    decoded = format.decode(_round(format, some, None, None), format.super_block)
    return float((decoded - some).square().sum() / some.square().sum().clamp(min=1e-30))


def _round(format: BlockFormat, rows: Tensor, importance: Tensor | None, gptq: SweptGptq | None) -> Parts:
    if isinstance(format, CodebookFormat):
        return round_to_codebook(format, rows, importance, gptq)
    return Rounder(format, rows, importance).round(gptq)


class Proposals(NamedTuple):
    """A type's 16 candidates. For a block's size and low end, scale = size * gain and offset = low + size * shift."""

    search: GridSearch
    gains: Tensor
    shifts: Tensor
    # For a second round: what to add to the winner's gain and shift, to fill the gaps around it. The first is zero.
    nearby: tuple[Tensor, Tensor] | None = None

    @staticmethod
    @lru_cache(maxsize=64)
    def of(format: BlockFormat) -> "Proposals":
        levels, reach = format.levels, (REACH if format.block <= 32 else WIDE_REACH) / len(format.levels)
        search = GridSearch(torch.tensor([levels]))
        if format.has_offset:  # each lower end is tried with each upper end
            cuts = torch.linspace(-reach / 4, reach / 2, round(CANDIDATES**0.5), dtype=torch.float32)
            from_low, from_high = torch.cartesian_prod(cuts, cuts).T
            moves = torch.cartesian_prod(*[(cuts - cuts.mean()) * NEARBY] * 2)
            moves[0] = 0
            nearby = -moves.sum(1) / levels[-1], moves[:, 0]
            return Proposals(search, (1 - from_low - from_high) / levels[-1], from_low, nearby)
        if levels == E2M1_LEVELS:
            # Either the powers of two on both sides of the scale that would just hold the peak, or every e4m3 from a
            # little below that scale to beyond the one that puts the peak on 4, where the levels are closer.
            least, most = (0.55, 1.45) if format.scale_dtype == torch.float8_e8m0fnu else (0.8, 1.7)
            gains = torch.linspace(least, most, CANDIDATES, dtype=torch.float32) / levels[-1]
            return Proposals(search, gains, torch.zeros_like(gains))
        # The lowest level is further from zero than the highest. A scale may be negative, so either can take the peak.
        stretches = torch.linspace(1 - max(reach, LEAST_SHRINK), 1 + reach, CANDIDATES, dtype=torch.float32)
        gains = 1 / (torch.tensor([levels[0], levels[-1]]).repeat(CANDIDATES // 2) * stretches)
        return Proposals(search, gains, torch.zeros_like(gains))


@dataclass
class Rounder:
    """Rounds some rows of a matrix."""

    format: BlockFormat
    rows: Tensor
    importance: Tensor | None = None  # [columns]: the weight of each column's squared error, when there is no GPTQ

    def round(self, gptq: SweptGptq | None) -> Parts:
        format, blocks = self.format, self.rows.unflatten(1, (-1, self.format.block))
        (search, gains, shifts, nearby), count = Proposals.of(format), blocks.shape[1]
        codes = torch.empty_like(blocks, dtype=torch.uint8)
        scales, offsets = blocks.new_zeros(2, count, len(blocks))

        def round_block(number: int, values: Tensor, factor: Tensor | None) -> Tensor:
            size, low = self.extent(values := values.to(blocks))
            importance = None if self.importance is None else self.importance.view(count, -1)[number]

            def search_among(gains: Tensor, shifts: Tensor) -> tuple[Found, Tensor, Tensor | None]:
                scale = self.storable(number, size * gains, 0)
                offset = self.storable(number, torch.addcmul(low, size, shifts), 1) if format.has_offset else None
                return search(values, factor, scale, offset, importance), scale, offset

            found, scale, offset = search_among(gains, shifts)
            if nearby:
                best = found.best[:, None]
                found, scale, offset = search_among(gains[best] + nearby[0], shifts[best] + nearby[1])
            codes[:, number], scales[number] = found.codes, scale.gather(1, found.best[:, None])[:, 0]
            if offset is not None:
                offsets[number] = offset.gather(1, found.best[:, None])[:, 0]
            return found.rounded

        if gptq:
            gptq.round(self.rows, round_block, (codes, scales.T, offsets.T))
            places = gptq.order.cpu().argsort()  # act-order has moved the columns inside each block
            codes = codes.gather(2, (places % format.block).view(count, -1).expand_as(codes))
        else:
            for number in range(count):
                round_block(number, blocks[:, number], None)

        parts = {"codes": codes.flatten(1)}
        for name, values, units in zip(
            ("scale", "offset"), (scales.T, offsets.T), self.units or (None, None), strict=True
        ):
            if units is None:
                parts |= {name: values, f"block_{name}": torch.ones_like(values)}
            else:
                integers = values.unflatten(1, (units.shape[1], -1)) / units[:, :, None]
                parts |= {name: units, f"block_{name}": integers.round().flatten(1)}
        return {name: parts[name] for name in format.layout(*self.rows.shape)}

    def extent(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the size and the low end of blocks of [..., columns]. With no offset, a size is a signed peak."""
        low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
        if not self.format.has_offset:
            return torch.where(high > -low, high, low), torch.zeros_like(low)
        low = low.clamp_(max=0) if self.format.block_scales else low  # the K types' offsets cannot be positive
        return high - low, low

    @cached_property
    def units(self) -> tuple[Tensor, Tensor] | None:
        """The super-blocks' scales and offsets, each [rows, super-blocks]: just large enough for all their blocks."""
        format, (_, gains, shifts, _) = self.format, Proposals.of(self.format)
        if format.block_scales is None:
            return None
        size, low = self.extent(self.rows.unflatten(1, (-1, format.super_block // format.block, format.block)))
        usual = size * gains.abs().median(), low - size * (-shifts).median()
        scale, offset = (
            format.storable(HEADROOM * x.abs().amax((2, 3)) / format.block_scales[-1]).clamp(min=SMALLEST_HALF)
            for x in usual
        )
        return scale, -offset

    def storable(self, number: int, wanted: Tensor, which: int) -> Tensor:
        """Returns the nearest scales (`which` is 0) or offsets (1) that the format can store for block `number`."""
        if self.units is None or (allowed := self.format.block_scales) is None:
            return self.format.storable(wanted)
        unit = self.units[which][:, number * self.format.block // self.format.super_block, None]
        return wanted.div_(unit).round_().clamp_(allowed[0], allowed[-1]).mul_(unit)
