"""int8-static: int8 weights, with each layer's input range fixed by SmoothQuant and a clipping strategy."""

from math import prod
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field, PrivateAttr
from torch import Tensor

from hfquant.formats import Parts
from hfquant.formats.static import MAX_COLUMNS, PAIR_LIMIT, StaticInt8
from hfquant.layers.find import Weight
from hfquant.methods.base import Job, Method, snap, snap_up
from hfquant.methods.calibration.batches import observable
from hfquant.methods.calibration.statistics import Observation
from hfquant.methods.clipping import Clipping, Distribution, Range, clip
from hfquant.methods.gptq import Gptq
from hfquant.methods.int8 import RoundInt8
from hfquant.methods.smoothing import SmoothingMethod

DAMPING = 0.001  # GPTQ's damping, relative to the Hessian's mean diagonal


class RoundStatic(SmoothingMethod[Observation]):
    clipping: Clipping | None = None  # None is "none" for convolutions, and "histogram" for linear layers
    stds: Annotated[float, Field(gt=0)] = 6.0  # for n_std
    percentile: Annotated[float, Field(gt=50, le=100)] = 99.999
    per_channel: bool = True
    feedback: bool = True  # GPTQ, for the first, narrow convolutions, whose inputs are highly correlated
    fold_batch_norm: bool = True
    dynamic_above: Annotated[float, Field(ge=0)] = 0.03  # a linear layer with a larger predicted_error gets int8

    worst_error: ClassVar[float] = 1.0
    _taps: int = PrivateAttr(1)

    @property
    def observes(self) -> Literal["ranges"]:
        return "ranges"

    def format(self) -> StaticInt8:
        return StaticInt8(taps=self._taps)

    def for_weight(self, weight: Weight) -> Method:
        """Returns the method for this weight. One with no single input to range, such as a tied one, gets int8."""
        geometry = weight.geometry
        if len(weight.uses) > 1 or not observable(weight.uses[0]) or geometry.columns > MAX_COLUMNS:
            return RoundInt8()
        # Convolutions are not clipped: large activations carry the features, and pooling averages out rounding noise.
        clipping = self.clipping or ("none" if geometry.axes == "conv" else "histogram")
        method = self.model_copy(update={"clipping": clipping})
        method._taps = prod(geometry.shape[2:]) if geometry.axes == "conv" else 1
        return method

    def range(self, values: Distribution) -> Range:
        return clip(values, self.clipping or "none", self.stds, self.percentile)

    def settle(self, job: Job, observed: Observation | None) -> Method:
        if observed is None:
            return RoundInt8()
        is_too_coarse = "linear" in job.weight.kinds and self.predicted_error(job, observed) > self.dynamic_above
        return RoundInt8() if is_too_coarse else self

    def predicted_error(self, job: Job, observed: Observation) -> float:
        """Returns the RMS noise that rounding the input adds to the output, relative to a typical input's output.

        With c[j] the squared norm of weight column j, and mse the error of rounding the smoothed input, it is
        sqrt(mse * sum(c * smoothing^2) / sum(c * mean|x|^2)). The mean of |x| keeps rare outliers from hiding noise.
        """
        columns = sum(rows.square().reshape(-1, len(observed.smoothing)).sum(0).double() for rows in job.chunks())
        noise = observed.values.squared_error(*torch.tensor(self.range(observed.values), dtype=torch.float64))
        noise = noise * (columns * torch.tensor(observed.smoothing).square()).sum()
        return float(noise / (columns * torch.tensor(observed.magnitudes).square()).sum().clamp(min=1e-300)) ** 0.5

    def encode(self, job: Job, observed: Observation) -> Parts:
        low, high = self.range(observed.values)
        step = (high - low) / 255 or 1.0
        gain = snap((1 / (step * torch.tensor(observed.smoothing, dtype=torch.float64))).clamp(1e-30, 1e30))
        format, gains = self.format(), gain.repeat(self._taps)

        gptq = None
        if self.feedback and observed.hessian is not None:
            gptq = Gptq.prepare(observed.hessian * gains * gains[:, None], 1, DAMPING)

        def scales(rows: Tensor) -> Tensor:
            return snap_up(pair_scales(rows, format))

        tensor_scale = None if self.per_channel else max(float(scales(rows / gains).max()) for rows in job.chunks())

        def encode_rows(rows: Tensor) -> Parts:
            rows = rows / gains
            scale = scales(rows) if tensor_scale is None else rows.new_full((len(rows),), tensor_scale)
            rows = rows / scale[:, None]
            codes = rows.round_() if gptq is None else round_pairs_with_gptq(gptq, rows, len(gain))
            return {"codes": codes, "scale": scale, "code_sums": codes.sum(1)}

        ranges = {"input_gain": gain, "input_zero": torch.tensor([round(-low / step)])}
        return job.gather(ranges, map(encode_rows, job.chunks()))


def pair_scales(rows: Tensor, format: StaticInt8) -> Tensor:
    """Each row's least scale that keeps codes within 127, and pairs' sums, which rounding raises by 1, in bounds."""
    return torch.maximum(rows.abs().amax(1) / 127, format.pair_sums(rows) / (PAIR_LIMIT - 1))


def round_pairs_with_gptq(gptq: Gptq, rows: Tensor, channels: int) -> Tensor:
    """Rounds rows by GPTQ, clamping each code so that its sum with its partner stays within PAIR_LIMIT."""
    codes = torch.zeros(rows.T.shape)

    def round_column(column: int, values: Tensor) -> Tensor:
        other = column % channels ^ 1
        partner = codes[column - column % channels + other] if other < channels else torch.zeros(())
        codes[column] = values.round().clamp_(-127, 127).clamp_(-PAIR_LIMIT - partner, PAIR_LIMIT - partner)
        return codes[column]

    gptq.round_columns(rows, round_column)
    return codes.T.contiguous()
