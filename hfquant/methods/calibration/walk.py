"""Takes all calibration batches through a model together, a block at a time.

Every batch has its own runner, which pauses on reaching a block. Once all of them are paused, the block's layers are
quantized, and the batches resume through the rounded weights. Drift correction gives each batch a second runner, which
goes through the float weights. So the model's own code carries whatever passes between its blocks, and memory holds
those hidden states and one block's weights, whatever the depth.

To resume from saved hidden states, the blocks before them are skipped, and return NaN. A model may read an early
block's result much later, as a U-Net does. The NaN then reaches a block's arguments, and the walk starts again, without
skipping.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hfquant.common.devices import free_memory
from hfquant.common.progress import log
from hfquant.errors import HfquantError
from hfquant.formats import Parts
from hfquant.loader.float_weights import forget_reads
from hfquant.methods.base import Job
from hfquant.methods.calibration.batches import Calibration
from hfquant.methods.calibration.block_weights import BlockWeights, Place
from hfquant.methods.calibration.effort import Effort
from hfquant.methods.calibration.journal import Journal
from hfquant.methods.calibration.offloading import OwnPages, kept_on_disk
from hfquant.methods.calibration.passes import Passes
from hfquant.methods.calibration.runner import BatchRunner, pausing_at, started
from hfquant.methods.calibration.stages import BlockCalibration

SHARE_OF_MEMORY = 0.08  # of what is free at the start. If a block's inputs take more, they and its results go to disk
SKIPPABLE = "skippable"  # beside the saved states: for each step up to theirs, whether its results were like its inputs


@dataclass
class Walk:
    calibration: Calibration
    effort: Effort
    blocks: dict[nn.Module, list[nn.Module]]  # each with its layers
    job_at: dict[Place, Job]
    reused: dict[str, Parts]  # of the weights that were rounded beforehand
    journal: Journal
    may_stand_in: bool
    runners: list[BatchRunner] = field(init=False)  # the rounded path's, then the float path's
    room: float = field(init=False)  # bytes of memory, for one hidden state from every runner
    results: dict[str, tuple[Tensor, int]] = field(init=False)  # of this step, by runner: its hidden state and version
    pages: OwnPages = field(default_factory=OwnPages)

    def encode(self) -> Iterator[tuple[str, Parts]]:
        """Yields the name and the parts of each weight that some batch reaches. It may yield one twice."""
        if (steps := self.journal.finished_steps()) is not None:
            for step in range(steps):
                if (saved := self.journal.parts(step)) is None:
                    break
                yield from saved.items()
            else:
                return
        self.room = SHARE_OF_MEMORY * free_memory()
        if states := self.journal.states():
            try:
                return (yield from self._walk(states))
            except HfquantError:
                raise
            except Exception:  # a skipped block's result was needed after all. Any other fault will come again
                log.info("Running the finished blocks again, since this model reads their results later")
        yield from self._walk({})

    def _walk(self, states: dict[str, Tensor]) -> Iterator[tuple[str, Parts]]:
        pending = {job.weight.name for job in self.job_at.values()} - self.reused.keys()
        batches = self.calibration.own_batches if pending else []
        corrects = self.effort.corrects_drift and any(job.method.corrects_drift for job in self.job_at.values())
        skipped: list[bool] = states.pop(SKIPPABLE).tolist() if states else []
        skippable: list[bool] = []
        with pausing_at(self.blocks), started(self.calibration.run, batches * (1 + corrects)) as self.runners:
            for step in count():
                if not pending or (block := self._next_block(self.runners[: len(batches)])) is None:
                    break
                forget_reads(self.calibration.model)
                self._pass_finished_blocks(self.runners[len(batches) :], block, pending)
                rounded, floats = _at(block, self.runners[: len(batches)]), _at(block, self.runners[len(batches) :])
                passes, self.results, paused = Passes(self._weights(block), self._keep), {}, len(rounded) + len(floats)
                twins = {id(runner.batch): runner for runner in floats}
                if skipped and step >= len(skipped):
                    _require_no_nan([*rounded, *floats])
                for name, parts in self._encode_block(step, passes, rounded, twins, pending):
                    pending.discard(name)
                    yield name, parts
                for runners, is_rounded in ((rounded, True), (list(twins.values()), False)) if pending else ():
                    if step < len(skipped) and skipped[step]:
                        self._skip(runners, states if step == len(skipped) - 1 else None)
                    elif runners:
                        path = passes.path(is_rounded)
                        for runner in runners:
                            self._resume(runner, passes.finish(runner, path))
                skippable.append(len(self.results) == paused)
                if step >= len(skipped) and skippable[-1] and self.journal.wants_states:
                    self._save_states(skippable, paused)
        self.journal.finish(step)

    def _next_block(self, runners: list[BatchRunner]) -> nn.Module | None:
        """Batches may pause at different blocks, as with experts. The one defined first goes first."""
        blocks, waiting = list(self.blocks), {runner.waiting.module for runner in runners if runner.waiting}
        places = self.calibration.ranks.gather([place for place, block in enumerate(blocks) if block in waiting])
        return blocks[min(own[0] for own in places if own)] if any(places) else None

    def _encode_block(
        self, step: int, passes: Passes, rounded: list[BatchRunner], twins: dict[int, BatchRunner], pending: set[str]
    ) -> Iterator[tuple[str, Parts]]:
        if (saved := self.journal.parts(step)) is not None:
            if not step:
                log.info("Going on from the blocks that an earlier run finished")
            passes.weights.parts |= saved
            yield from saved.items()
            return
        layers, ranks, new = self.blocks[passes.weights.block], self.calibration.ranks, {}
        # After the last block, a float runner would go on through a head that stays float, for nothing.
        is_last = pending <= {job.weight.name for job in passes.weights.job_at.values()}
        finish_float = (lambda runner, _: runner.abandon()) if is_last else self._resume
        block = BlockCalibration(layers, passes, rounded, twins, ranks, finish_float, self.effort)
        for job, parts in block.encode():
            new[job.weight.name] = parts
            yield job.weight.name, parts
        self.journal.save_parts(step, new)

    def _weights(self, block: nn.Module) -> BlockWeights:
        own = {place: job for place, job in self.job_at.items() if place[0] in self.blocks[block]}
        weights = BlockWeights(block, own, self.may_stand_in)
        weights.parts |= self.reused
        return weights

    def _resume(self, runner: BatchRunner, result: Any) -> None:
        """Lets a runner go on with its block's result."""
        assert runner.waiting is not None
        x = runner.waiting.input.x
        is_hidden = type(result) is Tensor and type(x) is Tensor and (result.shape, result.dtype) == (x.shape, x.dtype)
        if is_hidden and not (result := self._keep(result)).is_inference():
            self.results[str(self.runners.index(runner))] = result, result._version
        runner.resume(result)

    def _keep(self, hidden: Tensor) -> Tensor:
        if not hidden.is_cpu or hidden.requires_grad:
            return hidden
        is_crowded = len(self.runners) * hidden.nbytes > self.room and os.name == "posix"
        return kept_on_disk(hidden, self.calibration.saved_in()) if is_crowded else self.pages.keep(hidden)

    def _skip(self, runners: list[BatchRunner], states: dict[str, Tensor] | None) -> None:
        for runner in runners:
            assert runner.waiting is not None
            x, key = runner.waiting.input.x, str(self.runners.index(runner))
            self._resume(runner, torch.full_like(x, torch.nan) if states is None else states.pop(key).to(x.device))

    def _save_states(self, skippable: list[bool], paused: int) -> None:
        """Saves this step's results, if every runner has one, and the model has not changed them since."""
        is_whole = paused == sum(1 for runner in self.runners if runner.waiting)
        if is_whole and all(x._version == version for x, version in self.results.values()):
            states = {key: x for key, (x, _) in self.results.items()}
            self.journal.save_states(states | {SKIPPABLE: torch.tensor(skippable)})

    def _pass_finished_blocks(self, floats: list[BatchRunner], due: nn.Module, pending: set[str]) -> None:
        """Advances float runners past blocks that are done, which they reach if the float model took another branch."""
        for runner in floats:
            while runner.waiting and (block := runner.waiting.module) is not due:
                weights = self._weights(block)
                if any(job.weight.name in pending for job in weights.job_at.values()):
                    break
                runner.resume(runner.inside(weights.path(False)))


def _at(block: nn.Module, runners: list[BatchRunner]) -> list[BatchRunner]:
    return [runner for runner in runners if runner.waiting and runner.waiting.module is block]


def _require_no_nan(runners: list[BatchRunner]) -> None:
    leaves = tree_leaves([(runner.waiting.args, runner.waiting.kwargs) for runner in runners if runner.waiting])
    if any(isinstance(leaf, Tensor) and leaf.isnan().any() for leaf in leaves):
        raise LookupError("the result of a skipped block is needed")
