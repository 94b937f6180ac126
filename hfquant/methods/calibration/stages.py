"""Quantizes the layers of one block, while every batch is paused at its input.

Layers that read one tensor, as Q, K and V do, make a *stage* and share a Hessian. For each stage in turn, the block
runs as far as that tensor, a batch at a time, through the layers that are already rounded. Drift correction runs it a
second time, through the float weights. So each layer sees the errors of all before it, and no wide activation is held
for more than one batch.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from hfquant.common.devices import release_memory
from hfquant.common.ranks import Ranks
from hfquant.formats import Parts
from hfquant.layers.experts import first_weight
from hfquant.methods.base import Job
from hfquant.methods.calibration.block_weights import BlockWeights, multiply
from hfquant.methods.calibration.effort import Effort
from hfquant.methods.calibration.experts import RoutedCall, Routing, is_routed
from hfquant.methods.calibration.hessian import HessianSum, LayerInput, correct_drift, regression
from hfquant.methods.calibration.mlp_hessian import GatedMlp
from hfquant.methods.calibration.passes import Passes, watch
from hfquant.methods.calibration.runner import BatchRunner
from hfquant.methods.calibration.torch_state import without_autocast


@dataclass
class BlockCalibration:
    layers: list[nn.Module]
    passes: Passes
    runners: list[BatchRunner]  # this rank's batches, in the quantized model
    float_runners: dict[int, BatchRunner]  # by their batch's id; empty without drift correction
    ranks: Ranks
    finish_float: Callable[[BatchRunner, Any], None]  # takes a float runner and the block's result
    effort: Effort

    @property
    def weights(self) -> BlockWeights:
        return self.passes.weights

    def encode(self) -> Iterator[tuple[Job, Parts]]:
        """Yields each job that some batch reaches, with its parts."""
        while stages := self._find_stages():
            for stage in stages:
                layers = [self.layers[place] for place in stage]
                jobs = [job for layer in layers for job in self._pending(layer)]
                encode = self._encode_experts if is_routed(jobs[0]) else self._encode_dense
                inputs = self._inputs(layers, jobs)
                for job, parts in encode(jobs, inputs):
                    self.weights.parts[job.weight.name] = parts
                    yield job, parts
                release_memory()

    def _pending(self, layer: nn.Module) -> list[Job]:
        return [job for (module, _), job in self.weights.pending.items() if module is layer]

    def _find_stages(self) -> list[list[int]]:
        """Returns the layers' indices by stage, from the first batch that reaches one that is still to be rounded."""
        stages: list[list[int]] = []
        pending = [layer for layer in self.layers if self._pending(layer)]
        for runner in self.runners if pending else []:
            seen, _ = watch(runner, self.passes.path(True), pending)
            keys = [_identity(given) for given in seen]
            for key in dict.fromkeys(keys):
                sharing = [given for given, own in zip(seen, keys, strict=True) if own == key]
                stages.append([self.layers.index(given.module) for given in sharing])
            if stages:
                break
        return next(filter(None, self.ranks.gather(stages)), []) if pending else []

    def _inputs(self, layers: list[nn.Module], jobs: list[Job]) -> Iterator[tuple[LayerInput, LayerInput | None]]:
        """Yields the layer's input for each batch, in the quantized model and in the float one."""
        layer = layers[0]
        corrects = bool(self.float_runners) and any(job.method.corrects_drift for job in jobs)
        # The float model runs on to the end of the layer's branch, or of the block, if no later stage stops in there.
        later = {module for module, _ in self.weights.pending} - set(layers)
        branch, block = self.passes.branch_of(layer), self.weights.block
        until = block if not later else None if later & set(branch.modules()) else branch
        rounded_path, float_path = self.passes.path(True), self.passes.path(False)
        for runner in self.runners:
            seen, _ = watch(runner, rounded_path, [layer])
            in_float: list[LayerInput] = []
            if seen and corrects and (twin := self.float_runners.get(id(runner.batch))):
                in_float, result = watch(twin, float_path, [layer], until)
                if until is block and block is not layer:
                    del self.passes.remembered[twin], self.float_runners[id(runner.batch)]
                    self.finish_float(twin, result)
            if seen:
                yield seen[0], in_float[0] if in_float else None

    def _encode_dense(
        self, jobs: list[Job], inputs: Iterator[tuple[LayerInput, LayerInput | None]]
    ) -> Iterator[tuple[Job, Parts]]:
        first, in_outputs = jobs[0], None
        if len(jobs) == 1 and first.weight.kinds == {"linear"} and 2 * first.encoding.rows < first.encoding.columns:
            place = next(place for place, job in self.weights.job_at.items() if job is first)
            in_outputs = lambda rows: multiply(self.weights.operand(place, False), first, None, rows)  # noqa: E731
        total = HessianSum(self.weights.may_stand_in, in_outputs)
        has_sinks = self.effort.weighs_sinks and self._feeds_causal_attention(jobs)
        mlp = GatedMlp.of(self.weights, jobs, len(self.runners), self.ranks) if self.effort.refines else None
        for given, in_float in inputs:
            with without_autocast():
                total.add(given, in_float, has_sinks)
                if mlp:
                    mlp.add(given.rows())
        with without_autocast():
            hessian, correction = total.mean(first.weight.name, self.ranks), None
            if hessian is not None and total.drift is not None:
                correction = regression(total.drift, hessian, total.count)
        for job in jobs:
            with without_autocast():
                corrected = job
                if correction is not None and job.method.corrects_drift:
                    corrected = correct_drift(job, correction, is_of_outputs=in_outputs is not None)
                if mlp and job is mlp.up:
                    corrected = replace(corrected, output_hessian=mlp.output_hessian)
                method = job.method.for_sample(job.encoding.columns / max(total.count, 1))
                ready = replace(corrected, ranks=self.ranks, excess=total.excess, sink=total.sink)
                parts = method.encode(ready, hessian)
            yield job, parts

    def _feeds_causal_attention(self, jobs: list[Job]) -> bool:
        """Whether the stage gives a decoder's keys and values. Attention's last layer is alone, and does not widen."""
        layer = next(module for (module, _), job in self.weights.job_at.items() if job is jobs[0])
        encoding = jobs[0].encoding
        causal = (module for module in self.weights.block.modules() if getattr(module, "is_causal", None) is True)
        return bool(jobs[1:] or encoding.rows > encoding.columns) and any(layer in one.children() for one in causal)

    def _encode_experts(
        self, jobs: list[Job], inputs: Iterator[tuple[LayerInput, LayerInput | None]]
    ) -> Iterator[tuple[Job, Parts]]:
        experts: Any = next(module for (module, _), job in self.weights.job_at.items() if job is jobs[0])
        corrects = any(self.ranks.gather(bool(self.float_runners)))
        calls = [call for pair in inputs if (call := RoutedCall.of(*pair))]
        routing, calls = Routing.of(experts, self.weights.may_stand_in, calls, self.ranks), []
        first = experts, first_weight(experts)

        def project(expert: int, rows: Tensor, is_rounded: bool) -> Tensor:
            return multiply(
                self.weights.operand(first, is_rounded), self.weights.job_at.get(first, jobs[0]), expert, rows
            )

        for job in sorted(jobs, key=lambda job: job.weight.uses[0].parameter == "down_proj"):
            with without_autocast():
                ready, hessian = job, None
                if routing and job.weight.uses[0].parameter == "down_proj":
                    ready, hessian = routing.for_down(job, corrects and job.method.corrects_drift, project)
                elif routing:
                    is_two_sided = self.effort.refines and job.method.rounds_two_sided
                    down = self.weights.job_at.get((experts, "down_proj")) if is_two_sided else None
                    form = partial(routing.output_hessian, project, down) if down else None
                    ready, hessian = routing.for_first_weight(job, corrects and job.method.corrects_drift, form)
                method = job.method.for_sample(job.encoding.columns / routing.tokens_per_expert if routing else 0)
                parts = method.encode(replace(ready, ranks=self.ranks), hessian)
            yield job, parts


def _identity(given: LayerInput) -> object:
    """Returns a key that is the same for layers that can share a Hessian. Each convolution cuts its own patches."""
    return id(given.module) if given.is_conv or given.others else id(given.x)
