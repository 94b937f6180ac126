"""Finds which of a model's weights the evaluation data reaches. No figure says anything of the others."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


class Coverage(TorchFunctionMode):
    """Watches a float model's operations. Hooks would miss a weight that its parent uses without calling its layer."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.waiting = {id(weight) for weight in model.parameters() if weight.ndim > 1}
        self.chosen: dict[nn.Module, set[int]] = defaultdict(set)  # the experts of each stack that got a token

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if self.waiting and isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            self.waiting.difference_update(map(id, tree_leaves((args, kwargs))))
        return result

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks, self:
            for stack in filter(_stacks_experts, self.model.modules()):
                hooks.callback(stack.register_forward_pre_hook(self._note_routing, with_kwargs=True).remove)
            yield

    def _note_routing(self, stack: nn.Module, args: Any, kwargs: Any) -> None:
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, Tensor) and leaf.dtype in (torch.int32, torch.int64):
                self.chosen[stack].update(leaf.unique().tolist())

    def unreached(self, used: nn.Module) -> tuple[list[str], list[str]]:
        """Returns two lists of the weights that no operation read: those that users will run, and the others.

        `used` is the part of the model that users call. The others lie outside it, or are experts that no token chose.
        """
        needed, found = set(map(id, used.parameters())), (list[str](), list[str]())
        for name, weight in self.model.named_parameters(remove_duplicate=False):
            if id(weight) in self.waiting:
                found[id(weight) not in needed or "experts" in name.split(".")].append(name)
        return found

    def idle_experts(self) -> dict[str, list[int]]:
        """For each weight that stacks experts, the numbers of those that no token chose."""
        stacks = ((name, module) for name, module in self.model.named_modules() if module in self.chosen)
        return {
            f"{name}.{own}": idle
            for name, stack in stacks
            for own, weight in stack.named_parameters(recurse=False)
            if weight.ndim == 3 and (idle := sorted(set(range(len(weight))) - self.chosen[stack]))
        }


def _stacks_experts(module: nn.Module) -> bool:
    return hasattr(module, "num_experts") and any(weight.ndim == 3 for weight in module.parameters(recurse=False))
