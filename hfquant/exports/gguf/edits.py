"""Rescales and shifts a model's weights by their names in a GGUF file, without reading them."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from hfquant.checkpoint.reader import Stored
from hfquant.exports.gguf.layout import FileTensor
from hfquant.loader.float_weights import FloatWeights


@dataclass
class Edits:
    """Each edit wraps a weight's reader, so edits apply in order, and to a few rows at a time."""

    floats: FloatWeights
    tensors: dict[str, Stored] = field(init=False)

    def __post_init__(self) -> None:
        self.tensors = dict(self.floats.tensors)

    @property
    def weights(self) -> FloatWeights:
        return replace(self.floats, tensors=dict(self.tensors))

    def scale_columns(self, matrix: FileTensor, gains: Tensor) -> None:
        """Of the whole weight, if the tensor is only some of its rows."""
        self._apply(matrix, 0 if matrix.transposed else -1, gains)

    def scale_rows(self, tensor: FileTensor, gains: Tensor, first: int = 0) -> None:
        """Of a matrix, or the elements of a vector, from the tensor's row `first` on."""
        axis, rows = -1 if tensor.transposed else 0, first + torch.arange(len(gains))
        everywhere = torch.ones(self.tensors[str(tensor.source)].shape[axis])
        everywhere[rows if tensor.rows is None else tensor.rows[rows]] = gains
        self._apply(tensor, axis, everywhere)

    def add_to_rows(self, table: FileTensor, row: Tensor) -> None:
        stored = self.tensors[str(table.source)]
        self.tensors[str(table.source)] = Stored(stored.shape, torch.float32, lambda rows: stored.read(rows) + row)

    def _apply(self, tensor: FileTensor, axis: int, gains: Tensor) -> None:
        stored = self.tensors[str(tensor.source)]

        def read(rows: slice) -> Tensor:
            values = stored.read(rows)
            factors = gains if axis else gains[rows].view(-1, *[1] * (values.ndim - 1))
            return (values.float() + tensor.offset) * factors - tensor.offset if tensor.offset else values * factors

        self.tensors[str(tensor.source)] = Stored(stored.shape, torch.float32, read)
