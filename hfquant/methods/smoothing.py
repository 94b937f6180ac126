"""SmoothQuant (Xiao et al., 2022, arXiv:2211.10438): moves outliers from a layer's inputs into its weights.

Input channel j is divided by s[j] and weight column j multiplied by it, which leaves the product unchanged:

    s[j] = max|x[j]|^alpha / max|w[:, j]|^(1 - alpha)
"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from hfquant.methods.base import Job, Method, Observed
from hfquant.methods.calibration.statistics import Observation, Smoother

PEAK_FLOOR = 0.03  # of the mean peak. A channel that was near zero in calibration may not be on other data


class SmoothingMethod(Method[Observed]):
    smoothing: Annotated[float, Field(ge=0, le=1)] = 0.5  # alpha; 0 turns smoothing off

    def smoother(self, job: Job) -> Smoother:
        """Returns the function from input peaks to s. Weight rows are normalised first, as each has its own scale."""

        def factors(peaks: Tensor) -> Tensor:
            if not self.smoothing:
                return torch.ones_like(peaks)
            relative = (rows.abs() / rows.abs().amax(1, keepdim=True).clamp(min=1e-30) for rows in job.chunks())
            weights = torch.stack([rows.reshape(-1, len(peaks)).amax(0) for rows in relative]).amax(0)
            inputs, weights = (x.clamp(min=PEAK_FLOOR * float(x.mean()) + 1e-20) for x in (peaks, weights))
            return inputs**self.smoothing / weights ** (1 - self.smoothing)

        return factors

    def settle(self, job: Job, observed: Observation | None) -> Method:
        """Returns this method or a fallback, given the inputs' statistics, which are None if no batch got there."""
        return self
