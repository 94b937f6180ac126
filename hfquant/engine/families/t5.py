"""T5, and its gated versions such as Flan-T5. T5Model and T5EncoderModel need no runner: their stacks have one."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions, Seq2SeqLMOutput

from hfquant.engine.activations import activation_of
from hfquant.engine.errors import UnsupportedError
from hfquant.engine.families.encoder_decoder import (
    ConditionalGeneration,
    CrossDecoder,
    Head,
    Step,
    StepGraph,
    require_default_causality,
)
from hfquant.engine.graph import Graph
from hfquant.engine.nodes import Value
from hfquant.engine.program import Program
from hfquant.engine.runner import Runner, batch_and_length, key_mask

# T5 does not scale its scores. It folds its mask into the position bias as a finite number, so under sdpa too a query
# that sees no key averages the values.
ATTENTION: dict[str, Any] = {"scale": 1.0, "eager": True}


class PositionBias:
    """Computes T5's relative position bias, which a stack's first layer owns and every layer adds to its scores."""

    def __init__(self, stack: Any) -> None:
        self.attention = stack.block[0].layer[0].SelfAttention
        self.buckets: dict[int, Tensor] = {}  # by the largest distance that they cover, a power of two

    def __call__(self, keys: int) -> Tensor:
        """Returns the bias as [heads, relative positions], for distances of at least `keys` in each direction."""
        attention, reach = self.attention, 1 << keys.bit_length()
        if reach not in self.buckets:
            self.buckets[reach] = attention._relative_position_bucket(
                torch.arange(-reach, reach + 1),
                bidirectional=not attention.is_decoder,
                num_buckets=attention.relative_attention_num_buckets,
                max_distance=attention.relative_attention_max_distance,
            )
        bias = attention.relative_attention_bias(self.buckets[reach]).T
        if len(bias) != attention.n_heads:
            raise UnsupportedError("its position bias does not fit its heads")
        return bias


def normalized(graph: Graph, norm: Any, x: Value) -> Value:
    return graph.rms_norm(x, norm.weight, norm.variance_epsilon)


def queries_keys_values(graph: Graph, layer: Any, x: Value) -> tuple[Value, Value, Value]:
    attention, x = layer.SelfAttention, normalized(graph, layer.layer_norm, x)
    return graph.linear(x, attention.q), graph.linear(x, attention.k), graph.linear(x, attention.v)


def feed_forward(graph: Graph, layer: Any, x: Value) -> Value:
    dense, hidden = layer.DenseReluDense, normalized(graph, layer.layer_norm, x)
    if hasattr(dense, "wi"):
        hidden = graph.linear(hidden, dense.wi, activation=activation_of(dense.act))
    else:
        gate = graph.linear(hidden, dense.wi_0, activation=activation_of(dense.act))
        hidden = graph.linear(hidden, dense.wi_1, factor=gate)
    return graph.linear(hidden, dense.wo, residual=x)


class T5Encoder(Runner):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        require_default_causality(self.config)
        self.position_bias, graph = PositionBias(model), Graph()
        x = graph.lookup(model.embed_tokens, graph.input("input_ids"))
        mask, bias = graph.input("attention_mask"), graph.input("bias", dtype=torch.float32)
        for block in model.block:
            attention = block.layer[0].SelfAttention
            queries, keys, values = queries_keys_values(graph, block.layer[0], graph.record(x))
            kv = graph.store_kv(keys, values, mask, attention.key_value_proj_dim)
            x = graph.linear(graph.attention(queries, kv, bias=bias, **ATTENTION), attention.o, residual=x)
            x = feed_forward(graph, block.layer[1], x)
        self.program = Program(graph, {"last_hidden_state": graph.record(normalized(graph, model.final_layer_norm, x))})

    def __call__(
        self,
        input_ids: Any = None,
        attention_mask: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: Any = None,
    ) -> BaseModelOutputWithPastAndCrossAttentions:
        if self.config.use_cache if use_cache is None else use_cache:
            raise UnsupportedError("an encoder is asked for a cache")
        batch, length = batch_and_length(input_ids)
        mask = key_mask(attention_mask, batch, length)
        wanted, bias = self.wanted_states(output_hidden_states), self.position_bias(length)
        outputs = self.program.recording(wanted, input_ids=input_ids, attention_mask=mask, bias=bias)
        return BaseModelOutputWithPastAndCrossAttentions(**outputs)


class T5Decoder(CrossDecoder):
    def __init__(self, model: Any, head: Head | None = None) -> None:
        attentions = [block.layer[1].EncDecAttention for block in model.block]
        projections = [(attention.k, attention.v) for attention in attentions]
        super().__init__(model, projections, attentions[0].key_value_proj_dim, head)
        self.position_bias = PositionBias(model)

    def body(self, graph: StepGraph) -> Value:
        x, bias = graph.lookup(self.stack.embed_tokens, graph.ids), graph.input("bias", dtype=torch.float32)
        for index, block in enumerate(self.stack.block):
            own, cross, dense = block.layer
            graph.record(x)
            attended = graph.self_attention(index, *queries_keys_values(graph, own, x), bias=bias, **ATTENTION)
            x = graph.linear(attended, own.SelfAttention.o, residual=x)
            queries = graph.linear(normalized(graph, cross.layer_norm, x), cross.EncDecAttention.q)
            x = graph.linear(graph.cross_attention(index, queries, **ATTENTION), cross.EncDecAttention.o, residual=x)
            x = feed_forward(graph, dense, x)
        return normalized(graph, self.stack.final_layer_norm, x)

    def run(self, step: Step, states: Any, output_hidden_states: Any, encoder_mask: Tensor | None) -> dict[str, Any]:
        return step.run(states, output_hidden_states, encoder_mask, bias=self.position_bias(step.end))

    def __call__(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        cache: Any = None,
        use_cache: bool | None = None,
        output_hidden_states: Any = None,
    ) -> BaseModelOutputWithPastAndCrossAttentions:
        step = Step(self, input_ids, attention_mask, cache, use_cache)
        return step.stack_output(self.run(step, encoder_hidden_states, output_hidden_states, encoder_attention_mask))


class T5(ConditionalGeneration):
    decoder: T5Decoder

    def __init__(self, model: Any) -> None:
        own = model.decoder.config  # a copy of the model's
        if own.output_attentions or not own.is_decoder or own._attn_implementation not in ("sdpa", "eager"):
            raise UnsupportedError("its decoder has settings of its own")
        super().__init__(model, model.encoder, T5Decoder(model.decoder, partial(self.logits, model)))

    @staticmethod
    def logits(model: Any, graph: Graph, x: Value) -> Value:
        if model.config.scale_decoder_outputs:
            x = graph.elementwise(x, gain=model.model_dim**-0.5)
        return graph.linear(x, model.lm_head)

    def __call__(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: Any = None,
        cache: Any = None,
        use_cache: bool | None = None,
        output_hidden_states: Any = None,
    ) -> Seq2SeqLMOutput:
        step = Step(self.decoder, decoder_input_ids, decoder_attention_mask, cache, use_cache)
        if encoder_outputs is None:  # a refusal after the encoder has run would run it twice
            key_mask(attention_mask, step.batch, batch_and_length(input_ids)[1])
        encoded = self.encoded(
            encoder_outputs,
            input_ids=input_ids,
            attention_mask=attention_mask,
            output_hidden_states=output_hidden_states,
        )
        outputs = self.decoder.run(step, encoded.last_hidden_state, output_hidden_states, attention_mask)
        return step.language_output(outputs, encoded)


def stack_runner(model: Any) -> Runner:
    return T5Decoder(model) if model.is_decoder else T5Encoder(model)


RUNNERS = {"T5Stack": stack_runner, "T5ForConditionalGeneration": T5}
