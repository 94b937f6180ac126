"""Proves, by value, which of the source's weights each tensor of a float GGUF file is, and how it was moved.

Rounded to the file's type, a source row must equal the file's row exactly, so rows are compared by 64-bit hashes. Names
only choose what to compare, and settle which of two equal weights is meant. A tensor whose values are a weight's, in an
order or on a scale that rows and columns do not describe, is copied from the file.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import replace
from functools import cache
from math import prod
from typing import Any

import gguf
import torch
from torch import Tensor

from hfquant.architectures import language_model_of
from hfquant.checkpoint.reader import Stored
from hfquant.errors import InputError, some
from hfquant.loader.float_weights import FloatWeights
from hfquant.targets.gguf.file.base_names import spellings
from hfquant.targets.gguf.file.contents import FileTensor, constant
from hfquant.targets.gguf.file.mixes import needs_float32
from hfquant.targets.gguf.file.reader import FLOAT_TYPES, TensorOnDisk
from hfquant.targets.gguf.file.tensor_names import text_modules

LARGEST_CONSTANT = 4096  # values; RoPE's divisors have half a head's width
VALUES_AT_ONCE = 1 << 22
TRANSFORMS: tuple[Callable[[Tensor], Tensor], ...] = (  # a converter may work in float32, or in the source's precision
    lambda x: x,
    lambda x: x.float() + 1,
    lambda x: x + 1,
    lambda x: -x.float().exp(),
)


class Matcher:
    def __init__(self, float_weights: FloatWeights, architecture: str, tensors: dict[str, TensorOnDisk]) -> None:
        self.tensors, self.sources = tensors, _text_weights(float_weights)
        self.namesakes = _namesakes(float_weights, self.sources, architecture)
        in_model = {names[0] for names in float_weights.groups}
        self.by_layer: dict[int | None, list[str]] = defaultdict(list)
        for key in self.sources.keys() & in_model:
            self.by_layer[_layer(key)].append(key)
        self.unbuilt = sorted(self.sources.keys() - in_model)  # such as the layers of multi-token prediction
        self.match = cache(self._match)
        self._source_hashes = cache(self._hash_source)

    def _match(self, name: str) -> FileTensor:
        tensor, namesakes = self.tensors[name], self.namesakes.get(name, [])
        is_vector, neighbours = len(tensor.shape) == 1, sorted(self.by_layer.get(_layer(name)) or self.unbuilt)
        if is_vector and (bias := self._follow_weight(name)):
            return bias
        exact = self._find_vector if is_vector else self._find_matrix
        searches = [(find, namesakes) for find in (exact, self._find_columns, self._find_rearranged)]
        if is_vector or not namesakes:  # the package's names for norms are ambiguous
            searches += [(find, neighbours) for find in (exact, self._find_columns)]
        searches += [(self._find_joined, neighbours), *([] if namesakes else [(self._find_rearranged, neighbours)])]
        if found := next(filter(None, (list(find(name, keys)) for find, keys in searches)), None):
            return replace(self._likeliest(name, found), float32=needs_float32(name, tensor.shape))
        if is_vector and not namesakes and tensor.shape[0] <= LARGEST_CONSTANT:
            return constant(name, tensor.rows()[0].clone())
        raise InputError(
            f"{name} in {tensor.path.name} is not {some(namesakes) or 'any weight'} of this model, even with its "
            "values moved or scaled. The file is of another model or revision, so make it again from this one."
        )

    def _likeliest(self, name: str, found: list[FileTensor]) -> FileTensor:
        """Chooses among weights with equal values, such as those of a model that is not yet trained."""
        words = set(re.split(r"[._]", name))
        shared = [len(words.intersection(re.split(r"[._]", str(one.source)))) for one in found]
        if shared.count(max(shared)) > 1 and not all(one.source in self.unbuilt for one in found):
            raise InputError(
                f"{name} in {self.tensors[name].path.name} equals {some(one.source for one in found)}, and hfquant "
                "cannot tell which of them it is."
            )
        return found[shared.index(max(shared))]

    def _file_hashes(self, name: str) -> Tensor:
        tensor = self.tensors[name]
        step = max(1, VALUES_AT_ONCE // tensor.shape[-1])
        return _row_hashes(tensor.rows(start, start + step) for start in range(0, prod(tensor.shape[:-1]), step))

    def _find_matrix(self, name: str, keys: Iterable[str]) -> Iterator[FileTensor]:
        tensor, wanted = self.tensors[name], self._file_hashes(name)
        columns = tensor.shape[-1]
        for key in keys:
            shape = self.sources[key].shape
            for transposed in (False, True):
                if len(shape) < 2 or shape[-2 if transposed else -1] != columns or prod(shape) < prod(tensor.shape):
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
        pieces = source.load().T.split(1024) if transposed and len(source.shape) == 2 else source.pieces()
        moved = (piece.mT if transposed and piece.ndim > 2 else piece for piece in pieces)
        return _row_hashes(piece.flatten(0, -2).to(dtype) for piece in moved)

    def _find_columns(self, name: str, keys: Iterable[str]) -> Iterator[FileTensor]:
        """Finds a matrix that has some or all of a weight's columns, in any order."""
        tensor = self.tensors[name]
        for key in keys:
            if len(tensor.shape) == 2 == len(shape := self.sources[key].shape) and shape[0] == tensor.shape[0]:
                available = self._source_hashes(key, True, FLOAT_TYPES[tensor.kind])
                if (columns := _locate(_row_hashes(tensor.rows().T.split(1024)), available)) is not None:
                    yield FileTensor(name, tensor.shape, key, columns=columns)

    def _find_joined(self, name: str, keys: Iterable[str]) -> Iterator[FileTensor]:
        """Finds a tensor that holds several whole matrices one after another, each with its rows in any order."""
        tensor, pieces = self.tensors[name], list[FileTensor]()
        fitting = [key for key in keys if self.sources[key].shape[1:] == tensor.shape[-1:]] if tensor.shape[1:] else []
        available = {key: self._source_hashes(key, False, FLOAT_TYPES[tensor.kind]) for key in fitting}
        wanted = self._file_hashes(name)
        while len(wanted):
            for key, own in available.items():
                if (
                    len(own) <= len(wanted)
                    and wanted[0] in own
                    and (rows := _locate(wanted[: len(own)], own)) is not None
                ):
                    pieces.append(FileTensor(name, self.sources[key].shape, key, rows=rows))
                    wanted = wanted[len(available.pop(key)) :]
                    break
            else:
                return
        if pieces[1:]:
            yield FileTensor(name, tensor.shape, pieces=tuple(pieces))

    def _find_rearranged(self, name: str, keys: Iterable[str]) -> Iterator[FileTensor]:
        """Finds the weights of which the tensor holds values in any order, or all values times one number."""
        tensor, dtype = self.tensors[name], FLOAT_TYPES[self.tensors[name].kind]
        for key in keys:
            if prod(self.sources[key].shape) >= prod(tensor.shape):
                source, own = self.sources[key].load().flatten(), tensor.rows().flatten()
                if _is_multiple(own, source, dtype) or any(
                    _is_among(own, change(source).to(dtype)) for change in TRANSFORMS
                ):
                    yield FileTensor(name, tensor.shape, key, compute=lambda _: tensor.rows())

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


