"""The engine's KV cache, which lives inside transformers' ordinary `DynamicCache`.

The engine appends to a `KVStore` in place. While it does, each layer of the DynamicCache is *held*: it knows its span
of the store, and has no tensors of its own. Cropping and reordering only change that span. When other code touches a
held layer's keys or values, the layer decodes them and is ordinary again, and the engine stores them anew at its next
call. So copying, editing and the plain layers all work unchanged.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from hfquant.engine.errors import UnsupportedError
from hfquant.engine.graph import Graph, KVCacheLayer, KVShape
from hfquant.engine.kv_store import KVStore, Span
from hfquant.engine.nodes import Value
from hfquant.engine.program import Sizes
from hfquant.kernels.cpu.native import is_plain

PLAIN_CACHE = "Pass a plain DynamicCache, or leave out generate's cache_implementation"
_RELEASING = threading.Lock()  # several requests may copy one prompt's cache at the same time


class CacheLayout:
    """A graph's KV cache. Its layers of each shape share a store, which is an input of the graph with its own mask."""

    def __init__(self, graph: Graph, name: str) -> None:
        self.graph, self.name = graph, name
        self.layers: dict[KVShape, list[int]] = {}  # by shape, their indices in the DynamicCache
        self.inputs: dict[KVShape, tuple[Value, Value]] = {}  # by shape, the store and its mask

    def add_layer(self, index: int, shape: KVShape) -> KVCacheLayer:
        if shape not in self.layers:
            name, self.layers[shape] = f"{self.name} {len(self.layers)}", []
            self.inputs[shape] = self.graph.input(name, dtype=torch.float32), self.graph.input(f"{name} mask")
        self.layers[shape].append(index)
        return KVCacheLayer(*self.inputs[shape], len(self.layers[shape]) - 1, shape)


class KVCache:
    """The stores of a DynamicCache, opened for one call. Without a cache, they last only for that call."""

    def __init__(self, cache: Any, layout: CacheLayout, batch: int) -> None:
        cache = DynamicCache() if cache is None else cache
        if type(cache) is not DynamicCache:
            raise UnsupportedError(f"its cache is a {type(cache).__name__}. {PLAIN_CACHE}")
        if cache.offloading or "update" in vars(cache):
            raise UnsupportedError(f"its cache is {'offloaded' if cache.offloading else 'patched'}. {PLAIN_CACHE}")
        self.cache, self.name, layers = cache, layout.name, cache.layers
        count = 1 + max((indices[-1] for indices in layout.layers.values()), default=-1)
        if not layers and cache.layer_class_to_replicate is DynamicLayer:
            layers = [DynamicLayer() for _ in range(count)]
        if len(layers) < count:
            raise UnsupportedError("its cache has fewer layers than the model. Pass DynamicCache(config=model.config)")
        self.layers, self.stores = layers, {}
        for shape, indices in layout.layers.items():
            own = [layers[index] for index in indices]
            self.stores[_held_store(own, shape, batch) or _filled_store(own, shape, batch)] = own
        if len(lengths := {store.span.length for store in self.stores}) > 1:
            raise UnsupportedError("the layers of its cache differ in length")
        self.length = lengths.pop() if lengths else 0

    def inputs(self, length: int, mask: Tensor | Sizes) -> dict[str, Tensor | Sizes]:
        """Returns the layout's inputs for a call that ends at `length`. The ops count keys from each store's origin."""
        inputs: dict[str, Tensor | Sizes] = {}
        for number, store in enumerate(self.stores):
            inputs[f"{self.name} {number}"] = store.reserve(length)
            inputs[f"{self.name} {number} mask"] = (
                Sizes(store.batch, length - store.origin) if isinstance(mask, Sizes) else mask[:, store.origin :]
            )
        return inputs

    def commit(self, length: int) -> None:
        """Records that a program has filled the stores up to `length`, and makes the cache's layers held ones."""
        if not self.cache.layers:
            self.cache.layers += self.layers
        for store, layers in self.stores.items():
            first, window = store.span.first, store.shape.window
            if window and all(layer.is_sliding and not layer.record_past for layer in layers):
                first = max(0, length - window + 1)
            store.settle(Span(first, length))
            for index, layer in enumerate(layers):
                if not isinstance(layer, HeldLayer):
                    _hold(layer, store, index)
                layer.span = store.span


