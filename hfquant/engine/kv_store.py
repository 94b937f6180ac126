"""The memory of a KV cache: the keys and values of several layers in one tensor, in the layout that ops.h gives."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfquant.engine.graph import Graph, KVCacheLayer, KVShape
from hfquant.engine.ops import KEY_BLOCK
from hfquant.engine.program import Program, Sizes
from hfquant.formats.base import ceil_div

SPARE_BLOCKS = 8
NUMBER_TYPES = {32: torch.float32, 16: torch.int16, 8: torch.int8}


class Span(NamedTuple):
    """What one layer holds of its store: the positions from `first` up to `length`."""

    first: int = 0
    length: int = 0
    rows: tuple[int, ...] | None = None  # each sequence's row in the store, while a reordering waits to be applied


class KVStore:
    """Holds the keys and values of `layers` layers of one shape, from the position `origin` on.

    `origin` moves up as tokens leave a sliding window. It is a multiple of KEY_BLOCK, so a key keeps its vector lane.
    """

    def __init__(self, shape: KVShape, layers: int, batch: int, span: Span) -> None:
        self.shape, self.batch = shape, batch
        self.origin, self.span = span.first // KEY_BLOCK * KEY_BLOCK, Span(span.first, span.first)
        self.data = self._blocks(layers, 0)  # [layers, keys or values, batch, kv_heads, blocks, a block's words]
        self.shared: np.ndarray | None = None  # [batch, batch]: the position up to which two rows are known to be equal
        self.reserve(span.length)
        self.span = span

    def reserve(self, length: int) -> Sizes:
        """Makes room up to the position `length`, and returns the store as an input for a program."""
        if self._block_count(length) > self.data.shape[4]:
            self._reallocate(length)
        return Sizes(self.batch, self.data.shape[4] * KEY_BLOCK, self.data)

    def settle(self, span: Span) -> None:
        """Brings the store to `span`: drops what lies outside it, and applies any reordering of the rows."""
        if self.shared is not None and span.length < self.span.length:
            np.minimum(self.shared, span.length, out=self.shared)
        self.span = Span(span.first, span.length)
        if span.rows is not None:
            self._reorder(span.rows)
        if self.data.shape[4] > 2 * (ceil_div(span.length - span.first, KEY_BLOCK) + SPARE_BLOCKS):
            self._reallocate(span.length)

    def mark_equal(self, sources: Sequence[int]) -> None:
        """Records that the rows with the same entry in `sources` are equal, so that reordering them copies nothing."""
        self.shared = np.equal.outer(sources, sources) * self.span.length

    def read(self, layer: int, span: Span) -> tuple[Tensor, Tensor]:
        """Returns a layer's keys and values, decoded to float32 [batch, kv_heads, tokens, head_dim]."""
        blocks = self.data[layer, ..., : self._block_count(span.length), :]
        blocks = blocks if span.rows is None else blocks[:, list(span.rows)]
        steps, numbers = blocks[..., :KEY_BLOCK, None], blocks[..., KEY_BLOCK:].view(NUMBER_TYPES[self.shape.bits])
        if self.shape.bits == 32:
            steps, numbers = torch.ones_like(steps), blocks
        by_token = numbers[0].unflatten(3, (-1, KEY_BLOCK)).mT, numbers[1].unflatten(3, (KEY_BLOCK, -1))
        tokens = slice(span.first - self.origin, span.length - self.origin)
        keys, values = (
            (x[..., : self.shape.head_dim] * step).flatten(2, 3)[:, :, tokens].contiguous()
            for x, step in zip(by_token, steps, strict=True)
        )
        return keys, values

    def write(self, layers: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Stores each layer's keys and values, as `read` returns them. Positions before those given become zeros."""
        graph, count = Graph(), self.span.length - self.origin
        kv = KVCacheLayer(graph.input("store", dtype=torch.float32), graph.input("mask"), 0, self.shape)
        new_keys, new_values = (graph.input(name, self.shape.width, torch.float32) for name in ("keys", "values"))
        graph.append_kv(new_keys, new_values, kv)
        program = Program(graph, {})
        for data, pair in zip(self.data, layers, strict=True):
            keys, values = (
                torch.nn.functional.pad(x.transpose(1, 2).flatten(2), (0, 0, count - x.shape[2], 0)) for x in pair
            )
            store = Sizes(self.batch, self.data.shape[4] * KEY_BLOCK, data)
            program(keys=keys, values=values, mask=Sizes(self.batch, count), store=store)

    def _reorder(self, rows: tuple[int, ...]) -> None:
        """Gives each row the contents of `rows[row]`. Beams share most of their past, and only the rest is copied."""
        shared = np.zeros((self.batch, self.batch), np.int64) if self.shared is None else self.shared
        np.fill_diagonal(shared, self.span.length)
        starts = shared[range(self.batch), rows]
        if moved := np.flatnonzero(starts < self.span.length).tolist():
            first = max(0, int(starts.min()) - self.origin) // KEY_BLOCK
            tail = self.data[..., first : self._block_count(self.span.length), :]
            tail[:, :, moved] = tail[:, :, [rows[row] for row in moved]]
        self.shared = shared[np.ix_(rows, rows)]

    def _reallocate(self, length: int) -> None:
        """Moves the tokens that are still needed to a new tensor, which has room beyond the position `length`."""
        dropped, used = (self.span.first - self.origin) // KEY_BLOCK, self._block_count(self.span.length)
        kept = self.data[..., dropped:used, :]
        data = self._blocks(len(kept), self._block_count(length) - dropped + max(SPARE_BLOCKS, (used - dropped) // 2))
        data[..., : kept.shape[4], :] = kept
        self.data, self.origin = data, self.origin + dropped * KEY_BLOCK

    def _block_count(self, length: int) -> int:
        return ceil_div(length - self.origin, KEY_BLOCK)

    def _blocks(self, layers: int, count: int) -> Tensor:
        shape = layers, 2, self.batch, self.shape.kv_heads, count, KEY_BLOCK * self.shape.words
        with torch.inference_mode(False):  # so that it can be reordered in and out of that mode
            return torch.empty(shape, dtype=torch.float32, device="cpu")
