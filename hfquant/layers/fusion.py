"""Lets additions and activations ride in the kernel before them, and gives RMS norms and max pools a kernel.

Modules stay where they are. One that qualifies gets a shortcut through its `forward`, which it takes only for plain
float32 inference on a CPU, with no hook on anything inside it, and once it has agreed with the long way.
HFQUANT_FUSE=0 turns this off.
"""

import inspect
import operator
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, wraps
from math import ceil, prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from hfquant.kernels.base import Window
from hfquant.kernels.cpu.native import is_plain
from hfquant.kernels.cpu.operations import max_pool_kernel, rms_norm_kernel
from hfquant.kernels.epilogue import ACTIVATIONS, Epilogue
from hfquant.layers.attention import route_attention
from hfquant.layers.base import QuantizedLayer
from hfquant.layers.tracing import Step, Trace, trace

TOLERANCE = 0.02  # an activation's last bit can tip a later layer's rounding
MAX_ATTEMPTS = 8  # a module that keeps changing is left alone
SLICE_PIXELS = 4096  # enough for a convolution to keep its threads busy

Shortcut = Callable[..., Tensor]


def fuse(model: Any) -> None:
    if os.environ.get("HFQUANT_FUSE") == "0":
        return
    route_attention(model)
    for module in model.modules():
        if module is not model and not hasattr(module, "unfused_class") and _may_qualify(module):
            module.__class__ = _fusing_class(module.__class__)


def _may_qualify(module: Any) -> bool:
    if isinstance(module, QuantizedLayer) or "forward" in vars(module) or not _takes_only_tensors(module.__class__):
        return False
    has_kernel = type(module) is nn.MaxPool2d or _norm_epsilon(module) is not None
    return has_kernel or any(hasattr(inner, "fused") for inner in module.modules())


@cache
def _takes_only_tensors(cls: type[nn.Module]) -> bool:
    parameters = inspect.signature(cls.forward).parameters.values()
    return all(p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)


