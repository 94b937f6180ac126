"""Where each of a model's tensors goes in MLX's files, and how its layout differs there.

The files hold what mlx-lm's and mlx-vlm's own converters write, which their `sanitize` methods leave as it is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hfquant.architectures import language_model_of
from hfquant.architectures.base import Role
from hfquant.checkpoint.reader import Stored
from hfquant.formats import Matrix
from hfquant.layers.experts import has_standard_experts
from hfquant.layers.find import classify
from hfquant.loader.float_weights import FloatWeights
from hfquant.targets.mlx import tensors
from hfquant.targets.mlx.config import Port

OFFSET_NORMS: tuple[Role, ...] = ("attention_norm", "mlp_norm", "query_norm", "key_norm")


@dataclass(frozen=True)
class Place:
    keys: tuple[str, ...]  # two for the experts' gate and up, which are halves of the axis after the experts'
    copy: str | None = None  # a second name: of a tied head, if MLX's model has a head of its own
    is_interleaved: bool = False  # whether the halves take turns
    last_axis: int = -1  # the model's axis that comes last in MLX: the inputs, of a matrix or a convolution
    offset: float = 0.0  # added to the values

    @property
    def layers(self) -> list[str]:
        return [key.removesuffix(".weight") for key in (*self.keys, *filter(None, [self.copy]))]

    def plain(self, stored: Stored) -> dict[str, Stored]:
        """Returns the file's tensors for one that stays float."""

        def piece(number: int, x: Tensor) -> Tensor:
            x = x.movedim(self.last_axis, -1) if self.last_axis != -1 else x
            return self._pieces(x + self.offset if self.offset else x)[number]

        keys = (*self.keys, *filter(None, [self.copy]))
        return {key: self._lazily(partial(piece, number), [stored]) for number, key in enumerate(keys)}

    def packed(self, matrix: Matrix, experts: tuple[int, ...]) -> dict[str, Tensor]:
        """Returns the file's tensors for a quantized one. `experts` is the shape of its leading axes, if it has any."""
        return {
            f"{layer}.{ending}": piece
            for ending, tensor in tensors.pack(matrix).items()
            for layer, piece in zip(self.layers, self._pieces(tensor.unflatten(0, (*experts, -1))), strict=True)
        }

    def read(self, files: dict[str, Stored], shape: tuple[int, ...]) -> Stored | None:
        """Returns the model's tensor of this shape, or None if the files lack it."""
        is_quantized = f"{self.layers[0]}.scales" in files
        layers = self.layers[: len(self.keys)]
        keys = [f"{layer}.{ending}" for layer in layers for ending in tensors.ENDINGS] if is_quantized else self.keys

        def join(*found: Tensor) -> Tensor:
            if is_quantized:
                found = tuple(tensors.decode(shape[self.last_axis], *found[i : i + 3]) for i in range(0, len(found), 3))
            x = torch.stack(found, 2 if self.is_interleaved else 1).flatten(1, 2) if found[1:] else found[0]
            x = x.movedim(-1, self.last_axis) if self.last_axis != -1 else x
            return x.float() - self.offset if self.offset else x

        return self._lazily(join, [files[key] for key in keys]) if all(key in files for key in keys) else None

    def _pieces(self, x: Tensor) -> tuple[Tensor, ...]:
        if not self.keys[1:]:
            return (x, x) if self.copy else (x,)
        return (x[:, ::2], x[:, 1::2]) if self.is_interleaved else x.chunk(2, 1)

    def _lazily(self, function: Callable[..., Tensor], inputs: list[Stored]) -> Stored:
        result = function(*(stored.on_meta() for stored in inputs))
        is_transposed = result.ndim == 2 and self.last_axis != -1

        def read(rows: slice) -> Tensor:
            if is_transposed:
                return function(*(stored.load() for stored in inputs))[rows]
            return function(*(stored.read(rows) for stored in inputs))

        return Stored(tuple(result.shape), result.dtype, read)


def places_of(weights: FloatWeights, port: Port) -> dict[str, Place]:
    """Returns a place for each of the model's tensors. MLX would refuse any others, such as a draft model's."""
    model: PreTrainedModel = weights.model
    paths, trunk = {module: path for path, module in model.named_modules()}, language_model_of(model)
    head, base = f"{paths[model.get_output_embeddings()]}.", f"{paths[model.base_model]}."
    prefixes = {f"{paths[trunk]}.": f"{port.trunk}.", head: f"{port.head}."}
    prefixes |= {f"{base}{own}.": f"{theirs}." for own, theirs in port.tower_paths.items()}

    def key_of(name: str) -> str:
        prefix = max((prefix for prefix in prefixes if name.startswith(prefix)), key=len, default=None)
        key = prefixes[prefix] + name.removeprefix(prefix) if prefix else name.removeprefix(base)
        for own, theirs in port.language.paths.items():
            key = key.replace(f".{own}.", f".{theirs}.")
        return key

    offset_norms = []
    if port.language.adds_norm_offset:
        blocks = trunk.get_submodule(port.family.blocks)
        offset_norms = [norm for block in blocks for norm in port.family.modules(block, *OFFSET_NORMS)]
        offset_norms.append(port.family.outer(trunk, "final_norm"))
    places = {}
    for name, *tied in weights.groups:
        layer, _, attribute = name.rpartition(".")
        module, key = model.get_submodule(layer), key_of(name)
        found = classify(module, attribute, getattr(module, attribute))
        last_axis = -2 if not isinstance(found, str) and found[1] == "in_out" else -1
        if has_standard_experts(module):
            stem, ending = key.rpartition(".")[0], "bias" if attribute.endswith("_bias") else "weight"
            projections = ("gate_proj", "up_proj") if attribute.startswith("gate_up") else ("down_proj",)
            keys = tuple(f"{stem}.{projection}.{ending}" for projection in projections)
            places[name] = Place(keys, is_interleaved=not module.is_concatenated, last_axis=last_axis)
        elif attribute == "weight" and isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            places[name] = Place((key,), last_axis=1)
        else:
            copy = next((key_of(other) for other in tied if port.needs_head and other.startswith(head)), None)
            offset = port.family.norm_offset if module in offset_norms else 0.0
            places[name] = Place((key,), copy, last_axis=last_axis, offset=offset)
    return places
