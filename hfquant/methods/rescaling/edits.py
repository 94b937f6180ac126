"""Rescales and shifts a model's weights, without reading them."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hfquant.checkpoint.reader import Stored
from hfquant.loader.float_weights import FloatWeights


@dataclass
class Edits:
    """Each edit wraps a weight's reader, so edits apply in order, and to a few rows at a time."""

    floats: FloatWeights
    tensors: dict[str, Stored] = field(init=False)

    def __post_init__(self) -> None:
        self.tensors = dict(self.floats.tensors)
        self.paths = {module: path for path, module in self.floats.model.named_modules()}
        self._keys = {name: names[0] for names in self.floats.groups for name in names}

    @property
    def weights(self) -> FloatWeights:
        return replace(self.floats, tensors=dict(self.tensors))

    def key(self, module: nn.Module, part: str = "weight") -> str:
        """The name that the module's tensor is stored under, which a tied one shares."""
        return self._keys[f"{self.paths[module]}.{part}"]

    def shape(self, module: nn.Module) -> tuple[int, ...]:
        """Of its weight, as [outputs, inputs] for a matrix. GPT-2's Conv1D stores the transpose."""
        shape = self.tensors[self.key(module)].shape
        return shape[::-1] if isinstance(module, Conv1D) else shape

    def scale_inputs(self, matrix: nn.Module, gains: Tensor) -> None:
        self._multiply(self.key(matrix), 0 if isinstance(matrix, Conv1D) else -1, gains)

    def scale_outputs(self, module: nn.Module, gains: Tensor, norm_offset: float = 0.0) -> None:
        """Scales the last outputs of a matrix or a norm, with their bias. A fused matrix has others before them."""
        shape = self.shape(module)
        gains = nn.functional.pad(gains, (shape[0] - len(gains), 0), value=1)
        offset = norm_offset if len(shape) == 1 else 0.0
        self._multiply(self.key(module), -1 if isinstance(module, Conv1D) else 0, gains, offset)
        if getattr(module, "bias", None) is not None:
            self._multiply(self.key(module, "bias"), 0, gains)

    def add_to_rows(self, table: nn.Module, row: Tensor) -> None:
        stored = self.tensors[self.key(table)]
        self.tensors[self.key(table)] = Stored(stored.shape, torch.float32, lambda rows: stored.read(rows) + row)

    def _multiply(self, key: str, axis: int, gains: Tensor, offset: float = 0.0) -> None:
        stored = self.tensors[key]

        def read(rows: slice) -> Tensor:
            values = stored.read(rows)
            factors = gains if axis else gains[rows].view(-1, *[1] * (values.ndim - 1))
            return (values.float() + offset) * factors - offset if offset else values * factors

        self.tensors[key] = Stored(stored.shape, torch.float32, read)
