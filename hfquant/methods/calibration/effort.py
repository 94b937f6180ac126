"""The levels of `--effort`: how much each calibrates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Literal

from hfquant.layers.find import Weight, is_large

EffortName = Literal["low", "medium", "high"]

# Drift correction from few tokens restores only the inputs' main directions. The others stay shrunk, the next norm no
# longer scales them back up, and the loss compounds with depth. That grows as the square of the rounding error. So at
# up to these bits a weight, scales included, it outweighs the gain unless each column has this many tokens.
TOKENS_PER_COLUMN_FOR_DRIFT = {3.5: 8, 4.0: 4}
TOKENS_PER_COLUMN_FOR_MIXTURES = 12  # in any format. At 8, Granite's Q4_K_M has a quarter more KL with it
WEIGHTS_PER_DISTILLED_TOKEN = 200  # a smaller model has fewer scales to train
FEWEST_DISTILLED_TOKENS = 32768  # fewer gain too little to be worth a float copy of the model
LARGEST_STUDENT = 300_000_000  # weights, tables included. Distillation holds them all in float32


@dataclass(frozen=True)
class Effort:
    """The counts do not depend on the machine, so a named effort does the same work everywhere."""

    name: EffortName
    # For a small model, and for a large one, whose tokens are dear. A Hessian of [columns, columns] needs more than
    # `columns` tokens, and is well estimated only from several times that.
    tokens_per_column: tuple[int, int]
    token_range: tuple[int, int]
    corrects_drift: bool
    gradient_batches: int  # for the output Hessians of two-sided feedback
    may_stand_in: bool = True  # whether the passes and the Hessians' products may be in int8
    distillation_flops: float = 0.0
    # Whether to spend more on rounding: see sweeps.py, mlp_hessian.py and the finer groups of two_sided.py.
    refines: bool = False
    weighs_sinks: bool = True  # see SINK_SHARE in hessian.py

    def tokens(self, weights: Sequence[Weight]) -> int:
        """Returns how many tokens to calibrate on. That grows with the widest layer's inputs, and with the experts."""
        wanted = round(_widest(weights) * self.tokens_per_column[is_large(weights)])
        return min(max(self.token_range[0], wanted), self.token_range[1])

    def with_tokens(self, tokens: int) -> "Effort":
        return replace(self, token_range=(tokens, tokens))

    def drift_pays(self, bits: float, weights: Sequence[Weight]) -> bool:
        """Whether there are enough tokens for drift correction to do more good than harm, at `bits` a weight."""
        needed = max((count for most, count in TOKENS_PER_COLUMN_FOR_DRIFT.items() if bits <= most), default=0)
        if any(routed_share(weight) < 1 for weight in weights):
            needed = TOKENS_PER_COLUMN_FOR_MIXTURES
        layers = [weight for weight in weights if "conv" not in weight.kinds]  # a convolution reads patches, not tokens
        return not layers or self.tokens(weights) >= needed * _widest(layers)

    def distillation_tokens(self, weights: Sequence[Weight]) -> int:
        """Returns how many tokens to distil on: what `distillation_flops` pays for, or zero to skip distillation."""
        size = sum(prod(weight.geometry.shape) for weight in weights)
        affordable = int(self.distillation_flops / max(distillation_flops_per_token(weights), 1))
        tokens = min(affordable, size // WEIGHTS_PER_DISTILLED_TOKEN)
        return tokens if tokens >= FEWEST_DISTILLED_TOKENS and size <= LARGEST_STUDENT else 0


def _widest(weights: Sequence[Weight]) -> float:
    return max(weight.geometry.columns / routed_share(weight) for weight in weights)


def routed_share(weight: Weight) -> float:
    """Returns the share of the tokens that go through each row: 1, or for stacked experts, chosen experts over all."""
    if weight.kinds != {"experts"}:
        return 1.0
    config = getattr(weight.uses[0].module, "config", None)
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 2
    return min(1.0, chosen / weight.geometry.shape[0])


def distillation_flops_per_token(weights: Sequence[Weight]) -> int:
    """Counts two forward passes, and a backward one that counts as two."""
    return sum(8 * prod(weight.geometry.shape) for weight in weights if weight.kinds != {"embedding"})


EFFORTS = {
    effort.name: effort
    for effort in (
        Effort("low", (4, 1), (8192, 16384), corrects_drift=False, gradient_batches=0),
        Effort("medium", (12, 2), (16384, 24576), corrects_drift=True, gradient_batches=4),
        Effort(
            "high",
            (32, 32),
            (16384, 131072),
            corrects_drift=True,
            gradient_batches=16,
            may_stand_in=False,
            distillation_flops=10e12,
            refines=True,
        ),
    )
}
