"""The processes that train together: those of a real launch, or else this one alone."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import distributed

from hfquant.common.launch import launched_rank

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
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
            from accelerate import Accelerator

            Accelerator(cpu=not torch.cuda.is_available())
        return cls.current()

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def from_first(self, value: Value) -> Value:
        """Broadcasts the first rank's value, and returns it on every rank."""
        values = [value]
        if self.count > 1:
            distributed.broadcast_object_list(values)
        return values[0]
