"""Runs one block on one paused batch: part of the way, to see some layers' inputs, or to its end.

Every pass starts at the block's input. To spare most of the repeated work, a branch of the block whose weights will not
change again, such as its attention once the MLP's turn has come, gives the result that it gave before.
"""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from hfquant.methods.calibration.block_weights import BlockWeights
from hfquant.methods.calibration.hessian import LayerInput
from hfquant.methods.calibration.runner import BatchRunner, Call, forward_replaced

Path = Callable[[BatchRunner, Call], Any]  # runs the block with the float weights, or with the rounded ones


class _Reached(BaseException):
    """Ends a pass early. It is no Exception, so that the model's own handlers let it through."""


@dataclass
class Passes:
    weights: BlockWeights
    keep: Callable[[Tensor], Tensor]  # puts a hidden state where there is room for it
    remembered: dict[BatchRunner, list[Any]] = field(default_factory=dict)  # each runner's `_Memory.results`

    def branch_of(self, layer: nn.Module) -> nn.Module:
        """Returns the block's child that holds the layer, or the block if that is the layer."""
        block = self.weights.block
        return next((child for child in block.children() if layer in child.modules()), block)

    def path(self, is_rounded: bool) -> Path:
        """Returns a function that runs a runner's call with one path's weights, as they are now."""
        weights, run = self.weights, cache(partial(self.weights.path, is_rounded))  # a head that never runs is not read
        changing = {self.branch_of(module) for module, _ in weights.pending} if is_rounded else set()
        branches = {self.branch_of(module) for module, _ in weights.job_at} - changing
        branches -= {module for module, _ in weights.job_at}  # a layer's `forward` is the path's to replace

        def run_remembering(runner: BatchRunner, call: Call) -> Any:
            memory = _Memory(self.remembered.setdefault(runner, []), call.input.x, self.keep)
            with ExitStack() as cleanup:
                for branch in branches:
                    cleanup.enter_context(forward_replaced(branch, partial(memory.run, branch.forward)))
                for branch in changing:
                    cleanup.enter_context(branch.register_forward_pre_hook(memory.close))
                return run()(call)

        return run_remembering

    def finish(self, runner: BatchRunner, path: Path) -> Any:
        """Returns the block's result."""
        result = runner.inside(partial(path, runner))
        del self.remembered[runner]
        return result


@dataclass
class _Memory:
    """Serves one pass. The results are those of the pass's first calls of finished branches, in order."""

    results: list[tuple[Any, list[int]] | None]  # with their tensors' versions. None for one that is not kept
    block_input: Any
    keep: Callable[[Tensor], Tensor]
    calls: int = 0
    is_open: bool = True

    def close(self, *_: object) -> None:
        """Ends the use of remembered results for this pass: what follows may depend on weights that will change."""
        self.is_open = False

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_open:
            return forward(*args, **kwargs)
        place, self.calls = self.calls, self.calls + 1
        self.results += [None] * (self.calls - len(self.results))
        if (known := self.results[place]) and _versions(known[0]) == known[1]:
            return known[0]
        result = forward(*args, **kwargs)
        tensors, x = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)], self.block_input
        is_small = isinstance(x, Tensor) and sum(tensor.numel() for tensor in tensors) <= x.numel()
        if is_small and not any(tensor.is_inference() for tensor in tensors):
            result = tree_map_only(Tensor, self.keep, result)
            self.results[place] = result, _versions(result)
        return result


def watch(
    runner: BatchRunner, path: Path, layers: Collection[nn.Module], until: nn.Module | None = None
) -> tuple[list[LayerInput], Any]:
    """Runs the block, and returns these layers' inputs and its result.

    The pass ends once it has all the inputs, with no result. With `until`, it goes on to the end of that module.
    """
    if runner.waiting and runner.waiting.module in layers:
        return [runner.waiting.input], None
    return runner.inside(partial(_watch, partial(path, runner), layers, until))


def _watch(
    run: Callable[[Call], Any], layers: Collection[nn.Module], until: nn.Module | None, call: Call
) -> tuple[list[LayerInput], Any]:
    seen: dict[nn.Module, LayerInput] = {}
    copies: dict[tuple[int, object], tuple[Tensor, Tensor]] = {}  # each original is held, so its id is not reused

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x, *others = (*args, *kwargs.values())
        if (is_done := until is None and len({*seen, module}) == len(layers)) and not seen:
            seen[module] = LayerInput(module, x, call.batch, tuple(others))
        else:  # the block may change x in place later. A tensor from inference mode has no version to tell by
            key = id(x), object() if x.is_inference() else x._version
            copies[key] = copies.get(key) or (x, x.clone())
            seen.setdefault(module, LayerInput(module, copies[key][1], call.batch, tuple(others)))
        if is_done:
            raise _Reached

    def stop(*_: object) -> None:
        raise _Reached

    with ExitStack() as cleanup:
        for layer in layers:
            cleanup.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        if until is not None and until is not call.module:
            cleanup.enter_context(until.register_forward_hook(stop))
        try:
            result = run(call)
        except _Reached:
            result = None
    return list(seen.values()), result


def _versions(result: Any) -> list[int]:
    return [leaf._version for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
