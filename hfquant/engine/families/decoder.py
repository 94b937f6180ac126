"""What every decoder-only family shares: its arguments, positions, KV cache and heads."""

from abc import abstractmethod
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.modeling_outputs import (
    BaseModelOutputWithPast,
    CausalLMOutputWithPast,
    SequenceClassifierOutputWithPast,
)
from transformers.utils import ModelOutput

from hfquant.engine import ops
from hfquant.engine.cache import CacheLayout, KVCache
from hfquant.engine.errors import UnsupportedError
from hfquant.engine.graph import UNLIMITED, Graph, KVCacheLayer, KVShape
from hfquant.engine.nodes import Value
from hfquant.engine.program import Program, Sizes
from hfquant.engine.runner import Runner, batch_and_length, key_mask, per_token, require_unpacked
from hfquant.engine.states import NO_STATE, Kind, StateLayout, States

AXES = 3  # of the positions in multimodal RoPE: time, height and width


class Variant(NamedTuple):
    """The properties of a call that change the ops. Each variant's program is built when it is first used."""

    keeps_cache: bool
    is_causal: bool
    takes_embeddings: bool  # `inputs_embeds`, in place of ids
    has_axes: bool  # a token has a position on each of AXES axes
    optional_inputs: tuple[str, ...]


class Call(NamedTuple):
    """What a family needs to know of a call to give its optional inputs."""

    batch: int
    length: int
    kept: int  # only this many last tokens' outputs are wanted
    takes_embeddings: bool
    attention_mask: Any  # as it was passed, and not yet checked
    arguments: dict[str, Any]  # those of the family's `own_arguments` that were passed


