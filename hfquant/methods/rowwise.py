"""row-int8 and fp8: rounds to nearest with a scale for each row. Given data, row-int8 applies SmoothQuant first."""

from abc import abstractmethod
from typing import ClassVar, Literal

import torch
from pydantic import PrivateAttr
from torch import Tensor

from hfquant.formats import Parts
from hfquant.formats.rowwise import Fp8, RowInt8
from hfquant.layers.find import Weight
from hfquant.methods.base import Job, Method, snap, snap_up
from hfquant.methods.calibration.batches import observable
from hfquant.methods.calibration.statistics import Observation
from hfquant.methods.smoothing import SmoothingMethod

FP8_CANDIDATES, WIDEST_SEARCHED = 24, 2048  # in wider rows, a search would save too little


class RoundRowwise(SmoothingMethod[Observation | None]):
    worst_error: ClassVar[float] = 1.0
    _smoothed: bool = PrivateAttr(False)

    @property
    def observes(self) -> Literal["ranges"] | None:
        return "ranges" if self._smoothed else None

    @abstractmethod
    def format(self) -> RowInt8 | Fp8: ...

    @abstractmethod
    def to_codes(self, rows: Tensor) -> Tensor: ...

    def with_data(self, weight: Weight) -> Method:
        method = self.model_copy()
        method._smoothed = self.smoothing > 0 and weight.kinds == {"linear"} and all(map(observable, weight.uses))
        return method

    def encode(self, job: Job, observed: Observation | None) -> Parts:
        gain = torch.ones(job.weight.geometry.columns)
        if observed is not None:
            factors = torch.tensor(observed.smoothing)
            gain = snap(factors.median() / factors)
        shared = {"input_gain": gain} if self._smoothed else {}
        return job.gather(shared, (self.round(rows / gain) for rows in job.chunks()))

    def round(self, rows: Tensor) -> Parts:
        scale = self.scales(rows)
        return {"codes": self.to_codes(rows / scale[:, None]), "scale": scale}

    def scales(self, rows: Tensor) -> Tensor:
        return snap_up(rows.abs().amax(1) / self.format().limit)


class RoundRowInt8(RoundRowwise):
    weight_only: bool = False

    def format(self) -> RowInt8:
        return RowInt8(smoothed=self._smoothed, weight_only=self.weight_only)

    def to_codes(self, rows: Tensor) -> Tensor:
        return rows.round().to(torch.int8)

    def with_data(self, weight: Weight) -> Method:
        return self if self.weight_only else super().with_data(weight)


class RoundFp8(RoundRowwise):
    kind: Literal["e4m3", "e5m2"] = "e4m3"

    def format(self) -> Fp8:
        return Fp8(kind=self.kind)

    def to_codes(self, rows: Tensor) -> Tensor:
        return rows.to(self.format().dtype).view(torch.uint8)

    def scales(self, rows: Tensor) -> Tensor:
        """Returns each row's best scale from the octave above the least.

        A float's error is relative, so all are as good on average. The luckiest saves about 3.2 / sqrt(columns) of the
        squared error.
        """
        least = super().scales(rows)
        if rows.shape[1] > WIDEST_SEARCHED:
            return least
        tried = snap(least * torch.exp2(torch.arange(FP8_CANDIDATES).to(least) / FP8_CANDIDATES)[:, None])
        splitter, costs = 1 + 2**23 * torch.finfo(self.format().dtype).eps, []
        for scale in tried:  # Veltkamp's split rounds the mantissa, several times as fast as a cast does
            spread = (values := rows / scale[:, None]) * splitter
            costs.append(values.sub_(spread.sub_(spread - values)).norm(dim=1) * scale / least)
        return tried.gather(0, torch.stack(costs).argmin(0, keepdim=True))[0]

    def with_data(self, weight: Weight) -> Method:
        return self  # fp8's relative precision does not depend on a token's outliers, so smoothing gains nothing
