"""What encoder-decoders share: a decoder that also attends to the encoder's states, and its two KV caches.

The encoder is a transformers model with a runner of its own, since `generate` calls it directly. The decoder has two
programs. One projects the encoder's states to every layer's keys and values, once. The other runs a step.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPastAndCrossAttentions, Seq2SeqLMOutput

from hfquant.engine.cache import HeldLayer, KVCache, commit, open_kv_cache
from hfquant.engine.errors import UnsupportedError
from hfquant.engine.graph import Graph, KVCacheLayer
from hfquant.engine.nodes import Value
from hfquant.engine.program import Program
from hfquant.engine.runner import PROBE_TOKENS, Runner, batch_and_length, key_mask

Head = Callable[[Graph, Value], Value]  # from the last hidden state to the logits


class CrossKVGraph(Graph):
    """Fills the cross-attention cache from the encoder's states."""

    def __init__(self, projections: Sequence[tuple[nn.Module, nn.Module]], width: int, head_dim: int) -> None:
        super().__init__()
        self.stored: Value | None = None
        states, cache = self.input("states", width, torch.float32), self.input("cache", dtype=torch.float32)
        mask = self.input("mask")
        for layer, (to_keys, to_values) in enumerate(projections):
            keys, values = self.linear(states, to_keys), self.linear(states, to_values)
            kv = self.store_kv(keys, values, mask, head_dim, cache, layer)
            self.stored, self.kv_heads = kv.cache, kv.kv_heads

    def add(self, kind: str, arguments: Any, y: Value, *reads: Value | None, **options: Any) -> Value:
        """Adds an op after the previous layer's, so that layers share buffers and do not all run in one stage."""
        return super().add(kind, arguments, y, *reads, self.stored, **options)


class StepGraph(Graph):
    """A graph whose inputs are a decoder step's ids and masks, and its self- and cross-attention KV caches."""

    def __init__(self, kv_heads: int, head_dim: int) -> None:
        super().__init__()
        self.kv_heads, self.head_dim = kv_heads, head_dim
        self.ids, self.mask, self.encoder_mask = map(self.input, ("input_ids", "attention_mask", "encoder_mask"))
        self.cache, self.cross_cache = (self.input(name, dtype=torch.float32) for name in ("cache", "cross_cache"))

    def self_attention(self, layer: int, queries: Value, keys: Value, values: Value, **options: Any) -> Value:
        if keys.width != self.kv_heads * self.head_dim:
            raise UnsupportedError("its layers differ in the shape of their keys")
        kv = self.store_kv(keys, values, self.mask, self.head_dim, self.cache, layer)
        return self.attention(queries, kv, after=0, **options)

    def cross_attention(self, layer: int, queries: Value, **options: Any) -> Value:
        kv = KVCacheLayer(self.cross_cache, self.encoder_mask, layer, self.kv_heads, self.head_dim)
        return self.attention(queries, kv, **options)


class CrossDecoder(Runner):
    """Runs a decoder with cross-attention, and any language `head`. Each family defines `body` and `__call__`."""

    def __init__(
        self, model: Any, projections: Sequence[tuple[nn.Module, nn.Module]], head_dim: int, head: Head | None
    ) -> None:
        """`projections` holds the key and value projections of each layer's cross-attention."""
        super().__init__(model)
        require_default_causality(self.config)
        self.stack, self.windows = model, [None] * len(projections)
        cross_kv = CrossKVGraph(projections, self.config.d_model, head_dim)
        self.cross_kv, self.kv_shape = Program(cross_kv, {}), (cross_kv.kv_heads, head_dim)
        x = self.body(graph := StepGraph(*self.kv_shape))
        self.program = Program(graph, {"y": head(graph, x) if head else x})

    @abstractmethod
    def body(self, graph: StepGraph) -> Value:
        """Adds the ops from `graph.ids` on, and returns the last hidden state."""

    def probe(self) -> dict[str, Any]:
        states = torch.randn(1, PROBE_TOKENS, self.config.d_model, generator=torch.Generator().manual_seed(0))
        ids = super().probe()["input_ids"][:, : getattr(self.config, "max_target_positions", None)]
        return {"input_ids": ids, "encoder_hidden_states": states}


class SharedByBeams(HeldLayer):
    """A held cross-attention layer that skips beam search's reordering.

    Beam search reorders the cache at every step, but only among the beams of one source, whose cross-attention keys and
    values are equal. Moving them would cost several times as much as the step.
    """

    held_names = (*HeldLayer.held_names, "sources")
    sources: Tensor  # [batch]: the index of the source that each row attends to

    @classmethod
    def mark(cls, cache: DynamicCache, states: Tensor) -> None:
        """Gives this class to the layers of a cache that was just filled from the encoder's `states`."""
        sources = torch.tensor([0, *(not torch.equal(a, b) for a, b in pairwise(states))]).cumsum(0)
        layers: list[Any] = [layer for layer in cache.layers if type(layer) is HeldLayer]
        for layer in layers:
            layer.__class__, layer.sources = cls, sources

    def reorder_cache(self, beam_idx: Any) -> None:
        if not torch.equal(self.sources.index_select(0, beam_idx.cpu()), self.sources):
            super().reorder_cache(beam_idx)