def _text_weights(float_weights: FloatWeights) -> dict[str, Stored]:
    """All tensors but those of a tower for images or sound, which llama.cpp keeps in another file."""
    model: Any = float_weights.model
    used = {module for user in text_modules(model, with_head=True) for module in user.modules()}
    towers = [] if language_model_of(model) is model.base_model else model.base_model.children()
    others = {module for tower in towers for module in tower.modules()} - used - {language_model_of(model)}
    paths = {path for path, module in model.named_modules() if module in others}
    return {key: stored for key, stored in float_weights.tensors.items() if key.rpartition(".")[0] not in paths}


def _namesakes(float_weights: FloatWeights, sources: Container[str], architecture: str) -> dict[str, list[str]]:
    """For each name in a file, the source's weights that the `gguf` package would give that name."""
    known = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    if known.get(architecture) not in gguf.MODEL_TENSORS:
        return {}
    layer_count = 1 + max(_layer(names[0]) or 0 for names in float_weights.groups)
    names_in_file = gguf.get_tensor_name_map(known[architecture], layer_count)
    prefix = getattr(float_weights.model, "base_model_prefix", "")
    namesakes: dict[str, list[str]] = defaultdict(list)
    for names in (names for names in float_weights.groups if names[0] in sources):
        known_as = (spelling for name in names for spelling in spellings(name, prefix))
        for name in {names_in_file.get_name(spelling, (".weight", ".bias")) for spelling in known_as}:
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


def _is_among(values: Tensor, source: Tensor) -> bool:
    """Whether the source has each of the values at least as often as they do."""
    own, available = values.sort().values, source.float().sort().values
    repeats = torch.arange(len(own)) - torch.searchsorted(own, own)
    places = torch.searchsorted(available, own) + repeats
    return bool(places[-1] < len(available)) and torch.equal(available[places.clamp(max=len(available) - 1)], own)


def _is_multiple(values: Tensor, source: Tensor, dtype: torch.dtype) -> bool:
    """Whether the values are the source's times a number well away from one, up to their rounding."""
    if len(values) != len(source) or len(source.unique()) < 16:  # any two short or constant vectors may be so
        return False
    factor = float(values.norm() / source.float().norm())
    precision = max(torch.finfo(dtype).eps, torch.finfo(source.dtype).eps, 1e-5)
    return abs(factor - 1) > 0.05 and torch.allclose(values, factor * source.float(), rtol=2 * precision, atol=1e-6)
