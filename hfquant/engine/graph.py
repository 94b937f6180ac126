"""Collects a model's ops. A family calls these methods in the order of the model's own `forward`."""

from ctypes import Structure, pointer
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hfquant.engine import ops
from hfquant.engine.activations import ACTIVATIONS
from hfquant.engine.errors import UnsupportedError
from hfquant.engine.nodes import Input, Node, Value
from hfquant.engine.weights import ALL_ROWS, in_place, matrix_of
from hfquant.formats.base import ceil_div
from hfquant.kernels.cpu.matrix import ROTATED, STATIC, CMatrix

UNLIMITED = 1 << 40  # an attention span, in positions, that no sequence reaches


class KVShape(NamedTuple):
    """How a layer's keys and values are kept. A causal `window` counts the query itself."""

    kv_heads: int
    head_dim: int
    bits: int = 32  # floats, or integers of 16 or 8 bits
    window: int | None = None

    @property
    def width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def words(self) -> int:
        """The 32-bit words that one head of a key or a value takes: its padded numbers, and integers' step."""
        return (self.bits < 32) + ceil_div(self.head_dim, ops.KEY_BLOCK) * ops.KEY_BLOCK * self.bits // 32


class KVCacheLayer(NamedTuple):
    """One layer of a KV cache, with the mask of its keys: all that attention reads besides the queries."""

    cache: Value
    mask: Value
    layer: int
    shape: KVShape

    def to_c(self) -> ops.KVCacheLayer:
        shape = self.shape
        return ops.KVCacheLayer(self.cache.slot, self.mask.slot, self.layer, shape.kv_heads, shape.head_dim, shape.bits)


