"""What encoder-decoders share: a decoder that also attends to the encoder's states, and its two KV caches.

The encoder is a transformers model with a runner of its own, since `generate` calls it directly. The decoder has two
programs. One projects the encoder's states to every layer's keys and values, once. The other runs a step.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPastAndCrossAttentions, Seq2SeqLMOutput

from hfquant.engine.cache import CacheLayout, KVCache
from hfquant.engine.errors import UnsupportedError
from hfquant.engine.graph import Graph, KVShape
from hfquant.engine.nodes import Value
from hfquant.engine.program import Program
from hfquant.engine.runner import PROBE_TOKENS, Runner, batch_and_length, key_mask

Head = Callable[[Graph, Value], Value]  # from the last hidden state to the logits


class CrossKVGraph(Graph):
    """Fills the cross-attention cache from the encoder's states."""

    def __init__(
        self, projections: Sequence[tuple[nn.Module, nn.Module]], width: int, head_dim: int, bits: int
    ) -> None:
        super().__init__()
        self.stored: Value | None = None
        states, cache = self.input("states", width, torch.float32), CacheLayout(self, "cross_cache")
        for layer, (to_keys, to_values) in enumerate(projections):
            keys, values = self.linear(states, to_keys), self.linear(states, to_values)
            shape = KVShape(keys.width // head_dim, head_dim, bits)
            self.stored = self.append_kv(keys, values, cache.add_layer(layer, shape)).cache
        self.shape, *others = cache.layers
        if others:
            raise UnsupportedError("its layers differ in the shape of their keys")

    def add(self, kind: str, arguments: Any, y: Value, *reads: Value | None, **options: Any) -> Value:
        """Adds an op after the previous layer's, so that layers share buffers and do not all run in one stage."""
        return super().add(kind, arguments, y, *reads, self.stored, **options)


class StepGraph(Graph):
    """A graph whose inputs are a decoder step's ids, and its self- and cross-attention KV caches with their masks."""

    def __init__(self, shape: KVShape) -> None:
        super().__init__()
        self.shape, self.ids = shape, self.input("input_ids")
        self.cache, self.cross_cache = CacheLayout(self, "cache"), CacheLayout(self, "cross_cache")

    def self_attention(self, layer: int, queries: Value, keys: Value, values: Value, **options: Any) -> Value:
        kv = self.append_kv(keys, values, self.cache.add_layer(layer, self.shape))
        return self.attention(queries, kv, after=0, **options)

    def cross_attention(self, layer: int, queries: Value, **options: Any) -> Value:
        return self.attention(queries, self.cross_cache.add_layer(layer, self.shape), **options)


class CrossDecoder(Runner):
    """Runs a decoder with cross-attention, and any language `head`. Each family defines `body` and `__call__`."""

    def __init__(
        self, model: Any, projections: Sequence[tuple[nn.Module, nn.Module]], head_dim: int, head: Head | None
    ) -> None:
        """`projections` holds the key and value projections of each layer's cross-attention."""
        super().__init__(model)
        require_default_causality(self.config)
        self.stack, self.depth = model, len(projections)
        cross_kv = CrossKVGraph(projections, self.config.d_model, head_dim, self.kv_bits)
        self.cross_kv, self.graph = Program(cross_kv, {}), StepGraph(cross_kv.shape)
        x = self.graph.record(self.body(self.graph))
        self.program = Program(self.graph, {"y": head(self.graph, x) if head else x})

    @abstractmethod
    def body(self, graph: StepGraph) -> Value:
        """Adds the ops from `graph.ids` on, records each layer's input, and returns the last hidden state."""

    def probe(self) -> dict[str, Any]:
        states = torch.randn(1, PROBE_TOKENS, self.config.d_model, generator=torch.Generator().manual_seed(0))
        ids = super().probe()["input_ids"][:, : getattr(self.config, "max_target_positions", None)]
        return {"input_ids": ids, "encoder_hidden_states": states}


class Step:
    """One call of a decoder. The constructor checks the arguments, so that a refusal comes before the encoder runs."""

    def __init__(self, decoder: CrossDecoder, input_ids: Any, mask: Tensor | None, cache: Any, use_cache: Any) -> None:
        self.decoder, self.input_ids = decoder, input_ids
        self.batch, self.length = batch_and_length(input_ids)
        if not (decoder.config.use_cache if use_cache is None else use_cache):
            if cache is not None:
                raise UnsupportedError("it is given a cache, and use_cache is off. Pass use_cache=True")
        elif cache is None:
            if not decoder.config.is_encoder_decoder:
                raise UnsupportedError("this decoder is set up to run without an encoder")
            cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        self.cache = cache
        self.kv_cache, self.cross_kv_cache = self._open_kv_caches()
        self.past, self.end = self.kv_cache.length, self.kv_cache.length + self.length
        self.mask = key_mask(mask, self.batch, self.end)

    def _open_kv_caches(self) -> tuple[KVCache, KVCache]:
        cache, graph = self.cache, self.decoder.graph
        if cache is None:
            return KVCache(None, graph.cache, self.batch), KVCache(None, graph.cross_cache, self.batch)
        if type(cache) is not EncoderDecoderCache or cache.self_attention_cache is cache.cross_attention_cache:
            raise UnsupportedError(f"its cache is a {type(cache).__name__}. Pass a plain EncoderDecoderCache")
        cross_kv_cache = KVCache(cache.cross_attention_cache, graph.cross_cache, self.batch)
        if any(bool(cache.is_updated.get(layer)) != bool(cross_kv_cache.length) for layer in range(self.decoder.depth)):
            raise UnsupportedError("its cache's is_updated does not say what the cache holds")
        return KVCache(cache.self_attention_cache, graph.cache, self.batch), cross_kv_cache

    def run(
        self, states: Any, output_hidden_states: Any, encoder_mask: Tensor | None = None, **inputs: Tensor
    ) -> dict[str, Any]:
        """Returns any `hidden_states`, and as `y` the last one or the logits. `inputs` are those the family added."""
        if not isinstance(states, Tensor) or states.ndim != 3 or states.shape[0] != self.batch:
            raise UnsupportedError("it is not given the encoder's states for each sequence")
        sources, cross_kv_cache = states.shape[1], self.cross_kv_cache
        if cross_kv_cache.length not in (0, sources):
            raise UnsupportedError("its cache was filled from encoder states of another length")
        cross_inputs = cross_kv_cache.inputs(sources, key_mask(encoder_mask, self.batch, sources))
        if is_first := not cross_kv_cache.length:
            self.decoder.cross_kv(states=states, **cross_inputs)
        given = inputs | cross_inputs | self.kv_cache.inputs(self.end, self.mask) | {"input_ids": self.input_ids}
        outputs = self.decoder.program.recording(self.decoder.wanted_states(output_hidden_states), **given)
        if self.cache is not None:
            self.kv_cache.commit(self.end)
            cross_kv_cache.commit(sources)
            self.cache.is_updated.update(dict.fromkeys(range(self.decoder.depth), True))
            # Beam search reorders the cache at every step, but only among the beams of one source.
            for store in cross_kv_cache.stores if is_first and self.batch > 1 else ():
                store.mark_equal(list(accumulate((not torch.equal(a, b) for a, b in pairwise(states)), initial=0)))
        return outputs

    def stack_output(self, outputs: dict[str, Any]) -> BaseModelOutputWithPastAndCrossAttentions:
        return BaseModelOutputWithPastAndCrossAttentions(outputs.pop("y"), cache=self.cache, **outputs)

    def language_output(self, outputs: dict[str, Any], encoded: BaseModelOutput) -> Seq2SeqLMOutput:
        return Seq2SeqLMOutput(
            logits=outputs["y"],
            cache=self.cache,
            decoder_hidden_states=outputs.get("hidden_states"),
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
            encoder_outputs = self.encoder(**{name: x for name, x in arguments.items() if x is not None})
        return (
            encoder_outputs if isinstance(encoder_outputs, BaseModelOutput) else BaseModelOutput(*encoder_outputs[:3])
        )

    def probe(self) -> dict[str, Any]:
        given = self.decoder.probe()
        return {"decoder_input_ids": given["input_ids"], "encoder_outputs": (given["encoder_hidden_states"],)}


def require_default_causality(config: Any) -> None:
    """Declines `config.is_causal`, which transformers also applies to the encoder and to cross-attention."""
    if getattr(config, "is_causal", None) is not None:
        raise UnsupportedError("config.is_causal is set")
