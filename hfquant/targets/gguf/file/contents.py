"""What a model's GGUF file holds, whatever its tensors' types: the metadata, and where each tensor comes from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from gguf import GGUFValue, Keys
from torch import Tensor

from hfquant.checkpoint.reader import Stored

Metadata = Mapping[str, GGUFValue]


def setting(metadata: Metadata, key: str) -> Any:
    """The value under a key of `gguf.Keys`, which may hold `{arch}`, or None."""
    entry = metadata.get(key.format(arch=metadata[Keys.General.ARCHITECTURE].value))
    return entry.value if entry else None


@dataclass(frozen=True, eq=False)
class FileTensor:
    """One tensor of the file, and how to make it from the model's weights.

    A source is seen as a matrix whose columns are its last axis, so stacked experts' rows are counted end to end. A
    vector is one column, and so is a source of [1, n] for a vector of the file. A depthwise kernel of [channels, 1,
    taps] is a row for each channel.
    """

    name: str  # in the file, such as blk.0.attn_q.weight
    shape: tuple[int, ...]  # in torch's order: a matrix is [rows, columns]
    source: str | None = None  # the weight's key in `FloatWeights.tensors`
    transposed: bool = False  # whether the source's last two axes are [columns, rows], as GPT-2's are
    rows: Tensor | None = None  # row i is the source's row rows[i]; None takes them all, in order
    offset: float = 0.0  # added to every value, as Gemma's norms need
    compute: Callable[[Mapping[str, Stored]], Tensor] | None = None  # gives values that no move of a source would
    float32: bool = False  # whether llama.cpp needs it in F32: vectors, routers, convolutions and position tables
    fixed_type: str | None = None  # its type in every mix
    columns: Tensor | None = None  # as `rows`, for the columns
    is_decay: bool = False  # whether it holds -exp(source), as a recurrent layer's `A_log` is stored
    pieces: tuple["FileTensor", ...] = ()  # for a tensor that joins several weights: its rows, one piece after another

    @property
    def leaves(self) -> tuple["FileTensor", ...]:
        """Its pieces, or else itself."""
        return self.pieces or (self,)

    def read(self, tensors: Mapping[str, Stored]) -> Tensor:
        """The tensor's values in float32, from the model's `tensors`."""
        if self.pieces:
            return torch.cat([piece.read(tensors) for piece in self.pieces]).reshape(self.shape)
        if self.compute:
            return self.compute(tensors).float().reshape(self.shape)
        values = self.as_matrix(tensors[str(self.source)].load())
        values = values if self.rows is None else values[self.rows]
        values = (values if self.columns is None else values[:, self.columns]).float()
        return (-values.exp() if self.is_decay else values + self.offset).reshape(self.shape)

    def as_matrix(self, source: Tensor) -> Tensor:
        """Returns the source as the matrix that `rows` and `columns` index."""
        if len(self.shape) == 1 and source.squeeze().ndim <= 1:
            return source.reshape(-1, 1)
        return (source.mT if self.transposed else source).flatten(0, -2)


def constant(name: str, values: Tensor, float32: bool = True) -> FileTensor:
    return FileTensor(name, tuple(values.shape), compute=lambda _: values.float(), float32=float32)


@dataclass(frozen=True, eq=False)
class Contents:
    architecture: str  # as llama.cpp names it
    metadata: dict[str, GGUFValue]  # all but general.file_type and general.quantization_version
    tensors: list[FileTensor]  # in the file's order
    caveats: list[str] = field(default_factory=list)  # how llama.cpp will still differ from the source, for the card
    projector: "Contents | None" = None  # the mmproj file, which holds a vision tower

    @property
    def leaves(self) -> list[FileTensor]:
        return [leaf for tensor in self.tensors for leaf in tensor.leaves]