class Graph:
    def __init__(self) -> None:
        self.values: list[Value] = []
        self.inputs: list[Input] = []
        self.nodes: list[Node] = []
        self.aliases: dict[Value, Value] = {}  # a value that lives in an input's memory, and that input
        self.tensors: list[Tensor] = []  # kept alive, because the ops point into them
        self.hidden_states: list[Value] = []  # what `output_hidden_states` returns, in order
        self._roundings: dict[tuple[Value | int, ...], Value] = {}

    # ---- Values ----

    def input(self, name: str, width: int = 1, dtype: torch.dtype = torch.int64) -> Value:
        """Returns the tensor of that name, which each call supplies. Its results have its batch and length."""
        if declared := next((known.value for known in self.inputs if known.name == name), None):
            return declared
        self.values.append(value := Value(len(self.values), len(self.inputs), width))
        self.inputs.append(Input(name, value, dtype))
        return value

    def new_value(self, like: Value, width: int | None = None, block: int = 1, spare: int = 0) -> Value:
        self.values.append(value := Value(len(self.values), like.extent, width or like.width, block, spare))
        return value

    def add(
        self,
        kind: str,
        arguments: Structure,
        y: Value,
        *reads: Value | None,
        may_overwrite: Value | None = None,
        also_writes: tuple[Value, ...] = (),
    ) -> Value:
        same_shape = may_overwrite and (may_overwrite.extent, may_overwrite.width) == (y.extent, y.width)
        operands = tuple(filter(None, reads))
        self.nodes.append(Node(kind, arguments, operands, y, may_overwrite if same_shape else None, also_writes))
        return y

    def record(self, x: Value) -> Value:
        """Makes x the next of the hidden states, and returns it."""
        self.hidden_states.append(x)
        return x

    def address(self, tensor: Tensor | None, count: int) -> int | None:
        """Returns the address of a float parameter of `count` values, and keeps the parameter alive."""
        if tensor is None:
            return None
        self.tensors.append(in_place(tensor, count))
        return tensor.data_ptr()

    # ---- Ops ----

    def lookup(self, embedding: nn.Module, ids: Value, addend: Value | None = None, gain: float = 1.0) -> Value:
        """Adds the op gain * embedding(ids) + addend. With an addend, one sequence of ids, or one id, is broadcast."""
        matrix = matrix_of(embedding)
        y = self.new_value(addend or ids, matrix.columns)
        _require_shape(y, addend)
        arguments = ops.Lookup(pointer(matrix), ids.slot, slot_of(addend), y.slot, gain)
        return self.add("lookup", arguments, y, ids, addend, may_overwrite=addend)

    def linear(
        self,
        x: Value,
        layer: nn.Module,
        rows: slice = ALL_ROWS,
        activation: str | None = None,
        residual: Value | None = None,
        factor: Value | None = None,
    ) -> Value:
        """Adds the op activation(layer(x)[..., rows] + residual) * factor."""
        return self.product(x, matrix_of(layer, rows), activation, residual, factor)

    def product(
        self,
        x: Value,
        matrix: CMatrix,
        activation: str | None = None,
        residual: Value | None = None,
        factor: Value | None = None,
    ) -> Value:
        if matrix.columns != x.width:
            raise UnsupportedError(f"a layer takes {matrix.columns} inputs, and is given {x.width}")
        y = self.new_value(x, matrix.rows)
        _require_shape(y, residual, factor)
        kind, rounded = "float_product", None
        if matrix.name in ROTATED:
            kind, rounded = "rotated_product", self._rounded(x, matrix)
        elif matrix.name == STATIC:
            kind, rounded = "static_product", self._rounded_statically(x, matrix)
        epilogue = ops.Epilogue(ACTIVATIONS.index(activation), slot_of(residual), slot_of(factor))
        arguments = ops.Product(pointer(matrix), None, x.slot, slot_of(rounded), y.slot, epilogue)
        if matrix.name == STATIC:
            arguments = ops.StaticProduct(arguments, ops.Sliding(grid=ops.NONE), outputs=y.slot).product
        spent = residual or factor
        return self.add(kind, arguments, y, x, rounded, residual, factor, may_overwrite=None if spent is x else spent)

    def _rounded(self, x: Value, matrix: CMatrix) -> Value:
        """Returns x quantized for a rotated matrix. Matrices in one basis, such as fused Q, K and V, share it."""
        key = (x, matrix.format, matrix.column_scale, matrix.offset)
        if key not in self._roundings:
            y = self.new_value(x, ceil_div(x.width, ops.GROUP) * ops.TOKEN_GROUP_WORDS, spare=ops.PANEL)
            self._roundings[key] = self.add("round_tokens", ops.Rounding(pointer(matrix), x.slot, y.slot), y, x)
        return self._roundings[key]

    def _rounded_statically(self, x: Value, matrix: CMatrix) -> Value:
        key = (x, matrix.input_gain, matrix.input_zero)
        if key not in self._roundings:
            y = self.new_value(x, matrix.taps * ceil_div(x.width // matrix.taps, 4) + 1)
            arguments = ops.StaticRounding(pointer(matrix), x.slot, y.slot, ops.TOKENS)
            self._roundings[key] = self.add("round_static", arguments, y, x)
        return self._roundings[key]

    def elementwise(
        self,
        x: Value,
        gain: float = 1.0,
        scale: Tensor | None = None,
        bias: Tensor | None = None,
        activation: str | None = None,
        residual: Value | None = None,
        factor: Value | None = None,
        learned_gain: Tensor | None = None,
    ) -> Value:
        """Adds activation(gain * x * scale + bias + residual) * factor. The last two broadcast over the batch.

        `learned_gain` is a tensor of one value, which multiplies `gain`.
        """
        y = self.new_value(x)
        if any(operand and operand.width != x.width for operand in (residual, factor)):
            raise UnsupportedError("two of its tensors differ in width")
        epilogue = ops.Epilogue(ACTIVATIONS.index(activation), slot_of(residual), slot_of(factor))
        addresses = self.address(scale, x.width), self.address(bias, x.width)
        arguments = ops.Elementwise(*addresses, x.slot, y.slot, epilogue, gain, self.address(learned_gain, 1))
        return self.add("elementwise", arguments, y, x, residual, factor, may_overwrite=x)

    def layer_norm(self, x: Value, norm: nn.LayerNorm, residual: Value | None = None) -> Value:
        """Adds the op norm(x) + residual."""
        (columns,) = norm.normalized_shape
        return self._norm(x, columns, norm.weight, norm.bias, norm.eps, residual, centers=True)

    def rms_norm(
        self, x: Value, weight: Tensor, epsilon: float, residual: Value | None = None, weight_offset: float = 0.0
    ) -> Value:
        """Adds an RMS norm over each `len(weight)` values: a token, or one head. Gemma's `weight_offset` is 1."""
        return self._norm(x, len(weight), weight, None, epsilon, residual, weight_offset=weight_offset)

    def unit_rms(self, x: Value, columns: int, epsilon: float) -> Value:
        """Adds an RMS norm that has no weight, over each `columns` values."""
        return self._norm(x, columns, None, None, epsilon, None)

    def _norm(
        self,
        x: Value,
        columns: int,
        weight: Tensor | None,
        bias: Tensor | None,
        epsilon: float,
        residual: Value | None,
        centers: bool = False,
        weight_offset: float = 0.0,
    ) -> Value:
        if x.width % columns:
            raise UnsupportedError(f"a norm of {columns} values is given {x.width}")
        y = self.new_value(x)
        _require_shape(y, residual)
        addresses = self.address(weight, columns), self.address(bias, columns)
        arguments = ops.Norm(*addresses, x.slot, slot_of(residual), y.slot, columns, centers, epsilon, weight_offset)
        return self.add("norm", arguments, y, x, residual, may_overwrite=x)

    def take_tokens(self, x: Value, count: Value, from_end: bool = False) -> Value:
        """Returns the first or last tokens of each sequence. The length of the input `count` says how many."""
        y = self.new_value(count, x.width)
        return self.add("take_tokens", ops.TakeTokens(x.slot, y.slot, from_end), y, x)

    def take_columns(self, x: Value, columns: int, first: int, count: int) -> Value:
        """Returns `count` values, from `first` on, of each run of `columns` values: a token, or one head."""
        if x.width % columns or first + count > columns:
            raise UnsupportedError(f"a tensor of {x.width} values does not divide into runs of {columns}")
        y = self.new_value(x, x.width // columns * count)
        return self.add("take_columns", ops.TakeColumns(x.slot, y.slot, columns, first, first + count), y, x)

    def angles(self, positions: Value, frequencies: Tensor, gain: float = 1.0, axes: Tensor | None = None) -> Value:
        """Returns the cosines and sines of positions * frequencies, times `gain`, for `rope`.

        If a token has a position on each of several axes, `axes` is int64, and says which one each frequency takes.
        """
        y = self.new_value(positions, 2 * len(frequencies))
        arguments = ops.Angles(self.address(frequencies, len(frequencies)), positions.slot, y.slot, gain)
        if axes is not None:
            self.tensors.append(axes)
            arguments.axes = axes.data_ptr()
        return self.add("angles", arguments, y, positions)

    def rope(self, x: Value, angles: Value, head_dim: int) -> Value:
        """Applies rotary embeddings to each head of x. `angles` broadcasts over the batch."""
        if x.width % head_dim or angles.width > head_dim:
            raise UnsupportedError("its rotary embedding does not fit its heads")
        y = self.new_value(x)
        return self.add("rope", ops.Rope(x.slot, angles.slot, y.slot, head_dim), y, x, angles, may_overwrite=x)

    def store_kv(self, keys: Value, values: Value, mask: Value, head_dim: int, bits: int = 32) -> KVCacheLayer:
        """Keeps keys and values for this call only. `mask` is an input of [batch, keys]."""
        shape = KVShape(keys.width // head_dim, head_dim, bits)
        buffer = self.new_value(keys, 2 * shape.kv_heads * shape.words, block=ops.KEY_BLOCK)
        return self._store_kv(keys, values, KVCacheLayer(buffer, mask, 0, shape))

    def append_kv(self, keys: Value, values: Value, kv: KVCacheLayer) -> KVCacheLayer:
        """Appends keys and values to a layer of a cache that is an input. Its mask counts all the keys so far."""
        appended = kv._replace(cache=self.new_value(kv.cache))  # a value of its own, for attention to wait for
        self.aliases[appended.cache] = kv.cache
        return self._store_kv(keys, values, appended)

    def _store_kv(self, keys: Value, values: Value, kv: KVCacheLayer) -> KVCacheLayer:
        if not keys.width == values.width == kv.shape.width:
            raise UnsupportedError("its keys do not fit its heads")
        self.add("store_kv", ops.StoreKV(kv.to_c(), keys.slot, values.slot), kv.cache, keys, values)
        return kv

    def attention(
        self,
        queries: Value,
        kv: KVCacheLayer,
        scale: float,
        *,
        before: int = UNLIMITED,
        after: int = UNLIMITED,
        bias: Value | None = None,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
        eager: bool = False,
    ) -> Value:
        """Adds attention to the unmasked keys from `before` positions back to `after` ahead. `after=0` is causal.

        `bias` is a float input of [heads, 2 * keys - 1], by relative position. `eager` says which of transformers'
        implementations to follow for a query that sees no key: eager averages the values, and sdpa gives zeros.
        `sinks` is each head's score for one more key, whose value is zero.
        """
        if queries.width % kv.shape.width or not scale > 0:
            raise UnsupportedError("its queries do not fit its keys")
        y = self.new_value(queries)
        operands = self.address(sinks, queries.width // kv.shape.head_dim), queries.slot, y.slot, slot_of(bias)
        arguments = ops.Attention(kv.to_c(), *operands, before, after, eager, scale, softcap)
        return self.add("attention", arguments, y, queries, kv.cache, bias)


def slot_of(value: Value | None) -> int:
    return ops.NONE if value is None else value.slot


def _require_shape(y: Value, *operands: Value | None) -> None:
    if any(operand and (operand.extent, operand.width) != (y.extent, y.width) for operand in operands):
        raise UnsupportedError("two of its tensors differ in shape")
