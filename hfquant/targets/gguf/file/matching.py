"""Proves, by value, which of the source's weights each tensor of a float GGUF file is, and how its rows were moved.

Rounded to the file's type, a source row must equal the file's row exactly, so rows are compared by 64-bit hashes. Names
only choose what to compare, and settle which of two equal weights is meant.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from math import prod

import gguf
import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from hfquant.checkpoint.reader import Stored
from hfquant.errors import InputError, some
from hfquant.loader.float_weights import FloatWeights
from hfquant.targets.gguf.file.contents import FileTensor
from hfquant.targets.gguf.file.reader import TensorOnDisk
from hfquant.targets.gguf.file.tensor_names import FLOAT32_TABLES

FLOAT_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
LARGEST_CONSTANT = 4096  # values; RoPE's divisors have half a head's width
VALUES_AT_ONCE = 1 << 22
# Matrices that llama.cpp's operators need in F32. An F32 base file cannot show which they are.
FLOAT32_MATRICES = re.compile(r"ffn_gate_inp|conv1d|shortconv\.conv|_norm\b|\.bias$|rel_b")


class Matcher:
    def __init__(self, float_weights: FloatWeights, architecture: str, tensors: dict[str, TensorOnDisk]) -> None:
        self.tensors = tensors
        self.sources = {names[0]: float_weights.tensors[names[0]] for names in float_weights.groups}
        self.namesakes = _namesakes(float_weights, architecture)
        self.by_layer: dict[int | None, list[str]] = defaultdict(list)
        for key in self.sources:
            self.by_layer[_layer(key)].append(key)
        self.is_all_float32 = all(tensor.kind == GGMLQuantizationType.F32 for tensor in tensors.values())
        self.match = cache(self._match)
        self._source_hashes = cache(self._hash_source)

    def _match(self, name: str) -> FileTensor:
        tensor, namesakes = self.tensors[name], self.namesakes.get(name, [])
        is_vector = len(tensor.shape) == 1
        if is_vector and (bias := self._follow_weight(name)):
            return bias
        find = self._find_vector if is_vector else self._find_matrix
        found = list(find(name, namesakes))
        if not found and (is_vector or not namesakes):  # the package's names for norms are ambiguous
            found = list(find(name, self.by_layer[_layer(name)]))
        if len({match.source for match in found}) > 1:
            raise InputError(
                f"{name} in {tensor.path.name} equals {some(match.source for match in found)}, and hfquant cannot tell "
                "which of them it is."
            )
        if found:
            kept_by_base = tensor.kind == GGMLQuantizationType.F32 and not self.is_all_float32
            by_name = name in FLOAT32_TABLES or FLOAT32_MATRICES.search(name) is not None
            return replace(found[0], float32=is_vector or kept_by_base or by_name)
        if is_vector and not namesakes and tensor.shape[0] <= LARGEST_CONSTANT:
            return FileTensor(name, tensor.shape, constant=tensor.rows()[0].clone(), float32=True)
        raise InputError(
            f"{name} in {tensor.path.name} is not {some(namesakes) or 'any weight'} of this model, even with its rows "
            "moved. The file is of another model or revision, or its converter changed this tensor in a way that "
            "hfquant cannot follow, such as by moving columns, scaling it or joining several weights."
        )

    def _find_matrix(self, name: str, keys: Iterable[str]) -> Iterator[FileTensor]:
        tensor = self.tensors[name]
        count, columns = prod(tensor.shape[:-1]), tensor.shape[-1]
        step = max(1, VALUES_AT_ONCE // columns)
        wanted = _row_hashes(tensor.rows(start, start + step) for start in range(0, count, step))
        for key in keys:
            shape = self.sources[key].shape
            for transposed in (False, True) if len(shape) == 2 else (False,):
                if len(shape) < 2 or shape[0 if transposed else -1] != columns or prod(shape) < prod(tensor.shape):
                    continue
                available = self._source_hashes(key, transposed, FLOAT_TYPES[tensor.kind])
                if torch.equal(wanted, available):
                    yield FileTensor(name, tensor.shape, key, transposed)
                    break
                if (rows := _locate(wanted, available)) is not None:
                    yield FileTensor(name, tensor.shape, key, transposed, rows)
                    break

    def _hash_source(self, key: str, transposed: bool, dtype: torch.dtype) -> Tensor:
        source = self.sources[key]
        pieces = source.load().T.split(1024) if transposed else source.pieces()
        return _row_hashes(piece.flatten(0, -2).to(dtype) for piece in pieces)

    def _find_vector(self, name: str, keys: Iterable[str]) -> Iterator[FileTensor]:
        tensor = self.tensors[name]
        for key in keys:
            if prod(self.sources[key].shape) == tensor.shape[0]:
                for offset in (0.0, 1.0) if "norm" in name else (0.0,):
                    if _holds(tensor, self.sources[key].load().flatten(), offset):
                        yield FileTensor(name, tensor.shape, key, offset=offset)
                        break

    def _follow_weight(self, name: str) -> FileTensor | None:
        """Orders a bias's elements as its weight's rows were ordered.

        A bias moves with its weight's rows. Its own values could not show how, since many may be equal.
        """
        stem, _, part = name.rpartition(".")
        if part != "bias" or f"{stem}.weight" not in self.tensors:
            return None
        weight, tensor = self.match(f"{stem}.weight"), self.tensors[name]
        key = f"{str(weight.source).removesuffix('.weight')}.bias"
        source: Stored | None = self.sources.get(key)
        if (
            source is None
            or len(source.shape) != 1
            or (weight.rows is not None and weight.rows.max() >= source.shape[0])
        ):
            return None
        values = source.load() if weight.rows is None else source.load()[weight.rows]
        return FileTensor(name, tensor.shape, key, rows=weight.rows, float32=True) if _holds(tensor, values) else None


def _namesakes(float_weights: FloatWeights, architecture: str) -> dict[str, list[str]]:
    """For each name in a file, the source's weights that the `gguf` package would give that name."""
    known = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    if known.get(architecture) not in gguf.MODEL_TENSORS:
        return {}
    layer_count = 1 + max(_layer(names[0]) or 0 for names in float_weights.groups)
    names_in_file = gguf.get_tensor_name_map(known[architecture], layer_count)
    prefix = f"{getattr(float_weights.model, 'base_model_prefix', '')}."
    namesakes: dict[str, list[str]] = defaultdict(list)
    for names in float_weights.groups:
        spellings = [spelling for name in names for spelling in (name, name.removeprefix(prefix), prefix + name)]
        for name in {names_in_file.get_name(spelling, (".weight", ".bias")) for spelling in spellings}:
            if name is not None:
                namesakes[name].append(names[0])
    return namesakes


def _layer(name: str) -> int | None:
    number = re.search(r"(?:^|\.)(\d+)\.", name)
    return int(number[1]) if number else None


def _row_hashes(pieces: Iterable[Tensor]) -> Tensor:
    # Adding zero turns -0.0 into 0.0.
    return torch.tensor([hash(row.tobytes()) for piece in pieces for row in (piece.float() + 0.0).numpy()])


def _locate(wanted: Tensor, available: Tensor) -> Tensor | None:
    """Each wanted row's index among the available ones. Equal rows are handed out in order, and none twice."""
    places: dict[int, deque[int]] = defaultdict(deque)
    for index, row in enumerate(available.tolist()):
        places[row].append(index)
    try:
        return torch.tensor([places[row].popleft() for row in wanted.tolist()])
    except IndexError:
        return None


def _holds(tensor: TensorOnDisk, values: Tensor, offset: float = 0.0) -> bool:
    """Whether the file's values are the source's plus an offset, once rounded to the file's type.

    A converter may add the offset in float32 or in the source's own precision.
    """
    sums = (values.float() + offset, values + offset)
    return any(torch.equal(tensor.rows()[0], total.to(FLOAT_TYPES[tensor.kind]).float()) for total in sums)
