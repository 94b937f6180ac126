"""Collects the statistics of a float model's activations, for static ranges and SmoothQuant.

The first pass finds each channel's extremes, which fix the smoothing factors and the histogram's bins. The second
fills the bins. There are no moving averages, so the order and the size of the batches do not matter. Padding is left
out. A sample is one item of a batch: a text, an image or a clip.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Annotated, Any, Literal

import torch
from pydantic import GetPydanticSchema
from torch import Tensor, nn

from hfquant.common.progress import track
from hfquant.errors import InputError
from hfquant.layers.convolution import patches
from hfquant.methods.calibration.batches import Calibration, with_batch_axis
from hfquant.methods.calibration.torch_state import without_autocast
from hfquant.methods.clipping import Distribution
from hfquant.tasks import Batch

BINS = 2048
HESSIAN_COLUMNS = 1152  # 3 x 3 x 128. Wider convolutions lie deep in a network, and gain little from GPTQ
PATCHES_PER_SAMPLE = 256
HEADROOM_QUANTILE = 0.99  # over channels; it leaves out the outlier channels that smoothing is meant to shrink

Place = tuple[str, Literal["input", "output"]]  # a module's name, and which side of it
Smoother = Callable[[Tensor], Tensor]  # [channels] expected peaks to [channels] SmoothQuant factors


@dataclass(frozen=True)
class Observation:
    """The statistics of one module's input or output, over all the calibration data."""

    peak: float  # the largest magnitude, before smoothing
    smoothing: list[float]  # [channels]: the factor by which each is divided
    magnitudes: list[float]  # each channel's mean |x|, before smoothing
    values: Distribution  # the distribution of all the values, after smoothing
    # E[x^T x] over patches, for convolutions of up to HESSIAN_COLUMNS. pydantic passes it through unchecked.
    hessian: Annotated[Tensor | None, GetPydanticSchema(lambda _, handler: handler(Any))] = None


