"""The parts of a graph: values, inputs and nodes."""

from ctypes import Structure
from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of [batch, length, width]. Its width is fixed, and each call gives its batch and length."""

    slot: int  # its index in the graph, by which ops name it
    extent: int  # the index of the input whose batch and length it has
    width: int
    block: int = 1  # its buffer rounds each sequence's length up to a multiple of this
    spare: int = 0  # its buffer has room for this many further tokens


@dataclass(frozen=True)
class Input:
    name: str
    value: Value
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Node:
    """One op of a graph, with the values that it reads and writes."""

    kind: str
    arguments: Structure
    reads: tuple[Value, ...]
    writes: Value
    may_overwrite: Value | None = None  # an operand whose buffer the result can take, because the op works in place
    also_writes: tuple[Value, ...] = ()  # further results, which never overwrite an operand

    @property
    def results(self) -> tuple[Value, ...]:
        return (self.writes, *self.also_writes)
