"""What a model's GGUF file holds, whatever its tensors' types: the metadata, and where each tensor comes from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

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
    """One tensor of the file. Only rows are ever moved, so the same move serves a quantized matrix's bytes."""

    name: str  # in the file, such as blk.0.attn_q.weight
    shape: tuple[int, ...]  # in torch's order: a matrix is [rows, columns]
    source: str | None = None  # the weight's key in `FloatWeights.tensors`
    transposed: bool = False  # whether the source is [columns, rows], as GPT-2's are
    rows: Tensor | None = None  # row i is the source's row rows[i]; None takes them all, in order
    offset: float = 0.0  # added to every value, as Gemma's norms need
    constant: Tensor | None = None  # the values of a tensor with no source, such as rope_freqs.weight
    float32: bool = False  # whether llama.cpp needs it in F32: vectors, constants, position and token-type tables

    def read(self, tensors: Mapping[str, Stored]) -> Tensor:
        """The tensor's values in float32, from the model's `tensors`."""
        if self.source is None:
            assert self.constant is not None
            return self.constant.float()
        values = tensors[self.source].load().float()
        values = values.T if self.transposed else values
        values = values.flatten(0, -2) if values.ndim > 2 else values  # stacked experts' rows are counted end to end
        return ((values if self.rows is None else values[self.rows]) + self.offset).reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Contents:
    architecture: str  # as llama.cpp names it
    metadata: dict[str, GGUFValue]  # all but general.file_type and general.quantization_version
    tensors: list[FileTensor]  # in the file's order
    caveats: list[str] = field(default_factory=list)  # how llama.cpp will still differ from the source, for the card