@cache
def _fusing_class(cls: Any) -> Any:
    """The name stays, because transformers and accelerate pick modules by it."""

    @wraps(cls.forward)
    def forward(self: Any, *inputs: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or named or torch._C._is_tracing():
            return cls.forward(self, *inputs, **named)
        if (fusion := self.__dict__.get("_fusion")) is None or fusion.owner != id(self):
            fusion = self.__dict__["_fusion"] = Fusion(id(self))
        shortcut = fusion.shortcut_for(self, inputs)
        return cls.forward(self, *inputs) if shortcut is None else shortcut(*inputs)

    def reduce(self: Any, protocol: Any) -> tuple[Any, ...]:
        return _blank, (cls,), {**self.__getstate__(), "_fusion": None}

    members = {"forward": forward, "unfused_class": cls, "__reduce_ex__": reduce, "__module__": cls.__module__}
    return type(cls.__name__, (cls,), members)


def _blank(cls: Any) -> nn.Module:
    return object.__new__(_fusing_class(cls))


class Fusion:
    """One module's shortcut, and all that must stay as it is for that to hold."""

    def __init__(self, owner: int) -> None:
        self.owner, self.attempts, self.arguments = owner, 0, -1
        self.shortcut: Shortcut | None = None
        self.hooks: list[Any] = []
        self.watched: list[dict[str, Any]] = []
        self.seen: list[dict[str, Any]] = []

    def shortcut_for(self, module: Any, inputs: tuple[Any, ...]) -> Shortcut | None:
        if module.training or any(self.hooks) or not all(map(is_plain, inputs)):
            return None
        try:
            if len(inputs) == self.arguments and self.watched == self.seen:
                return self.shortcut
        except (RuntimeError, ValueError):  # a tensor was replaced, and tensors compare to no single truth
            pass
        if self.attempts >= MAX_ATTEMPTS:
            return None
        inside = list(module.modules())[1:]
        hooks = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
        hooks += [table for inner in inside for table in (inner._forward_hooks, inner._forward_pre_hooks)]
        if any(hooks) or any(inner.training for inner in inside):
            return None
        shortcut = _find_shortcut(module, inputs)
        self.shortcut, self.hooks, self.arguments, self.attempts = shortcut, hooks, len(inputs), self.attempts + 1
        self.watched = [table for inner in (module, *inside) for table in (vars(inner), inner._modules) if table]
        self.seen = [dict(table) for table in self.watched]
        return shortcut


def _find_shortcut(module: Any, inputs: tuple[Tensor, ...]) -> Shortcut | None:
    shortcut: Shortcut | None
    trials: list[tuple[Tensor, ...]]
    if (epsilon := _norm_epsilon(module)) is not None and len(inputs) == 1:
        shortcut, tolerance = rms_norm_kernel(module._parameters, epsilon), 1e-5
        probe = torch.arange(3.0 * len(module.weight), dtype=torch.float32, device="cpu").view(3, -1).sin() + 0.5
        trials = [inputs, (probe * 1e-3,), (probe,)]
    elif module.unfused_class is nn.MaxPool2d:
        settings = (module.kernel_size, module.stride, module.dilation, module.padding)
        windows = map(Window, *((value, value) if isinstance(value, int) else value for value in settings))
        is_usual = not (module.ceil_mode or module.return_indices)
        shortcut, tolerance, trials = max_pool_kernel(*windows) if is_usual else None, 0, [inputs]
    else:
        found = trace(module, len(inputs))
        shortcut, tolerance, trials = _fused_program(found) if found else None, TOLERANCE, [inputs]
    for trial in trials:
        if shortcut is None:
            break
        long, short = module.unfused_class.forward(module, *map(torch.clone, trial)), shortcut(*map(torch.clone, trial))
        if not is_plain(long) or long.shape != short.shape or (long - short).norm() > tolerance * long.norm():
            return None
    return shortcut


def _norm_epsilon(module: nn.Module) -> float | None:
    weight, epsilon = module._parameters.get("weight"), vars(module).get("variance_epsilon", vars(module).get("eps"))
    alone = len(module._parameters) == 1 and not (module._modules or module._buffers)
    return epsilon if alone and weight is not None and weight.ndim == 1 and isinstance(epsilon, float) else None


@dataclass
class _Product:
    """A layer and its epilogue, whose operands follow its own input."""

    layer: Any
    adds: bool = False
    activation: str | None = None
    multiplies: bool = False

    def absorb(self, step: Step) -> bool:
        """Only in the epilogue's own order."""
        if step.kind == "add" and not (self.adds or self.activation or self.multiplies):
            self.adds = True
        elif step.kind in ACTIVATIONS and not (self.activation or self.multiplies):
            self.activation = step.kind
        elif step.kind == "multiply" and not self.multiplies:
            self.multiplies = True
        else:
            return False
        return True

    def __call__(self, x: Tensor, *operands: Tensor) -> Tensor:
        residual, factor = operands[0] if self.adds else None, operands[-1] if self.multiplies else None
        return self.layer.fused(x, Epilogue(self.activation, residual, factor))


def _fused_program(found: Trace) -> Shortcut | None:
    uses = Counter([found.result, *(number for step in found.steps for number in step.inputs)])
    fresh = {step.result for step in found.steps if step.kind == "product" and uses[step.result] == 1}
    steps: list[Step] = []
    for step in found.steps:
        last = steps[-1] if steps else None
        seen_elsewhere = step.run is operator.iadd and step.inputs[0] not in fresh  # so it must really be changed
        follows = last and last.kind == "product" and last.result in step.inputs and uses[last.result] == 1
        if last and follows and not seen_elsewhere and last.run.absorb(step):
            last.inputs += tuple(number for number in step.inputs if number != last.result)
            last.result = step.result
        else:
            steps.append(replace(step, run=_Product(step.run)) if step.kind == "product" else replace(step))
    if len(steps) == len(found.steps):
        return None
    last_use = {number: step.result for step in steps for number in step.inputs if number != found.result}
    program = [(s.run, s.inputs, s.result, {n for n in s.inputs if last_use.get(n) == s.result}) for s in steps]

    def run(*arguments: Tensor) -> Tensor:
        values = dict(enumerate(arguments))
        for function, inputs, result, spent in program:
            values[result] = function(*[values[number] for number in inputs])
            for number in spent:
                del values[number]
        return values[found.result]

    convolves = all(isinstance(step.run, nn.Conv2d) for step in found.steps if step.kind in ("product", "call"))
    return _in_slices(run) if convolves and found.arguments == 1 and len(steps) > 1 else run


def _in_slices(run: Shortcut) -> Shortcut:
    """Takes a few images through all the steps, so that what passes between the steps stays in the cache."""

    def sliced(images: Tensor) -> Tensor:
        count = ceil(SLICE_PIXELS / max(1, prod(images.shape[2:])))
        if images.ndim != 4 or len(images) <= count:
            return run(images)
        first = run(images[:count])
        results = first.new_empty(len(images), *first.shape[1:])
        for start in range(0, len(images), count):
            results[start : start + count] = run(images[start : start + count]) if start else first
        return results

    return sliced
