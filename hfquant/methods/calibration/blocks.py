"""Divides a model into the blocks that are calibrated one after another, by tracing its forward pass.

A block is a member of a list of modules, such as a transformer's layer. Calibration calls it several times on the same
arguments, so it must give the same result each time. A layer in no such block is a block of its own, which any model
allows, at the cost of holding whatever is live at that layer for every batch.

Weights that a pass uses more than once are set apart: ALBERT's shared layers, a loop, or a weight tied between
layers. Their later inputs depend on their own outputs, so calibration cannot wait for all of them.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import Cache

from hfquant.methods.base import Job
from hfquant.methods.calibration.batches import Calibration
from hfquant.methods.calibration.fingerprint import is_library_code
from hfquant.methods.calibration.runner import forward_replaced
from hfquant.tasks import Batch

MOST_LAYERS = 24  # each costs a partial pass through its block, so a larger block is divided


class Division(NamedTuple):
    blocks: dict[nn.Module, list[nn.Module]]  # each with its layers, in the order that the model defines them
    repeated: list[Job]


def divide(job_of: dict[nn.Module, Job], calibration: Calibration) -> Division:
    """Finds the blocks that hold these layers, and the jobs whose weights are used repeatedly.

    Arbitrary code may loop or branch on its data, so every batch is traced. The libraries' own architectures repeat
    layers by their config or their input's size, so for them the largest batch is enough.
    """
    model = calibration.model
    tracer = _Tracer(dict(_candidates(model, job_of)))
    batches = [max(calibration.batches, key=_elements)] if is_library_code(model) else calibration.batches
    traces = [tracer.trace(job_of, calibration, batch) for batch in batches]
    blocks = {block: layers for block, layers in tracer.blocks.items() if type(block) not in tracer.unfit}
    inside = {layer for layers in blocks.values() for layer in layers}
    blocks |= {layer: [layer] for layer in job_of if layer not in inside}
    order = {module: i for i, module in enumerate(model.modules())}
    return Division(dict(sorted(blocks.items(), key=lambda item: order[item[0]])), _repeated(traces, job_of, order))


def _candidates(module: nn.Module, job_of: dict[nn.Module, Job]) -> Iterator[tuple[nn.Module, list[nn.Module]]]:
    """Yields the outermost members of lists that hold a few of the layers, each with those layers."""
    for child in module.children():
        layers = [inner for inner in child.modules() if inner in job_of]
        is_member = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList)
        if is_member and 1 < len(layers) <= MOST_LAYERS:
            yield child, layers
        elif layers:
            yield from _candidates(child, job_of)


class _Tracer:
    """Runs batches, and collects in `unfit` the classes of the candidates that turn out not to be blocks."""

    def __init__(self, blocks: dict[nn.Module, list[nn.Module]]) -> None:
        self.blocks = blocks
        self.unfit: set[type] = set()
        self.tried: set[type] = set()
        self.running: nn.Module | None = None
        self.calls: deque[nn.Module] = deque()
        self.is_repeating = False

    def trace(self, job_of: dict[nn.Module, Job], calibration: Calibration, batch: Batch) -> deque[nn.Module]:
        """Returns the layers that the batch calls, in order."""
        self.calls = deque()
        with ExitStack() as cleanup:
            for block in self.blocks:
                cleanup.enter_context(forward_replaced(block, partial(self._run_block, block, block.forward)))
            for layer in job_of:
                owners = [block for block, layers in self.blocks.items() if layer in layers]
                cleanup.enter_context(layer.register_forward_pre_hook(partial(self._note_layer, owners)))
            calibration.run(batch)
        return self.calls

    def _note_layer(self, owners: list[nn.Module], layer: nn.Module, args: object) -> None:
        self.unfit.update(type(block) for block in owners if block is not self.running)
        if not self.is_repeating:
            self.calls.append(layer)

    def _run_block(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        leaves, outer, self.running = tree_leaves((args, kwargs)), self.running, block
        if any(isinstance(leaf, Cache) for leaf in leaves):
            self.unfit.add(type(block))
        if type(block) in self.tried | self.unfit:
            result = forward(*args, **kwargs)
        else:
            self.tried.add(type(block))
            before = _copies(leaves)
            result = forward(*args, **kwargs)
            if not (_are_equal(before, leaves) and self._repeats(_copies(result), partial(forward, *args, **kwargs))):
                self.unfit.add(type(block))
        self.running = outer
        return result

    def _repeats(self, expected: Any, call: Callable[[], Any]) -> bool:
        self.is_repeating = True
        try:
            return _are_equal(tree_leaves(expected), tree_leaves(call()))
        except Exception:  # its first call has used up or changed some state
            return False
        finally:
            self.is_repeating = False


def _copies(tree: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, tree)


def _are_equal(first: list[Any], second: list[Any]) -> bool:
    pairs = [(a, b) for a, b in zip(first, second, strict=False) if isinstance(a, Tensor)]
    return len(first) == len(second) and all(isinstance(b, Tensor) and torch.equal(a, b) for a, b in pairs)


def _repeated(traces: list[deque[nn.Module]], job_of: dict[nn.Module, Job], order: dict[nn.Module, int]) -> list[Job]:
    """Returns the jobs that the batches would come to more than once, if the layer defined first always went first."""
    seen, repeated = set(), {}
    while traces := [trace for trace in traces if trace]:
        job = job_of[min((trace[0] for trace in traces), key=order.__getitem__)]
        if job.weight.name in seen:
            repeated[job.weight.name] = job
        seen.add(job.weight.name)
        for trace in traces:
            if job_of[trace[0]] is job:
                trace.popleft()
    return list(repeated.values())


def _elements(batch: Batch) -> int:
    return sum(leaf.numel() for leaf in tree_leaves((batch.positional, batch.arguments)) if isinstance(leaf, Tensor))