class Step:
    """One call of a decoder. The constructor checks the arguments, so that a refusal comes before the encoder runs."""

    def __init__(self, decoder: CrossDecoder, input_ids: Any, mask: Tensor | None, cache: Any, use_cache: Any) -> None:
        self.decoder, self.input_ids = decoder, input_ids
        self.batch, self.length = batch_and_length(input_ids)
        if not (decoder.config.use_cache if use_cache is None else use_cache):
            if cache is not None:
                raise UnsupportedError("it is given a cache, and use_cache is off")
        elif cache is None:
            if not decoder.config.is_encoder_decoder:
                raise UnsupportedError("this decoder is set up to run without an encoder")
            cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        self.cache = cache
        self.kv_cache, self.cross_kv_cache = self._open_kv_caches()
        self.past, self.end = self.kv_cache.length, self.kv_cache.length + self.length
        self.mask = key_mask(mask, self.batch, self.end)

    def _open_kv_caches(self) -> tuple[KVCache, KVCache]:
        cache, windows, shape = self.cache, self.decoder.windows, (self.batch, *self.decoder.kv_shape)
        if cache is None:
            return KVCache(windows, *shape), KVCache(windows, *shape)
        if type(cache) is not EncoderDecoderCache or cache.self_attention_cache is cache.cross_attention_cache:
            raise UnsupportedError(f"its cache is a {type(cache).__name__}, and not a plain EncoderDecoderCache")
        self.own_cache = _first_layers(cache.self_attention_cache, len(windows))
        self.cross_cache = _first_layers(cache.cross_attention_cache, len(windows))
        cross_kv_cache = open_kv_cache(self.cross_cache, windows, *shape)
        is_filled = cross_kv_cache.length > 0
        if any(bool(cache.is_updated.get(layer)) != is_filled for layer in range(len(windows))):
            raise UnsupportedError("its cache's is_updated does not say what the cache holds")
        return open_kv_cache(self.own_cache, windows, *shape), cross_kv_cache

    def run(self, states: Any, encoder_mask: Tensor | None = None, **inputs: Tensor) -> Tensor:
        """Returns the last hidden state or the logits. `inputs` are for the graph inputs that the family added."""
        if not isinstance(states, Tensor) or states.ndim != 3 or states.shape[0] != self.batch:
            raise UnsupportedError("it is not given the encoder's states for each sequence")
        sources, cross_kv_cache = states.shape[1], self.cross_kv_cache
        if cross_kv_cache.length not in (0, sources):
            raise UnsupportedError("its cache was filled from encoder states of another length")
        shown, cross_cache = key_mask(encoder_mask, self.batch, sources), cross_kv_cache.reserve(sources)
        is_first = not cross_kv_cache.length
        if is_first:
            self.decoder.cross_kv(states=states, mask=shown, cache=cross_cache)
        y = self.decoder.program(
            input_ids=self.input_ids,
            attention_mask=self.mask,
            encoder_mask=shown,
            cache=self.kv_cache.reserve(self.end),
            cross_cache=cross_cache,
            **inputs,
        )["y"]
        if self.cache is not None:
            commit(self.own_cache, self.kv_cache, self.end)
            commit(self.cross_cache, cross_kv_cache, sources)
            self.cache.is_updated.update(dict.fromkeys(range(len(self.decoder.windows)), True))
            if is_first and self.batch > 1:
                SharedByBeams.mark(self.cross_cache, states)
        return y

    def stack_output(self, y: Tensor) -> BaseModelOutputWithPastAndCrossAttentions:
        fields: dict[str, Any] = {"last_hidden_state": y, "cache": self.cache}
        return BaseModelOutputWithPastAndCrossAttentions(**fields)

    def language_output(self, logits: Tensor, encoded: BaseModelOutput) -> Seq2SeqLMOutput:
        fields: dict[str, Any] = {"logits": logits, "cache": self.cache}
        return Seq2SeqLMOutput(
            **fields,
            encoder_last_hidden_state=encoded.last_hidden_state,
            encoder_hidden_states=encoded.hidden_states,
            encoder_attentions=encoded.attentions,
        )


class ConditionalGeneration(Runner):
    """Runs an encoder-decoder with its language head. The encoder is called as a module, and has its own runner."""

    def __init__(self, model: Any, encoder: nn.Module, decoder: CrossDecoder) -> None:
        super().__init__(model)
        self.encoder, self.decoder, self.delegated = encoder, decoder, [encoder]

    def encoded(self, encoder_outputs: Any, **arguments: Any) -> BaseModelOutput:
        if encoder_outputs is None:
            if any(getattr(x, "requires_grad", False) for x in arguments.values()) and torch.is_grad_enabled():
                raise UnsupportedError("the encoder's input needs a gradient")
            encoder_outputs = self.encoder(**arguments)
        return (
            encoder_outputs if isinstance(encoder_outputs, BaseModelOutput) else BaseModelOutput(*encoder_outputs[:3])
        )

    def probe(self) -> dict[str, Any]:
        given = self.decoder.probe()
        return {"decoder_input_ids": given["input_ids"], "encoder_outputs": (given["encoder_hidden_states"],)}


def _first_layers(cache: Any, count: int) -> Any:
    """Returns the cache's first `count` layers. `generate` sizes T5's cache for the encoder, which may be deeper."""
    if type(cache) is DynamicCache and len(cache.layers) > count:
        cache = copy(cache)
        cache.layers = cache.layers[:count]
    return cache


def require_default_causality(config: Any) -> None:
    """Declines `config.is_causal`, which transformers also applies to the encoder and to cross-attention."""
    if getattr(config, "is_causal", None) is not None:
        raise UnsupportedError("config.is_causal is set")
