"""int4: fits 16 grids of 16 levels to the rotated matrix, then rounds to them, by GPTQ or to nearest."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from hfquant.architectures import architectures
from hfquant.formats import Parts
from hfquant.formats.base import split_columns
from hfquant.formats.int4 import GRIDS, LEVELS, Int4
from hfquant.formats.rotated import GROUP, LEVEL_LIMIT, RUN
from hfquant.formats.trellis import Trellis
from hfquant.kernels.cpu.library import supported
from hfquant.layers.find import Weight
from hfquant.methods.base import Job, Method
from hfquant.methods.basis import Basis, row_scales
from hfquant.methods.gptq import Gptq, GptqMethod
from hfquant.methods.grid_search import GridSearch
from hfquant.methods.rows import EncodeChunks, encode_rows
from hfquant.methods.slabs import SLAB_WEIGHTS, Chunk, map_in_slabs
from hfquant.methods.trellis import RoundTrellis

ROW_RMS = 14.0  # a row is scaled to at most this RMS, so that levels within 45 reach 3.2 sigma
RUN_RMS = 20.0  # no run of a scaled row has a larger RMS than this
BINS_PER_UNIT, BIN_RANGE = 4, 96  # values within ±96 are binned in quarters, so that rounding is a look-up
FITTED_RUNS, FITTING_STEPS = 8192, 12


class RoundInt4(GptqMethod):
    fifth_bit: bool = False  # whether a mixture's or a large model's sensitive weights get a 5-bit trellis

    @property
    def rounds_two_sided(self) -> bool:
        return self.feedback

    def format(self) -> Int4:
        return Int4()

    def for_weight(self, weight: Weight) -> Method:
        if self.fifth_bit and weight.is_sensitive and _suits_trellis(weight):
            options = {name: getattr(self, name) for name in GptqMethod.model_fields}
            return RoundTrellis(bits=5, **options).for_weight(weight)
        return super().for_weight(weight)

    def encode(self, job: Job, observed: Tensor | None) -> Parts:
        sample = job.sample()
        basis = Basis.fit(sample, observed, job.chunks())
        grids = Grids.fit(_normalize(basis.weights(sample))[0][:, : max(RUN, sample.shape[1] // RUN * RUN)])
        search = GridSearch(grids.levels)

        def encoder_for(hessian: Tensor | None, _: Tensor | None) -> EncodeChunks:
            gptq = None
            if hessian is not None:
                rotated, short = basis.hessian(hessian), -len(hessian) % GROUP
                gptq = Gptq.prepare(pad(rotated, (0, short, 0, short)) if short else rotated, RUN, self.damping)
            return partial(encode_chunks, gptq)

        def encode_chunks(gptq: Gptq | None, chunks: Iterable[Tensor]) -> Iterator[Parts]:
            def round_rows(values: Tensor, scale: Tensor) -> Chunk:
                return *(_round_with_gptq(gptq, search, values) if gptq else grids.round(values)), scale

            normalized = (_normalize(basis.weights(rows)) for rows in chunks)
            for levels, choices, scale in map_in_slabs(round_rows, normalized, SLAB_WEIGHTS if gptq else 0):
                yield {**Int4.pack(levels, choices), "scale": scale}

        return encode_rows(job, {**basis.parts, "grids": grids.levels}, observed, encoder_for)


def _suits_trellis(weight: Weight) -> bool:
    """Whether the C encoder is there, and the engine could read the halves of a fused gate and up matrix apart."""
    blocks = [family.block for family in architectures().values()]
    fused = tuple(path for block in blocks for role, path in block.items() if role.endswith("gate_up"))
    return bool(supported()) and not (weight.layer.endswith(fused) and weight.geometry.rows % (2 * Trellis.strip))


def _normalize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the rows divided by their scales and padded to whole groups, and those scales."""
    scale = row_scales(rows, ROW_RMS, RUN, RUN_RMS)
    return split_columns(rows / scale[:, None], GROUP).flatten(1).float(), scale


def _round_with_gptq(gptq: Gptq, search: GridSearch, values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each weight's level, [rows, columns], and each run's grid, [rows, runs]."""
    levels = torch.empty(len(values), values.shape[1] // RUN, RUN, dtype=torch.uint8)
    choices = torch.empty_like(levels[:, :, 0])

    def round_run(run: int, block: Tensor, factor: Tensor) -> Tensor:
        levels[:, run], choices[:, run], rounded = search(block, factor)
        return rounded

    gptq.round(values, round_run)
    return levels.flatten(1), choices


def _bins(values: Tensor) -> Tensor:
    return ((values + BIN_RANGE) * BINS_PER_UNIT).clamp_(0, 2 * BIN_RANGE * BINS_PER_UNIT - 1).long()


class Grids:
    """A matrix's grids, with look-ups of [bin, grid]: the nearest level's index, and its squared error."""

    def __init__(self, levels: Tensor) -> None:
        self.levels = levels  # [grid, level]
        centres = (torch.arange(2 * BIN_RANGE * BINS_PER_UNIT) + 0.5) / BINS_PER_UNIT - BIN_RANGE
        distance, self.nearest = (centres[:, None, None] - levels).abs().min(2)  # [bin, grid]
        self.error = distance.square()

    @classmethod
    def fit(cls, values: Tensor) -> "Grids":
        """Lloyd's algorithm: each run takes its best grid, and each level moves to the mean of the values it serves."""
        runs = values.reshape(-1, RUN)
        runs = runs[:: max(1, len(runs) // FITTED_RUNS)]
        bins = _bins(runs)
        # The best levels for N(0, s^2) lie near the quantiles of N(0, 3 s^2). Each grid starts from a different s,
        # taken from the runs' own, and is shifted a little so that some grids suit lopsided runs.
        normal = 3**0.5 * torch.special.ndtri((torch.arange(LEVELS) + 0.5) / LEVELS).clamp(-1.6, 1.6)
        widths = runs.square().mean(1).sqrt().quantile((torch.arange(GRIDS) + 0.5) / GRIDS)
        levels = widths[:, None] * (normal + torch.tensor([0.06, -0.06, 0.2, -0.2]).repeat(GRIDS // 4)[:, None])
        for _ in range(FITTING_STEPS):
            grids = cls(levels.clamp(-LEVEL_LIMIT, LEVEL_LIMIT))
            choices = grids.costs(bins).argmin(1, keepdim=True)
            slots = (choices * LEVELS + grids.nearest[bins, choices]).flatten()
            counts = slots.bincount(minlength=GRIDS * LEVELS).view(GRIDS, LEVELS)
            sums = slots.bincount(runs.flatten().double(), minlength=GRIDS * LEVELS).view(GRIDS, LEVELS)
            levels = torch.where(counts > 0, sums / counts, grids.levels).float()
        return cls(levels.round().clamp(-LEVEL_LIMIT, LEVEL_LIMIT))

    def costs(self, bins: Tensor) -> Tensor:
        """Returns each run's squared error on each grid, as [runs, grids], given its bins of [runs, 32]."""
        return torch.nn.functional.embedding_bag(bins, self.error, mode="sum")

    def round(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Rounds to nearest. Returns each weight's level, [rows, columns], and each run's grid, [rows, runs]."""
        bins = _bins(values).view(-1, RUN)
        choices = self.costs(bins).argmin(1, keepdim=True)
        return self.nearest[bins, choices].view_as(values), choices.view(len(values), -1)
