"""Calibration for the stacked experts of a mixture: each gets a Hessian from the tokens that were routed to it.

transformers stacks a layer's experts in two 3-D weights, and calls their module with the tokens, each token's chosen
experts and its weights for them. A token's error reaches the output times that weight, so it counts by its square.

Only the tokens are kept. An expert's Hessian is computed when its rows are rounded, since all would take gigabytes.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hfquant.common.devices import work_device
from hfquant.common.ranks import Ranks
from hfquant.formats.base import ceil_div
from hfquant.layers.experts import first_weight
from hfquant.methods.base import CalibratedExpert, Job
from hfquant.methods.calibration.batches import without_padding
from hfquant.methods.calibration.hessian import HessianSum, LayerInput, correct_drift, regression
from hfquant.methods.calibration.mlp_hessian import slopes_of, through_down
from hfquant.methods.two_sided import OutputHessian

# Every expert also takes tokens that the router sent elsewhere, which count as this many for each of its columns.
# A rare expert then still has a Hessian of full rank, and a common one hardly notices.
PRIOR_TOKENS_PER_COLUMN = 0.25
TOKENS_AT_ONCE = 2048

Project = Callable[[int, Tensor, bool], Tensor]  # an expert, its tokens, and whether to use its rounded first weight


def is_routed(job: Job) -> bool:
    """Whether the job's weight belongs to a module of fused experts with transformers' standard interface."""
    use = job.weight.uses[0]
    has_interface = hasattr(use.module, "has_gate") and use.parameter in ("gate_up_proj", "up_proj", "down_proj")
    return use.kind == "experts" and has_interface and not job.weight.uses[1:]


def hidden_of(experts: Any, expert: int, projected: Tensor) -> Tensor:
    """Returns what an expert's `down_proj` reads, given its tokens times its first weight."""
    if experts.has_bias:
        projected = projected + getattr(experts, f"{first_weight(experts)}_bias")[expert].to(projected)
    return experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)


class RoutedCall(NamedTuple):
    """One call of a module of experts, on the CPU and without padding. `Routing` describes the fields."""

    tokens: Tensor
    chosen: Tensor
    router_weights: Tensor
    float_tokens: Tensor | None

    @staticmethod
    def of(given: LayerInput, in_float: LayerInput | None = None) -> "RoutedCall | None":
        """Returns None if the call's arguments are not the standard ones."""
        tables = [other for other in given.others if isinstance(other, Tensor) and other.ndim == 2]
        if sorted(table.is_floating_point() for table in tables) != [False, True]:
            return None
        chosen, router_weights = sorted(tables, key=Tensor.is_floating_point)
        if chosen.shape != router_weights.shape or len(chosen) != given.x.shape[:-1].numel():
            return None

        def rows(tensor: Tensor) -> Tensor:
            return without_padding(tensor.detach(), given.batch).cpu()

        float_tokens = rows(in_float.x.float()) if in_float and in_float.x.shape == given.x.shape else None
        return RoutedCall(rows(given.x.float()), rows(chosen), rows(router_weights.float()), float_tokens)


