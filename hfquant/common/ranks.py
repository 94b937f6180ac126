"""The processes that work together: those of a real launch, or else this one alone."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from hfquant.common.devices import work_device
from hfquant.common.launch import launched_rank

PATIENCE = timedelta(hours=12)  # one rank may download a large model while the others wait

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    """Every rank must call the methods that exchange values, and in the same order."""

    index: int = 0
    count: int = 1

    @classmethod
    def current(cls) -> "Ranks":
        is_group = distributed.is_available() and distributed.is_initialized()
        return cls(distributed.get_rank(), distributed.get_world_size()) if is_group else cls()

    @classmethod
    def join(cls) -> "Ranks":
        """Joins a distributed launch, if any. This selects the rank's GPU, so call it before placing a model."""
        if launched_rank() is not None:
            from accelerate import Accelerator, InitProcessGroupKwargs

            on_cpu = work_device().type == "cpu"
            settings = InitProcessGroupKwargs(backend=None if on_cpu else "nccl", timeout=PATIENCE)
            Accelerator(cpu=on_cpu, kwargs_handlers=[settings])
        return cls.current()

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def share(self, items: list[Value]) -> list[Value]:
        """Returns this rank's items."""
        return items[self.index :: self.count]

    def join_shares(self, own: list[Value]) -> list[Value]:
        """Undoes `share`: returns every rank's items, in their first order."""
        shares = self.gather(own)
        return [shares[i % self.count][i // self.count] for i in range(sum(map(len, shares)))]

    def from_first(self, value: Value) -> Value:
        """Broadcasts the first rank's value, and returns it on every rank."""
        values = [value]
        if self.count > 1:
            distributed.broadcast_object_list(values)
        return values[0]

    def gather(self, value: Value) -> list[Value]:
        """Returns each rank's value. Tensors in it must be on the CPU."""
        values: list[Any] = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def sum(self, own: Tensor | None) -> Tensor | None:
        """Adds up the ranks' float32 tensors, in place. A rank's None counts as zeros, unless all have None."""
        shapes = [shape for shape in self.gather(None if own is None else own.shape) if shape is not None]
        if self.count == 1 or not shapes:
            return own
        total = torch.zeros(shapes[0], dtype=torch.float32, device=work_device()) if own is None else own
        distributed.all_reduce(total)
        return total