class DecoderGraph(Graph):
    """A graph whose inputs are a decoder's tokens, positions, attention mask and KV cache."""

    def __init__(self, variant: Variant, eager: bool, kv_bits: int) -> None:
        super().__init__()
        self.variant, self.eager, self.kv_bits = variant, eager, kv_bits
        self.positions = self.input("position_ids", AXES if variant.has_axes else 1)
        self.mask = self.input("attention_mask")
        self.cache, self.states = CacheLayout(self, "cache"), StateLayout(self)
        self.remembered: dict[int, KVCacheLayer] = {}  # by layer
        self.rotations: dict[str | None, Value] = {}  # any angles for RoPE, by layer type or else under None

    def embed(self, embedding: nn.Embedding, gain: float = 1.0) -> Value:
        if self.variant.takes_embeddings:
            return self.input("tokens", embedding.embedding_dim, torch.float32)
        return self.lookup(embedding, self.input("tokens"), gain=gain)

    def remember(self, layer: int, keys: Value, values: Value, head_dim: int, window: int | None) -> KVCacheLayer:
        """Appends keys and values to a layer of the cache. Without a cache, they are rounded just the same."""
        if window is not None and window < 2:  # for which transformers' cache keeps every key, and its mask none
            raise UnsupportedError(f"its sliding window is {window}")
        shape = KVShape(keys.width // head_dim, head_dim, self.kv_bits, window)
        if self.variant.keeps_cache:
            kv = self.append_kv(keys, values, self.cache.add_layer(layer, shape))
        else:
            kv = self.store_kv(keys, values, self.mask, head_dim, self.kv_bits)._replace(shape=shape)
        self.remembered[layer] = kv
        return kv

    def state(self, layer: int, kind: Kind, shape: tuple[int, ...]) -> ops.State:
        """Returns where a recurrent op reads and writes its state. Without a cache, it starts from zeros."""
        return self.states.add(layer, kind, shape) if self.variant.keeps_cache else NO_STATE

    def attend(
        self, queries: Value, kv: KVCacheLayer, scale: float, softcap: float = 0.0, sinks: Tensor | None = None
    ) -> Value:
        """Adds self-attention. A causal window counts the query itself, and any other is a radius."""
        reach = kv.shape.window or UNLIMITED
        before, after = (reach - 1, 0) if self.variant.is_causal else (reach, reach)
        options: dict[str, Any] = {"softcap": softcap, "sinks": sinks, "eager": self.eager}
        return self.attention(queries, kv, scale, before=before, after=after, **options)


class Decoder(Runner):
    """Runs a decoder's base model, or one with a language head or a classifier. Each family defines `body`."""

    base_output: type[ModelOutput] = BaseModelOutputWithPast
    language_output: type[ModelOutput] = CausalLMOutputWithPast
    own_arguments: tuple[str, ...] = ("token_type_ids",)  # for `optional_inputs`. Most families ignore token types
    takes_axes = False  # whether positions may have several axes

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.base = model.base_model
        self.lm_head, self.classifier = getattr(model, "lm_head", None), getattr(model, "score", None)
        if not isinstance(setting := getattr(self.config, "is_causal", True), bool):
            raise UnsupportedError(f"config.is_causal is {setting}")
        self.is_causal = self.attends_causally(getattr(self.config, "is_causal", None))
        self.programs: dict[tuple[Any, ...], tuple[Program, DecoderGraph]] = {}  # by variant

    @abstractmethod
    def body(self, graph: DecoderGraph) -> Value:
        """Adds the ops from `graph.embed` on, records each block's input, and returns the last hidden state."""

    def logits(self, graph: DecoderGraph, x: Value) -> Value:
        assert self.lm_head is not None
        return graph.linear(x, self.lm_head)

    def attends_causally(self, is_causal: bool | None) -> bool:
        """Whether attention is causal. `is_causal` is the call's argument, or else the config's setting, or None."""
        return is_causal is not False

    def extra_inputs(self, position_ids: Tensor) -> dict[str, Tensor]:
        """Returns this call's values for any inputs that `body` added to the graph."""
        return {}

    def optional_inputs(self, call: Call) -> dict[str, Any]:
        """Returns the inputs that only some calls have. `body` finds their names in the graph's variant."""
        return {}

    def padding_of(self, by_layer_type: dict[str, Any], batch: int, past: int, length: int) -> Tensor:
        """Returns the mask of [batch, keys] that a call's masks for each layer type amount to."""
        raise UnsupportedError("it is given a mask for each type of layer. Pass one mask of [batch, keys]")

    @property
    def arguments(self) -> frozenset[str]:
        return super().arguments - {"own"} | set(self.own_arguments)

    def twin(self) -> "Decoder":
        twin = copy(self)
        twin.programs, twin.kv_bits = {}, 32 if self.kv_bits == 16 else 16
        return twin

    def build(self, variant: Variant) -> tuple[Program, DecoderGraph]:
        x = self.body(graph := DecoderGraph(variant, self.is_eager, self.kv_bits))
        graph.record(x)
        if self.lm_head is not None:
            outputs = {"logits": self.logits(graph, graph.take_tokens(x, graph.input("kept"), from_end=True))}
        elif self.classifier is not None:
            outputs = {"logits": graph.linear(x, self.classifier)}
        else:
            outputs = {"last_hidden_state": x}
        self.programs[variant] = built = Program(graph, outputs), graph
        return built

    def __call__(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: DynamicCache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        inputs_embeds: Tensor | None = None,
        is_causal: bool | None = None,
        output_hidden_states: Any = None,
        **own: Any,
    ) -> ModelOutput:
        if type(logits_to_keep) is not int or logits_to_keep < 0:
            raise UnsupportedError("logits_to_keep is not a count. Pass how many last tokens to keep")
        if self.config.use_cache if use_cache is None else use_cache:
            cache = DynamicCache(config=self.config) if cache is None else cache
        elif cache is not None:  # some families then return it, and some do not
            raise UnsupportedError("it is given a cache while use_cache is off. Pass use_cache=True")
        scored = None if self.classifier is None else self.scored_tokens(input_ids)
        rarer = inputs_embeds, is_causal, self.wanted_states(output_hidden_states)
        outputs = self.step(input_ids, attention_mask, position_ids, cache, logits_to_keep, *rarer, **own)
        if scored is not None:
            return SequenceClassifierOutputWithPast(**outputs | {"logits": outputs["logits"][scored]}, cache=cache)
        return (self.base_output if self.lm_head is None else self.language_output)(**outputs, cache=cache)

    def scored_tokens(self, input_ids: Any) -> tuple[Tensor, Tensor | int]:
        """Returns the index of the token that a classifier reads in each text: the last that is not `pad_token_id`."""
        batch, length = batch_and_length(input_ids)
        if not input_ids.is_cpu:
            raise UnsupportedError("input_ids is not on the CPU")
        if (padding := self.config.pad_token_id) is not None:
            return torch.arange(batch), (torch.arange(length) * (input_ids != padding)).argmax(-1)
        if batch > 1:
            raise UnsupportedError("its config has no padding token. Set config.pad_token_id")
        return torch.arange(batch), -1

    def step(
        self,
        input_ids: Any,
        attention_mask: Any,
        position_ids: Tensor | None,
        cache: DynamicCache | None,
        logits_to_keep: int,
        inputs_embeds: Tensor | None = None,
        is_causal: bool | None = None,
        wanted_states: Any = False,
        **own: Any,
    ) -> dict[str, Any]:
        """Runs the new tokens, and brings the cache up to date with them."""
        if inputs_embeds is None:
            batch, length = batch_and_length(input_ids)
        elif input_ids is not None:
            raise UnsupportedError("it is given both input_ids and inputs_embeds")
        elif isinstance(inputs_embeds, Tensor) and inputs_embeds.ndim == 3:
            batch, length, _ = inputs_embeds.shape
        else:
            raise UnsupportedError("inputs_embeds is not a tensor of [batch, length, width]")
        is_causal = self.is_causal if is_causal is None else self.attends_causally(bool(is_causal))
        kept, takes_embeddings = min(logits_to_keep or length, length), inputs_embeds is not None
        call = Call(batch, length, length if wanted_states else kept, takes_embeddings, attention_mask, own)
        inputs = self.optional_inputs(call)
        has_axes = self.takes_axes and isinstance(position_ids, Tensor) and position_ids.ndim == 3
        variant = cache is not None, is_causal, takes_embeddings, has_axes, tuple(inputs)
        program, graph = self.programs.get(variant) or self.build(Variant(*variant))

        kv_cache = None if cache is None else KVCache(cache, graph.cache, batch)
        past = kv_cache.length if kv_cache else 0
        states = States(cache, graph.states, batch, past) if graph.states.states else None
        if isinstance(attention_mask, dict) and is_causal:
            attention_mask = self.padding_of(attention_mask, batch, past, length)
        mask = key_mask(attention_mask, batch, past + length)
        if past and (graph.eager or not is_causal):
            _require_no_forgotten_keys(graph, mask, past)
        if position_ids is None:
            position_ids = torch.arange(past, past + length)[None]
        else:
            may_be_packed = attention_mask is None and cache is None
            position_ids = _checked_positions(position_ids, has_axes, batch, length, may_be_packed)

        inputs |= self.extra_inputs(position_ids)
        if states:
            inputs |= states.inputs
        if kv_cache:
            inputs |= kv_cache.inputs(past + length, mask)
        outputs = program.recording(
            wanted_states,
            tokens=input_ids if inputs_embeds is None else inputs_embeds,
            position_ids=position_ids,
            attention_mask=mask,
            kept=Sizes(batch, kept),
            **inputs,
        )
        if kv_cache:
            kv_cache.commit(past + length)
        if states:
            states.commit(past + length)
        return outputs


def _checked_positions(position_ids: Tensor, has_axes: bool, batch: int, length: int, may_be_packed: bool) -> Tensor:
    """Returns the graph's input. Axes come first in the argument, after any row of the tokens' places in the text."""
    if has_axes and len(position_ids) not in (1, AXES, AXES + 1):
        raise UnsupportedError(f"position_ids has the shape {list(position_ids.shape)}")
    in_text = per_token(position_ids[0] if has_axes else position_ids, "position_ids", batch, length)
    if may_be_packed and (not has_axes or len(position_ids) > AXES):
        require_unpacked(in_text)
    return position_ids[-AXES:].expand(AXES, -1, -1).permute(1, 2, 0) if has_axes else position_ids


def _require_no_forgotten_keys(graph: DecoderGraph, mask: Tensor | Sizes, past: int) -> None:
    """Declines a call whose result would depend on keys that have left the sliding window.

    transformers' cache drops those keys at once, and the engine's in blocks. That changes the result if attention is
    bidirectional, or if a masked query sees no key, since eager attention then averages all the values.
    """
    if past >= min((shape.window or UNLIMITED for shape in graph.cache.layers), default=UNLIMITED):
        if not graph.variant.is_causal:
            raise UnsupportedError("it attends both ways, to a cache that has passed its sliding window")
        if isinstance(mask, Tensor) and not mask[:, past:].all():
            raise UnsupportedError("a masked token follows a cache that has passed its sliding window")
