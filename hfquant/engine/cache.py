"""The engine's KV cache, `KVCache`, which lives inside transformers' ordinary `DynamicCache`.

The engine keeps the keys and values of all layers in one tensor, in the layout that ops.h describes, and appends in
place. While it does, each layer of the DynamicCache is *held*: the layer knows its length, and has no tensors of its
own. When other code touches a held layer's keys or values, the layer copies them out and is ordinary again. The engine
copies them back in at its next call. So cropping, reordering, copying and the plain layers all work unchanged.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from hfquant.engine.errors import UnsupportedError
from hfquant.engine.ops import KEY_BLOCK
from hfquant.engine.program import Sizes
from hfquant.formats.base import ceil_div
from hfquant.kernels.cpu.native import is_plain

SPARE_BLOCKS = 8
_RELEASING = threading.Lock()  # several requests may copy one prompt's cache at the same time


class KVCache:
    """Holds every layer's keys and values for the first `length` tokens. `windows` has each layer's sliding window."""

    def __init__(self, windows: Sequence[int | None], batch: int, kv_heads: int, head_dim: int) -> None:
        self.windows, self.batch, self.kv_heads, self.head_dim = self.geometry = windows, batch, kv_heads, head_dim
        self.length = 0
        padded_dim = ceil_div(head_dim, KEY_BLOCK) * KEY_BLOCK
        # [layers, keys or values, batch, kv_heads, blocks, KEY_BLOCK * padded_dim]
        shape = len(windows), 2, batch, kv_heads, 0, KEY_BLOCK * padded_dim
        self.data = torch.empty(shape, dtype=torch.float32, device="cpu")
        self.sizes = Sizes(batch, 0, self.data)

    def reserve(self, length: int) -> Sizes:
        """Grows the cache to hold at least `length` tokens, and returns it as an input for a program."""
        if length > self.sizes.length:
            needed, used = ceil_div(length, KEY_BLOCK), ceil_div(self.length, KEY_BLOCK)
            blocks = needed + max(SPARE_BLOCKS, used // 2)
            with torch.inference_mode(False):
                grown = torch.empty(*self.data.shape[:4], blocks, self.data.shape[5], dtype=torch.float32, device="cpu")
            grown[..., :used, :] = self.data[..., :used, :]
            self.data, self.sizes = grown, Sizes(self.batch, blocks * KEY_BLOCK, grown)
        return self.sizes

    def read(self, layer: int, first: int) -> tuple[Tensor, Tensor]:
        """Returns copies of a layer's keys and values from position `first`, as [batch, kv_heads, tokens, head_dim]."""
        keys, values = self._blocks(layer)
        keys, values = (x.flatten(2, 3)[:, :, first : self.length, : self.head_dim] for x in (keys, values))
        return keys.clone(memory_format=torch.contiguous_format), values.clone(memory_format=torch.contiguous_format)

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Stores a layer's last tokens before `length`. Earlier ones, which a sliding window dropped, become zeros."""
        for blocks, x in zip(self._blocks(layer), (keys, values), strict=True):
            margins = (0, blocks.shape[4] - self.head_dim, self.length - x.shape[2], -self.length % KEY_BLOCK)
            blocks.copy_(torch.nn.functional.pad(x, margins).unflatten(2, (-1, KEY_BLOCK)))

    def _blocks(self, layer: int) -> tuple[Tensor, Tensor]:
        """Returns views of a layer's keys and values, as [batch, kv_heads, blocks in use, KEY_BLOCK, padded_dim]."""
        keys, values = self.data[layer, ..., : ceil_div(self.length, KEY_BLOCK), :]
        return keys.unflatten(3, (-1, KEY_BLOCK)).mT, values.unflatten(3, (KEY_BLOCK, -1))


def release(layer: Any) -> Any:
    """Makes a held layer an ordinary one, with a copy of its keys and values. Returns the layer."""
    with _RELEASING:
        if isinstance(layer, _Held):
            state: dict[str, Any] = layer.__dict__
            kv_cache, first = layer.kv_cache, layer.first
            if "sliding_window" in state:
                state["cumulative_length"] = kv_cache.length
                first = first if state.get("record_past") else max(first, kv_cache.length - state["sliding_window"] + 1)
            state["keys"], state["values"] = kv_cache.read(layer.index, first)
            held_names, layer.__class__ = layer.held_names, layer.ordinary_class
            for name in held_names:
                del state[name]
    return layer