@dataclass(frozen=True)
class Routing:
    """The calibration tokens that reached one module of fused experts, and how the router assigned them."""

    experts: Any
    may_round: bool  # whether the Hessians' products may be in int8
    tokens: Tensor  # [tokens, width]
    float_tokens: Tensor  # the same tokens in the float model
    chosen: Tensor  # [tokens, k]: the indices of each token's experts
    router_weights: Tensor  # [tokens, k]: each token's weights for those experts, scaled to an RMS of 1

    @classmethod
    def of(cls, experts: Any, may_round: bool, calls: list[RoutedCall], ranks: Ranks) -> "Routing | None":
        """Joins all ranks' calls, so that any rank can round any expert."""
        if not (calls := [call for share in ranks.gather(calls) for call in share]):
            return None

        def joined(pieces: Iterable[Tensor]) -> Tensor:
            return torch.cat(list(pieces)).to(work_device())

        float_tokens = tokens = joined(call.tokens for call in calls)
        if any(call.float_tokens is not None for call in calls):
            float_tokens = joined(call.tokens if call.float_tokens is None else call.float_tokens for call in calls)
        chosen, weights = joined(call.chosen for call in calls), joined(call.router_weights for call in calls)
        return cls(experts, may_round, tokens, float_tokens, chosen, weights / weights.square().mean().sqrt())

    @property
    def tokens_per_expert(self) -> float:
        return self.chosen.numel() / self.experts.num_experts

    def for_first_weight(
        self, job: Job, corrects_drift: bool, output_hessian_of: Callable[[int], OutputHessian] | None = None
    ) -> tuple[Job, Tensor | None]:
        """Returns the job of `up_proj` or `gate_up_proj`, ready to round, and the Hessian of all its experts together.

        All experts read the same tokens, so one drift correction, from all of those, serves them all.
        """
        total = HessianSum(self.may_round)
        for q, x in zip(self.tokens.split(TOKENS_AT_ONCE), self.float_tokens.split(TOKENS_AT_ONCE), strict=True):
            errors = x - q if corrects_drift else None
            total.add_rows(q, errors, q.new_ones(1, 1))
        if (pooled := total.mean(job.weight.name)) is None:
            return job, None
        if total.drift is not None:
            job = correct_drift(job, regression(total.drift, pooled, total.count), is_of_outputs=False)

        def calibrate(expert: int, rows: Tensor) -> CalibratedExpert:
            tokens, weights = self._routed_to(expert)
            own = self._sum(self.tokens[tokens], None, weights)
            prior = PRIOR_TOKENS_PER_COLUMN * len(pooled) * pooled
            if (hessian := own.mean(job.weight.name)) is None:
                return CalibratedExpert(rows, prior)
            output_hessian = output_hessian_of(expert) if output_hessian_of else None
            return CalibratedExpert(rows, prior.add_(hessian, alpha=own.count), _summed_excess(own), output_hessian)

        return replace(job, calibrate_expert=calibrate), pooled

    def for_down(self, job: Job, corrects_drift: bool, project: Project) -> tuple[Job, Tensor]:
        """Returns the job of `down_proj`, ready to round, and an identity, since its experts' inputs are unrelated."""
        columns = job.encoding.columns
        others = torch.arange(0, len(self.tokens), max(1, len(self.tokens) // columns), device=self.tokens.device)
        other_weights = self.tokens.new_full((len(others), 1), PRIOR_TOKENS_PER_COLUMN * columns / len(others))

        def calibrate(expert: int, rows: Tensor) -> CalibratedExpert:
            tokens, weights = (
                torch.cat(pair) for pair in zip(self._routed_to(expert), (others, other_weights), strict=True)
            )
            hidden = partial(hidden_of, self.experts, expert)
            q = hidden(project(expert, self.tokens[tokens], True))
            x = hidden(project(expert, self.float_tokens[tokens], False)) if corrects_drift else None
            own = self._sum(q, None if x is None else x.sub_(q), weights)
            if (hessian := own.mean(job.weight.name)) is None:
                return CalibratedExpert(rows, None)
            if own.drift is not None:
                rows = (
                    rows
                    + rows @ regression(own.drift, hessian, float(weights.sum() ** 2 / weights.square().sum())).cpu()
                )
            return CalibratedExpert(rows, hessian * own.count, _summed_excess(own))

        return replace(job, calibrate_expert=calibrate), torch.eye(columns, dtype=torch.float32, device=others.device)

    def output_hessian(self, project: Project, down: Job, expert: int) -> OutputHessian:
        """Returns that of the first weight of an expert that has some tokens. See mlp_hessian.py."""
        tokens, weights = (x[:: ceil_div(len(x), TOKENS_AT_ONCE)] for x in self._routed_to(expert))
        slopes = slopes_of(partial(hidden_of, self.experts, expert), project(expert, self.tokens[tokens], False))
        stored = down.stored.read(slice(expert, expert + 1))[0].to(slopes)
        columns = stored.T if down.weight.geometry.axes == "in_out" else stored
        units = None
        if self.experts.has_gate:
            units = torch.arange(columns.shape[1], device=columns.device)
            units = units.repeat(2) if self.experts.is_concatenated else units.repeat_interleave(2)
        return through_down(slopes.mul_(weights.sqrt()), columns.contiguous(), self.may_round, units)

    def _routed_to(self, expert: int) -> tuple[Tensor, Tensor]:
        """Returns the indices of an expert's tokens, and their squared router weights as [tokens, 1]."""
        tokens, places = torch.where(self.chosen == expert)
        return tokens, self.router_weights[tokens, places, None].square()

    def _sum(self, rows: Tensor, errors: Tensor | None, weights: Tensor) -> HessianSum:
        total = HessianSum(self.may_round)
        if len(rows):
            total.add_rows(rows, errors, weights)
        return total


def _summed_excess(total: HessianSum) -> Tensor | None:
    """An expert's Hessian is a sum over its tokens, so that a prior can be added to it, and its excess must be too."""
    return None if total.excess is None else total.excess * total.count
