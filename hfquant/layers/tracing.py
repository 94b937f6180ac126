"""Reads the `forward` of a small module as a list of steps, by running it on symbols.

A symbol can be added, multiplied, activated and given to a submodule, and nothing else. So a `forward` that looks at
a shape or a value raises, and is left alone; one that finishes does the same for every input.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from hfquant.kernels.epilogue import ACTIVATIONS
from hfquant.layers.base import QuantizedLayer

FUNCTIONS = {functional.relu: "relu", torch.relu: "relu", functional.gelu: "gelu", functional.silu: "silu"}
ACTIVATION_HOMES = ("torch.nn.modules.activation", "transformers.activations")


@dataclass
class Step:
    """Values are numbered: first the arguments, then each step's result."""

    kind: str  # product, add, multiply, an activation's name, or call
    run: Any  # a product's layer, or else a function of the inputs
    inputs: tuple[int, ...]
    result: int


@dataclass
class Trace:
    arguments: int
    steps: list[Step] = field(default_factory=list)
    result: int = 0

    def add(self, kind: str, run: Any, *inputs: Any) -> "Symbol":
        self.steps.append(Step(kind, run, tuple(x.number for x in inputs), self.arguments + len(self.steps)))
        return Symbol(self, self.steps[-1].result)


class Symbol:
    def __init__(self, trace: Trace, number: int) -> None:
        self.trace, self.number = trace, number

    def __add__(self, other: "Symbol") -> "Symbol":
        return self.trace.add("add", operator.add, self, other)

    def __iadd__(self, other: "Symbol") -> "Symbol":
        return self.trace.add("add", operator.iadd, self, other)

    def __mul__(self, other: "Symbol") -> "Symbol":
        return self.trace.add("multiply", operator.mul, self, other)

    def __bool__(self) -> bool:
        raise TypeError("a symbol has no value")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Symbol":
        (x,), options = args, kwargs or {}
        if function is functional.dropout and not options["training"]:
            return x
        name = "gelu_tanh" if options.get("approximate") == "tanh" else FUNCTIONS[function]
        return x.trace.add(name, partial(function, **options), x)


def trace(module: nn.Module, arguments: int) -> Trace | None:
    found = Trace(arguments)
    result = _try_inline(found, module, tuple(Symbol(found, number) for number in range(arguments)))
    if result is None:
        return None
    found.result = result.number
    return found


def _try_inline(found: Trace, module: nn.Module, inputs: tuple[Symbol, ...]) -> Symbol | None:
    """Runs `forward` on a twin whose submodules only take notes. A `forward` that sets an attribute is refused."""
    cls, before = getattr(module, "unfused_class", type(module)), len(found.steps)
    twin = object.__new__(cls)
    children = {name: partial(_call, found, child) for name, child in module._modules.items() if child is not None}
    state = {**vars(module), "_modules": children, "_parameters": {}, "_buffers": {}}
    vars(twin).update(state)
    try:
        result = cls.forward(twin, *inputs)
        if isinstance(result, Symbol) and vars(twin) == state:
            return result
    except Exception:  # whatever it was, a symbol cannot do it
        pass
    del found.steps[before:]
    return None


def _call(found: Trace, module: nn.Module, *inputs: Symbol) -> Symbol:
    if "forward" in vars(module):  # wrapped, as for offloading
        return found.add("call", module, *inputs)
    if type(module) is nn.Identity or (type(module) is nn.Dropout and not module.training):
        return inputs[0]
    if isinstance(module, QuantizedLayer):
        is_product = hasattr(module, "fused") and type(module).forward is module.behaviour.forward
        return found.add("product", module, *inputs) if is_product else found.add("call", module.forward, *inputs)
    inlined = _try_inline(found, module, inputs) if module._modules else None
    return found.add(_activation_name(module) or "call", module.forward, *inputs) if inlined is None else inlined


def _activation_name(module: Callable[..., Any]) -> str | None:
    """By what it computes, since transformers has many names for each."""
    if type(module).__module__ not in ACTIVATION_HOMES or list(module.parameters()):  # type: ignore[attr-defined]
        return None
    probe = torch.linspace(-9, 9, 200, dtype=torch.float32, device="cpu").sinh()
    values = module.forward(probe.clone())  # type: ignore[attr-defined]
    if values.shape != probe.shape:
        return None
    same = (name for name, known in ACTIVATIONS.items() if known(probe).allclose(values, atol=2e-6))
    return next(same, None)