def _held_store(layers: Sequence[Any], shape: KVShape, batch: int) -> KVStore | None:
    """Returns the store that holds just these layers, all with one span, or None if there is no such store."""
    states: list[Any] = list(map(vars, layers))
    store, span = states[0].get("store"), states[0].get("span")
    if store is None or span is None or (store.shape, store.batch, len(store.data)) != (shape, batch, len(layers)):
        return None
    for index, state in enumerate(states):
        if state.get("store") is not store or state["index"] != index or state["span"] != span:
            return None
    if span.first > _first_needed(span.length, shape.window):
        return None
    if span is not store.span:
        store.settle(span)
        for state in states:
            state["span"] = store.span
    return store


def _filled_store(layers: Sequence[Any], shape: KVShape, batch: int) -> KVStore:
    """Returns a new store with the contents of these layers, which are then ordinary ones."""
    if not all(type(release(layer)) in HELD for layer in layers):
        raise UnsupportedError("its cache has layers of another kind")
    if any(getattr(layer, "sliding_window", shape.window) != shape.window for layer in layers):
        raise UnsupportedError("its cache has another sliding window than the model")
    if len(lengths := {layer.get_seq_length() for layer in layers}) > 1:
        raise UnsupportedError("the layers of its cache differ in length")
    if not (length := lengths.pop()):
        return KVStore(shape, len(layers), batch, Span())
    tensors = [(layer.keys, layer.values) for layer in layers]
    tokens: Any = getattr(layers[0].keys, "shape", ())[2:3]
    for x in (x for pair in tensors for x in pair):
        if not is_plain(x) or x.shape != (batch, shape.kv_heads, *tokens, shape.head_dim) or x.requires_grad:
            raise UnsupportedError("its cache holds tensors of another shape or kind")
    if not 0 <= (first := length - tokens[0]) <= _first_needed(length, shape.window):
        raise UnsupportedError("its cache lacks keys that the model attends to")
    store = KVStore(shape, len(layers), batch, Span(first, length))
    store.write(tensors)
    return store


def _first_needed(length: int, window: int | None) -> int:
    """Returns the earliest position that a token after the first `length` attends to."""
    return max(0, length - window + 1) if window else 0


def _hold(layer: Any, store: KVStore, index: int) -> None:
    state = vars(layer)
    del state["keys"], state["values"]
    state.update(store=store, index=index, span=store.span)
    state.update(is_initialized=True, device=store.data.device, dtype=torch.float32)
    layer.__class__ = HELD[type(layer)]


def release(layer: Any) -> Any:
    """Makes a held layer an ordinary one, with a copy of its keys and values. Returns the layer."""
    with _RELEASING:
        if isinstance(layer, HeldLayer):
            state: Any = vars(layer)
            if layer.is_sliding:
                state["cumulative_length"] = layer.span.length
            state["keys"], state["values"] = layer.store.read(layer.index, layer.span)
            layer.__class__ = layer.ordinary_class
            del state["store"], state["index"], state["span"]
    return layer


def _after_release(name: str) -> property:
    return property(lambda layer: getattr(release(layer), name), lambda layer, x: setattr(release(layer), name, x))


class HeldLayer(DynamicLayer):
    """A DynamicCache layer whose keys and values are a span of layer `index` in a KVStore."""

    ordinary_class: Any = DynamicLayer
    store: KVStore
    index: int
    span: Span

    keys, values = _after_release("keys"), _after_release("values")

    def get_seq_length(self) -> int:
        span = vars(self).get("span")  # another thread may have just released the layer
        return self.get_seq_length() if span is None else span.length

    def reorder_cache(self, beam_idx: Any) -> None:
        rows, batch = beam_idx.tolist(), self.store.batch
        are_indices = beam_idx.shape == (batch,) and beam_idx.dtype in (torch.int32, torch.int64)
        if not are_indices or min(rows) < 0 or max(rows) >= batch:
            return release(self).reorder_cache(beam_idx)
        first, length, earlier = self.span
        self.span = Span(first, length, tuple(rows if earlier is None else (earlier[row] for row in rows)))
        return None

    def crop(self, tokens_to_remove: int) -> None:
        first, length, rows = self.span
        window = getattr(self, "sliding_window", None)
        has_forgotten = window and length >= window and not getattr(self, "record_past", False)
        if has_forgotten or not first - length < tokens_to_remove <= 0:  # which transformers mostly refuses
            return release(self).crop(tokens_to_remove)
        length += int(tokens_to_remove)
        self.span = Span(max(first, _first_needed(length, window)), length, rows)
        return None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return release(self).__reduce_ex__(protocol)


class HeldSlidingWindowLayer(HeldLayer, DynamicSlidingWindowLayer):
    ordinary_class = DynamicSlidingWindowLayer
    cumulative_length = _after_release("cumulative_length")


HELD = {DynamicLayer: HeldLayer, DynamicSlidingWindowLayer: HeldSlidingWindowLayer}