class _Observer:
    """Accumulates one place's statistics, from one sample of [channels, positions] at a time."""

    def __init__(self) -> None:
        self.low = self.high = torch.empty(0)  # [channels]
        self.top_peaks = torch.empty(0)  # [2, channels]: the largest and second largest of the samples' max |x|
        self.sums = torch.empty(0)  # [2, channels]: of x and of |x|
        self.products: Tensor | None = None  # [columns, columns]: the sum of x^T x over patches
        self.positions = self.samples = 0
        # Sums of each sample's minimum and maximum, of |x - mean| and of (x - mean)^2; and the histogram.
        self.totals, self.counts = torch.zeros(4, dtype=torch.float64), torch.zeros(BINS, dtype=torch.int64)

    def first_pass(self, x: Tensor) -> None:
        low, high = x.amin(1), x.amax(1)
        peaks = torch.maximum(-low, high)[None]
        if not self.samples:
            self.low, self.high, self.top_peaks, self.sums = low, high, torch.zeros_like(peaks), x.new_zeros(2, len(x))
        self.low, self.high = low.minimum(self.low), high.maximum(self.high)
        self.top_peaks = torch.cat([peaks, self.top_peaks]).topk(2, 0).values
        self.sums = self.sums + torch.stack([x.sum(1), x.abs().sum(1)]).double()
        self.positions, self.samples = self.positions + x.shape[1], self.samples + 1

    def add_patches(self, module: nn.Conv1d | nn.Conv2d, x: Tensor) -> None:
        if prod(module.weight.shape[1:]) > HESSIAN_COLUMNS:
            return
        for image in x.reshape(-1, 1, *x.shape[-len(module.kernel_size) - 1 :]):
            rows = patches(module, image).flatten(0, -2)
            rows = rows[:: len(rows) // PATCHES_PER_SAMPLE | 1]
            self.products = (rows.T @ rows).double().add_(0 if self.products is None else self.products)

    def choose_smoothing_and_bins(self, smoother: Smoother | None) -> None:
        """Fixes the SmoothQuant factors and the histogram's range, between the two passes.

        A channel that stayed small on the calibration data may be large on other data, and smoothing would then clip
        it. The gap between a channel's two largest samples shows how much one more sample can add, so every channel
        gets the same headroom:  expected peak = peak + quantile over channels of (peak - second peak).
        """
        peaks, runners_up = self.top_peaks
        if self.samples > 1:
            peaks = peaks + (peaks - runners_up).quantile(HEADROOM_QUANTILE, interpolation="lower")
        self.smoothing = smoother(peaks.cpu()).to(peaks) if smoother else torch.ones_like(peaks)
        self.range = float((self.low / self.smoothing).min()), float((self.high / self.smoothing).max())
        self.mean = float((self.sums[0] / self.smoothing).mean()) / self.positions

    def second_pass(self, x: Tensor) -> None:
        x, (low, high) = x / self.smoothing[:, None], self.range
        bins = (x - low).mul_(BINS / (high - low or 1)).clamp_(0, BINS - 1).to(torch.int16)
        self.counts += bins.reshape(-1).bincount(minlength=BINS).cpu()  # several times quicker than histc
        extremes, distances = x.aminmax(), x.sub_(self.mean).abs_()
        self.totals += torch.stack([*extremes, distances.sum(), distances.square_().sum()]).cpu()

    def result(self) -> Observation:
        count, (lows, highs, distance, square) = self.positions * len(self.low), self.totals.tolist()
        spreads, extremes = ((square / count) ** 0.5, distance / count), (lows / self.samples, highs / self.samples)
        values = Distribution(*self.range, self.mean, *spreads, *extremes, self.counts.tolist())
        peak = float(self.top_peaks.max())
        hessian = None if self.products is None else (self.products / self.samples).float().cpu()
        return Observation(peak, self.smoothing.tolist(), (self.sums[1] / self.positions).tolist(), values, hessian)


def _samples(module: nn.Module, x: Tensor, batch: Batch, by_channel: bool) -> Iterator[Tensor]:
    """Splits a batch into samples: [channels, positions] without padding if `by_channel`, else [1, values]."""
    if not by_channel:
        yield from x.reshape(len(x) if x.ndim > 1 else 1, 1, -1)
    elif isinstance(module, nn.Conv1d | nn.Conv2d):
        yield from with_batch_axis(module, x).flatten(2)
    elif masks := [mask for mask in batch.masks if x.shape[:-1] in (mask.shape, (mask.numel(),))]:
        yield from (rows[real].T for rows, real in zip(x.view(*masks[0].shape, -1), masks[0].to(x.device), strict=True))
    else:
        yield from x.reshape(len(x) if x.ndim > 1 else 1, -1, x.shape[-1]).mT


@torch.no_grad()
def observe(
    calibration: Calibration, places: Mapping[Place, Smoother | None], tied: Mapping[Place, list[str]] | None = None
) -> dict[Place, Observation]:
    """Returns the statistics of each place that the data reaches, by channel if the place has a smoother.

    A place covers every call of its module, and of the layers that `tied` names for it.
    """
    observers = {place: _Observer() for place in places}

    @without_autocast()
    def watch(
        place: Place, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], output: object = None
    ) -> None:
        x = next(iter((*args, *kwargs.values()))) if place[1] == "input" else output
        if isinstance(x, Tensor) and x.numel():
            for sample in _samples(module, x.float().contiguous(), batch, places[place] is not None):
                if sample.numel() and place in observers:
                    getattr(observers[place], stage)(sample)
            if stage == "first_pass" and places[place] and isinstance(module, nn.Conv1d | nn.Conv2d):
                observers[place].add_patches(module, x.float())

    with ExitStack() as cleanup:
        for place in places:
            for module in set(map(calibration.model.get_submodule, [place[0], *(tied or {}).get(place, ())])):
                register = module.register_forward_pre_hook if place[1] == "input" else module.register_forward_hook
                cleanup.enter_context(register(partial(watch, place), with_kwargs=True))
        stage = "first_pass"
        for batch in track(calibration.batches, "Finding the ranges of the activations"):
            calibration.run(batch)
        observers = {place: observer for place, observer in observers.items() if observer.samples}
        for place, observer in observers.items():
            if not (observer.low.isfinite().all() and observer.high.isfinite().all()):
                raise InputError(f"The {place[1]} of {place[0]} is not finite on the calibration data.")
            observer.choose_smoothing_and_bins(places[place])
        stage = "second_pass"
        for batch in track(calibration.batches, "Filling their histograms"):
            calibration.run(batch)
    return {place: observer.result() for place, observer in observers.items()}
