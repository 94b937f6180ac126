"""The levels of `--effort`: how much each calibrates, its time and memory, and the default on this machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal

import psutil
import torch

from hfquant.common.progress import log
from hfquant.layers.find import Weight

EffortName = Literal["low", "medium", "high"]

MOST_TOKENS = 131072
TOKENS_PER_BATCH = 512  # roughly, for the estimates
# Resident bytes for each input value of the widest layer: three live float32 copies, and two in the allocator's gaps.
BYTES_PER_INPUT = 20
FLOPS_PER_THREAD, FLOPS_OF_A_GPU = 55e9, 10e12  # in float32. The GPU's is a guess
FLOPS_TO_ROUND = 60e3  # what rounding one weight costs, in the time of that many operations
SECONDS_FOR_HIGH, SECONDS_FOR_MEDIUM = 12 * 60, 3 * 3600  # the default is the most effort that takes no longer
WEIGHTS_PER_DISTILLED_TOKEN = 200  # a smaller model has fewer scales to train
FEWEST_DISTILLED_TOKENS = 32768  # fewer gain too little to be worth a float copy of the model
LARGEST_STUDENT = 300_000_000  # weights, tables included. Distillation holds them all in float32


@dataclass(frozen=True)
class Effort:
    name: EffortName
    tokens_per_column: int  # a Hessian of [columns, columns] is well estimated only from several times `columns` tokens
    fewest_tokens: int
    corrects_drift: bool
    gradient_batches: int  # for the output Hessians of two-sided feedback
    distillation_flops: float = 0.0

    def tokens(self, weights: Sequence[Weight]) -> int:
        """Returns how many tokens to calibrate on, which grows with the widest layer's inputs."""
        widest = max(weight.geometry.columns for weight in weights)
        return min(max(self.fewest_tokens, self.tokens_per_column * widest), MOST_TOKENS)

    def distillation_tokens(self, weights: Sequence[Weight]) -> int:
        """Returns how many tokens to distil on: what `distillation_flops` pays for, or zero to skip distillation.

        The count does not depend on the machine, so a named effort does the same work everywhere.
        """
        size = sum(prod(weight.geometry.shape) for weight in weights)
        affordable = int(self.distillation_flops / max(_distillation_per_token(weights), 1))
        tokens = min(affordable, size // WEIGHTS_PER_DISTILLED_TOKEN)
        return tokens if tokens >= FEWEST_DISTILLED_TOKENS and size <= LARGEST_STUDENT else 0

    def seconds(self, weights: Sequence[Weight], tokens: int | None = None) -> float:
        """Estimates the time for one pass of GPTQ and any distillation, if every token goes through every matrix."""
        forward, hessians, factoring = _operations(weights)
        per_token = 2 * forward + 3 * hessians if self.corrects_drift else forward + hessians
        gradients = TOKENS_PER_BATCH * self.gradient_batches * 3 * forward
        rounding = FLOPS_TO_ROUND * sum(prod(weight.geometry.shape) for weight in weights)
        distillation = self.distillation_tokens(weights) * _distillation_per_token(weights)
        total = (tokens or self.tokens(weights)) * per_token + gradients + rounding + factoring + distillation
        return total / _flops()

    def activation_bytes(self, weights: Sequence[Weight]) -> int:
        """Estimates the memory for all tokens' inputs to the widest layer. Drift correction holds them twice."""
        widest = max(weight.geometry.columns for weight in weights)
        return self.tokens(weights) * BYTES_PER_INPUT * widest * (1 + self.corrects_drift)

    def announce(self, weights: Sequence[Weight], tokens: int) -> None:
        if (seconds := self.seconds(weights, tokens)) >= 60:
            message = "At --effort %s, calibrating on up to %s tokens may take %s"
            log.info(message, self.name, f"{tokens:,}", _duration(seconds))

    def announce_search(self, weights: Sequence[Weight], tokens: int, sensitivity_tokens: int) -> None:
        """Logs the time that `auto` may take: to measure sensitivities once, and then to calibrate each mix."""
        forward, hessians, factoring = _operations(weights)
        sensitivity = (sensitivity_tokens * (4 * forward + hessians) + factoring) / _flops()
        if sensitivity + (each_mix := self.seconds(weights, tokens)) >= 60:
            message = "At --effort %s, the search may take %s for its first mix, and %s for any other"
            log.info(message, self.name, _duration(sensitivity + each_mix), _duration(each_mix))


def _operations(weights: Sequence[Weight]) -> tuple[int, int, int]:
    """Returns the FLOPs of one token's forward pass, of adding a token to the Hessians, and of factoring them all."""
    matrices = [weight.geometry for weight in weights if weight.kinds != {"embedding"}]
    forward = sum(2 * matrix.rows * matrix.columns for matrix in matrices)
    return forward, sum(matrix.columns**2 for matrix in matrices), sum(8 * matrix.columns**3 for matrix in matrices)


def _flops() -> float:
    return FLOPS_OF_A_GPU if torch.cuda.is_available() else FLOPS_PER_THREAD * torch.get_num_threads()


def _duration(seconds: float) -> str:
    if seconds < 90:
        return "a minute"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"


def _distillation_per_token(weights: Sequence[Weight]) -> int:
    """Returns the FLOPs of distilling on one token: two forward passes, and a backward one that counts as two."""
    return sum(8 * prod(weight.geometry.shape) for weight in weights if weight.kinds != {"embedding"})


EFFORTS = {
    effort.name: effort
    for effort in (
        Effort("low", tokens_per_column=4, fewest_tokens=8192, corrects_drift=False, gradient_batches=0),
        Effort("medium", tokens_per_column=10, fewest_tokens=16384, corrects_drift=True, gradient_batches=8),
        Effort(
            "high",
            tokens_per_column=32,
            fewest_tokens=16384,
            corrects_drift=True,
            gradient_batches=16,
            distillation_flops=10e12,
        ),
    )
}


def choose_effort(name: EffortName | None, weights: Sequence[Weight]) -> Effort:
    """Returns the named effort, or else the highest that fits its time limit and half of this machine's memory.

    The choice goes by the machine's size and not by its load, so that a second run gives the same files.
    """
    if name:
        return EFFORTS[name]
    room = psutil.virtual_memory().total / 2
    for effort, limit in ((EFFORTS["high"], SECONDS_FOR_HIGH), (EFFORTS["medium"], SECONDS_FOR_MEDIUM)):
        if effort.seconds(weights) <= limit and effort.activation_bytes(weights) <= room:
            return effort
    return EFFORTS["low"]
