"""Output Hessians for the widening layer of an MLP, from its weights and a sample of its inputs.

Gradients say little of so many outputs, but the MLP's own result can stand for the model's. An error e in output i
moves one hidden unit by slope[i] * e, and so the result by that times the unit's column of `down`. Hence

    G[i, j] = E[slope[i] * slope[j]] * (down^T down)[unit of i, unit of j]
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from hfquant.common.devices import work_device
from hfquant.common.ranks import Ranks
from hfquant.formats.base import ceil_div
from hfquant.methods.base import Job
from hfquant.methods.calibration.block_weights import BlockWeights, multiply
from hfquant.methods.calibration.hessian import token_weights
from hfquant.methods.calibration.products import square_of
from hfquant.methods.two_sided import OutputHessian

TOKENS = 4096  # enough at any width, since each entry of G is estimated by itself
HEAVIEST_TOKEN = 8  # times the median one
# The true G also has the later blocks in it, which takes some damping at any number of tokens.
LEAST_DAMPING, TOKENS_FOR_UNIT_DAMPING = 0.2, 256


@dataclass
class GatedMlp:
    """A dense down_proj(act_fn(gate_proj(x)) * up_proj(x)). Only `up` gains: the gate's slopes hardly correlate."""

    module: Any
    weights: BlockWeights
    up: Job
    tokens_per_batch: int
    ranks: Ranks
    inputs: list[Tensor] = field(default_factory=list)

    @classmethod
    def of(cls, weights: BlockWeights, stage: list[Job], batches: int, ranks: Ranks) -> "GatedMlp | None":
        """Returns the MLP whose `up_proj` is in this stage, if it has those names and all its layers are rounded."""
        for module in weights.block.modules():
            layers = (getattr(module, f"{name}_proj", None) for name in ("gate", "up", "down"))
            gate, up, down = (weights.job_at.get((cast(nn.Module, layer), "weight")) for layer in layers)
            if gate and up and down and hasattr(module, "act_fn") and any(job is up for job in stage):
                fits = gate.weight.geometry == up.weight.geometry and up.encoding.rows == down.encoding.columns
                if fits and up.method.rounds_two_sided:
                    return cls(module, weights, up, ceil_div(TOKENS, max(batches, 1) * ranks.count), ranks)
        return None

    def add(self, rows: Tensor) -> None:
        self.inputs.append(rows[:: max(1, len(rows) // self.tokens_per_batch)].to("cpu", copy=True))

    def output_hessian(self) -> OutputHessian:
        """All ranks call this together."""
        x = torch.cat([rows for own in self.ranks.gather(self.inputs) for rows in own]).to(work_device())
        gate, weights = self.module.gate_proj, self.weights
        projected = multiply(weights.operand((gate, "weight"), True), weights.job_at[gate, "weight"], None, x)
        slopes = self.module.act_fn(projected if gate.bias is None else projected.add_(gate.bias))
        down = weights.job_at[self.module.down_proj, "weight"].rows().to(x)
        return through_down(slopes, down, weights.may_stand_in)


def slopes_of(hidden: Callable[[Tensor], Tensor], projected: Tensor) -> Tensor:
    """Returns the derivative of each of [tokens, outputs], in the one hidden unit that it feeds."""
    with torch.inference_mode(False), torch.enable_grad():
        projected = projected.clone().requires_grad_()
        return torch.autograd.grad(hidden(projected.clone()).sum(), projected)[0]  # an activation may work in place


def through_down(slopes: Tensor, down: Tensor, may_round: bool, units: Tensor | None = None) -> OutputHessian:
    """Returns G. `down` has a column for each hidden unit, and `units` gives each output's, if two feed each."""
    matrix = square_of(slopes, may_round, token_weights(slopes, HEAVIEST_TOKEN).sqrt())
    of_units = square_of(down, may_round)
    matrix.mul_(of_units if units is None else of_units[units].index_select(1, units))
    return OutputHessian(matrix, LEAST_DAMPING + TOKENS_FOR_UNIT_DAMPING / len(slopes))
