"""Hessians for the fused experts of a mixture: each from the tokens that were routed to it, in the float model.

transformers stacks a layer's experts in two 3-D weights, and calls their module with the tokens, each token's chosen
experts and its weights for them. A token's error reaches the output times that weight, so it counts by its square.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hfquant.errors import InputError
from hfquant.methods.base import Job
from hfquant.methods.calibration.batches import Calibration, without_padding, work_device
from hfquant.methods.calibration.hessian import HEAVIEST_TOKEN, LayerInput, token_weights
from hfquant.methods.calibration.runner import pausing_at, started
from hfquant.methods.calibration.torch_state import without_autocast

# An expert that saw few tokens leans on the Hessian of all of them, which counts as this many tokens for each column.
PRIOR_TOKENS_PER_COLUMN = 0.25


def is_routed(job: Job) -> bool:
    """Whether the job's weight belongs to a module of fused experts with transformers' standard interface."""
    use = job.weight.uses[0]
    has_interface = hasattr(use.module, "has_gate") and use.parameter in ("gate_up_proj", "up_proj", "down_proj")
    return use.kind == "experts" and has_interface and not job.weight.uses[1:]


def routed_hessians(jobs: list[Job], calibration: Calibration) -> Iterator[tuple[Job, Tensor]]:
    """Yields each job that tokens reach, with its `expert_hessian` set, and the Hessian of all its experts together."""
    waiting: dict[nn.Module, list[Job]] = defaultdict(list)
    for job in jobs:
        waiting[calibration.model.get_submodule(job.weight.layer)].append(job)
    order = {module: i for i, module in enumerate(calibration.model.modules())}
    with pausing_at(waiting), started(calibration.run, calibration.batches if jobs else []) as runners:
        while waiting and (inputs := [runner.waiting for runner in runners if runner.waiting]):
            experts = min((given.module for given in inputs), key=order.__getitem__)
            routing = Routing.of(experts, [given for given in inputs if given.module is experts])
            for job in waiting.pop(experts, []) if routing else []:
                assert routing is not None
                yield routing.job_and_hessian(job)
            for runner in runners:
                if waiting and runner.waiting and runner.waiting.module is experts:
                    runner.advance()


@dataclass(frozen=True)
class Routing:
    """The calibration tokens that reached one module of fused experts, and how the router assigned them."""

    experts: Any
    tokens: Tensor  # [tokens, width]
    chosen: Tensor  # [tokens, k]: the indices of each token's experts
    router_weights: Tensor  # [tokens, k]: each token's weights for those experts, scaled to an RMS of 1

    @classmethod
    def of(cls, experts: nn.Module, inputs: list[LayerInput]) -> "Routing | None":
        """Gathers the routing from the module's calls, or returns None if their arguments are not the standard ones."""
        calls: list[list[Tensor]] = []
        for given in inputs:
            tables = [other for other in given.others if isinstance(other, Tensor) and other.ndim == 2]
            if sorted(table.is_floating_point() for table in tables) != [False, True]:
                return None
            chosen, router_weights = sorted(tables, key=Tensor.is_floating_point)
            if chosen.shape != router_weights.shape or len(chosen) != given.x.shape[:-1].numel():
                return None
            calls.append([without_padding(tensor, given.batch) for tensor in (given.x, chosen, router_weights)])
        tokens, chosen, router_weights = (torch.cat(parts).to(work_device()) for parts in zip(*calls, strict=True))
        router_weights = router_weights.float()
        return cls(experts, tokens.float(), chosen, router_weights / router_weights.square().mean().sqrt())

    @without_autocast()
    def job_and_hessian(self, job: Job) -> tuple[Job, Tensor]:
        """Returns the job with its `expert_hessian` set, and the Hessian of all its experts together.

        An expert's Hessian is computed again when it is needed, since keeping them all could take gigabytes.
        """
        up_weight = None
        if job.weight.uses[0].parameter == "down_proj":
            up_weight = getattr(self.experts, self.up_name).clone()  # a weight that is on disk is then read only once
        total = partial(self._hessian_sum, up_weight)
        pooled = sum(map(total, range(self.experts.num_experts)), torch.zeros(())) / self.chosen.numel()
        if not pooled.isfinite().all():
            raise InputError(f"The inputs of {job.weight.name} are not finite on the calibration data.")
        prior = PRIOR_TOKENS_PER_COLUMN * len(pooled) * pooled
        return replace(job, expert_hessian=lambda expert: total(expert) + prior), pooled

    @property
    def up_name(self) -> str:
        return "gate_up_proj" if self.experts.has_gate else "up_proj"

    def _hessian_sum(self, up_weight: Tensor | None, expert: int) -> Tensor:
        """Returns the sum of x^T x over an expert's inputs, or given `up_weight`, over the inputs of its down_proj."""
        token, place = torch.where(self.chosen == expert)
        x = self.tokens[token]
        if up_weight is not None:
            weight = up_weight[expert].to(x)
            x = x @ (weight if self.experts.is_transposed else weight.T)
            x = x + getattr(self.experts, f"{self.up_name}_bias")[expert].to(x) if self.experts.has_bias else x
            x = self.experts._apply_gate(x) if self.experts.has_gate else self.experts.act_fn(x)
        x = x * self.router_weights[token, place, None] * token_weights(x, HEAVIEST_TOKEN).sqrt()
        return x.T @ x
