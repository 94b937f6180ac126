"""Compiles a graph to the flat arrays that `hfquant_run` takes, and calls that function."""

import ctypes
import os
from array import array
from ctypes import Structure, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hfquant.engine import ops, passes
from hfquant.engine.errors import UnsupportedError
from hfquant.engine.graph import Graph
from hfquant.engine.nodes import Value
from hfquant.kernels import cpu
from hfquant.kernels.base import PLAIN_TENSORS
from hfquant.kernels.cpu.library import BAD_INPUT, FALLBACK, supported, why_unsupported

KEPT_ARENA_BYTES = 64 << 20  # a larger arena is freed after its call


class Sizes(NamedTuple):
    """An input given by its sizes: a mask that hides nothing, say, or the KV cache, whose `data` has its own layout."""

    batch: int
    length: int
    data: Tensor | None = None


class CProgram(Structure):
    """Mirrors `Program` in engine.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("steps", "values")),
        *((name, c_int64) for name in ("step_count", "value_count", "external_count", "home_count")),
    )


class Program:
    """A compiled graph. Several threads may call one at once, since each call has its own arena of buffers."""

    def __init__(self, graph: Graph, outputs: dict[str, Value]) -> None:
        if (backend := cpu.backend()) is None:
            raise UnsupportedError(why_no_kernels())
        self.graph, self.outputs, self.backend = graph, outputs, backend
        self.arenas: list[Tensor] = []  # idle arenas, kept because a fresh one is slow to fault in
        self.recorders: dict[frozenset[int], Program] = {}  # the same program with some hidden states as outputs too

        external = {value: home for home, value in enumerate([*(i.value for i in graph.inputs), *outputs.values()])}
        assert len(external) == len(graph.inputs) + len(outputs), "an output is an input, or is listed twice"
        stages = passes.schedule(graph.nodes)
        homes = passes.plan_buffers(stages, external | {alias: external[of] for alias, of in graph.aliases.items()})
        passes.link_products(node for stage in stages for node in stage)

        self.steps, self.values = array("q"), array("q")  # arrays of engine.h's `Step` and `Value`
        for stage in stages:
            for node in stage:
                waits = node is stage[0] and stage is not stages[0]
                self.steps.extend((ops.KINDS.index(node.kind), waits, ctypes.addressof(node.arguments)))
        for value in graph.values:
            self.values.extend((value.extent, value.width, homes[value], value.block, value.spare))
        counts = len(graph.nodes), len(graph.values), len(external), max(homes.values()) + 1
        self.struct = CProgram(_address(self.steps), _address(self.values), *counts)

    def __call__(self, **given: Tensor | Sizes) -> dict[str, Tensor]:
        """Runs the program. Tensors are [batch, length, width], but an input of width 1 is [batch, length]."""
        extents, addresses = array("q"), array("Q")
        for declared in self.graph.inputs:
            x = given[declared.name]
            if isinstance(x, Sizes):
                extents.extend(x[:2])
                addresses.append(0 if x.data is None else x.data.data_ptr())
            else:
                x = given[declared.name] = _checked(x, declared.name, declared.dtype, declared.value.width)
                extents.extend(x.shape[:2])
                addresses.append(x.data_ptr())
        results = {}
        for name, value in self.outputs.items():
            batch, length = extents[2 * value.extent], extents[2 * value.extent + 1]
            results[name] = y = torch.empty(batch, length, value.width, dtype=torch.float32, device="cpu")
            addresses.append(y.data_ptr())
        self._run(_address(extents), _address(addresses))
        return results

    def recording(self, wanted: Any, /, **given: Tensor | Sizes) -> dict[str, Any]:
        """Runs the program, and adds the `hidden_states` that are `wanted`, a value of `output_hidden_states`.

        As in transformers, that is a flag, an index or a list of indices, and the states left out are None.
        """
        if not wanted:
            return self(**given)
        states, count = self.graph.hidden_states, len(self.graph.hidden_states)
        indices = range(count) if wanted is True else [wanted] if isinstance(wanted, int) else wanted
        chosen = frozenset(index % count for index in indices if -count <= index < count)
        names = {declared.value: declared.name for declared in self.graph.inputs}
        names |= {value: name for name, value in self.outputs.items()}
        added = {f"state {index}": states[index] for index in chosen if states[index] not in names}
        if chosen not in self.recorders:
            self.recorders[chosen] = Program(self.graph, self.outputs | added)
        found = given | self.recorders[chosen](**given)
        hidden_states = (found[names.get(x, f"state {i}")] if i in chosen else None for i, x in enumerate(states))
        return {name: found[name] for name in self.outputs} | {"hidden_states": tuple(hidden_states)}

    def _run(self, extents: int, addresses: int) -> None:
        library, instruction_set = self.backend
        try:
            arena = self.arenas.pop()
        except IndexError:
            arena = torch.empty(0, dtype=torch.uint8, device="cpu")
        program, threads = ctypes.addressof(self.struct), torch.get_num_threads()
        while True:
            size = arena.numel()
            status = library.hfquant_run(program, extents, addresses, arena.data_ptr(), size, instruction_set, threads)
            if status <= 0:
                break
            arena = torch.empty(status + status // 8, dtype=torch.uint8, device="cpu")  # with room for a longer context
        if size <= KEPT_ARENA_BYTES:
            self.arenas.append(arena)
        if status == BAD_INPUT:
            roundings = (node.arguments for node in self.graph.nodes if node.kind == "round_static")
            if any(rounding.layout != ops.TOKENS for rounding in roundings):  # no program takes both pixels and ids
                raise UnsupportedError("a value is not finite")
            raise UnsupportedError("an id is out of range")


def why_no_kernels() -> str:
    """Returns why the C library is not in use, or nothing if it is."""
    if cpu.backend() is not None:
        return ""
    if not supported():
        return f"hfquant is on its slow path: {why_unsupported()}"
    if os.environ.get("HFQUANT_KERNEL") == FALLBACK:
        return f"HFQUANT_KERNEL is {FALLBACK}. Unset it"
    return "the C kernels disagreed with their reference on this machine"


def _address(numbers: array) -> int:
    return numbers.buffer_info()[0]


def _checked(x: Tensor, name: str, dtype: torch.dtype, width: int) -> Tensor:
    if type(x) not in PLAIN_TENSORS or not x.is_cpu or x.layout != torch.strided or x.is_nested:
        raise UnsupportedError(f"{name} is not a plain tensor on the CPU")
    if x.dtype is not dtype:
        if dtype is not torch.int64 or x.dtype is not torch.int32:
            raise UnsupportedError(f"{name} is {x.dtype}. Pass it as {dtype}")
        x = x.long()
    if x.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(f"{name} needs a gradient. Detach it, or call the model under torch.no_grad()")
    if (x.ndim != 2 if width == 1 else x.ndim != 3 or x.shape[2] != width) or not x.numel():
        raise UnsupportedError(f"{name} has the shape {list(x.shape)}")
    return x.contiguous()