def _after_release(name: str) -> property:
    return property(lambda layer: getattr(release(layer), name), lambda layer, x: setattr(release(layer), name, x))


class _Held(DynamicLayer):
    """The base of a DynamicCache layer whose keys and values are in the engine's KVCache."""

    ordinary_class: type
    held_names: tuple[str, ...] = ("kv_cache", "index", "first")
    kv_cache: KVCache
    index: int
    first: int  # the earliest position whose keys the KVCache has

    keys, values = _after_release("keys"), _after_release("values")

    def get_seq_length(self) -> int:
        kv_cache = vars(self).get("kv_cache")  # which another thread may have just released
        return self.get_seq_length() if kv_cache is None else kv_cache.length

    def __reduce_ex__(self, protocol: Any) -> Any:
        return release(self).__reduce_ex__(protocol)


class HeldLayer(_Held):
    ordinary_class = DynamicLayer


class HeldSlidingWindowLayer(_Held, DynamicSlidingWindowLayer):
    ordinary_class = DynamicSlidingWindowLayer
    cumulative_length = _after_release("cumulative_length")


HELD = {DynamicLayer: HeldLayer, DynamicSlidingWindowLayer: HeldSlidingWindowLayer}


def open_kv_cache(cache: Any, windows: Sequence[int | None], batch: int, kv_heads: int, head_dim: int) -> KVCache:
    """Returns the KVCache that holds a DynamicCache's contents, or a new copy of them. `commit` links the two."""
    if type(cache) is not DynamicCache or cache.offloading or "update" in vars(cache):
        raise UnsupportedError(f"its cache is a {type(cache).__name__}, and not a plain DynamicCache")
    layers = cache.layers
    kv_cache = getattr(layers[0], "kv_cache", None) if layers else None
    if kv_cache is not None and kv_cache.geometry == (windows, batch, kv_heads, head_dim):
        held = [layer.index for layer in layers if getattr(layer, "kv_cache", None) is kv_cache]
        if len(held) == len(layers) and held == list(range(len(windows))):
            return kv_cache
    return _fill_from(cache, windows, KVCache(windows, batch, kv_heads, head_dim))


def _fill_from(cache: DynamicCache, windows: Sequence[int | None], kv_cache: KVCache) -> KVCache:
    layers = list(map(release, cache.layers))
    if not layers and cache.layer_class_to_replicate is DynamicLayer:
        return kv_cache
    if len(layers) != len(windows) or not all(type(layer) in HELD for layer in layers):
        raise UnsupportedError("its cache has layers of another kind")
    if any(getattr(layer, "sliding_window", window) != window for layer, window in zip(layers, windows, strict=True)):
        raise UnsupportedError("its cache has another sliding window than the model")
    if len(lengths := {layer.get_seq_length() for layer in layers}) > 1:
        raise UnsupportedError("the layers of its cache differ in length")
    kv_cache.reserve(length := lengths.pop())
    kv_cache.length = length
    for index, (layer, window) in enumerate(zip(layers, windows, strict=True) if length else ()):
        needed = min(length, window - 1) if window and layer.is_sliding else length
        for x in (layer.keys, layer.values):
            fits = is_plain(x) and x.ndim == 4 and x.shape[:2] == (kv_cache.batch, kv_cache.kv_heads)
            if not (fits and x.shape[3] == kv_cache.head_dim and needed <= x.shape[2] <= length) or x.requires_grad:
                raise UnsupportedError("its cache holds tensors of another shape or kind")
        kv_cache.write(index, layer.keys, layer.values)
    return kv_cache


def commit(cache: DynamicCache, kv_cache: KVCache, length: int) -> None:
    """Records that a program has filled `kv_cache` up to `length`, and makes the layers of `cache` held ones."""
    past, kv_cache.length = kv_cache.length, length
    cache.layers += [DynamicLayer() for _ in range(len(kv_cache.windows) - len(cache.layers))]
    if isinstance(cache.layers[0], _Held):
        return
    for index, layer in enumerate(cache.layers):
        state = vars(layer)
        keys, _ = state.pop("keys"), state.pop("values")
        state.update(kv_cache=kv_cache, index=index, first=past - keys.shape[2] if past else 0)
        state.update(is_initialized=True, device=kv_cache.data.device, dtype=kv_cache.data.dtype)
        layer.__class__ = HELD[type(layer)]
