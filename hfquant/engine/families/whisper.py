"""Whisper. WhisperModel and the audio classifier need no runner: their stacks have one."""

from copy import copy
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPastAndCrossAttentions, Seq2SeqLMOutput

from hfquant.engine import ops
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
from hfquant.engine.program import Program, Sizes
from hfquant.engine.runner import PROBE_TOKENS, Runner, per_token, require_unpacked
from hfquant.engine.weights import convolution_matrix
from hfquant.kernels.cpu.native import is_plain
from hfquant.layers.base import QuantizedLayer

FRAMES_PER_POSITION = 2  # the stride of the second convolution


def convolved(graph: Graph, layer: Any, x: Value, grid: Value, like: Value) -> Value:
    """Adds gelu(layer(x)) for a Conv1d. `grid` has x's sizes as an image of one row, and `like` the result's length."""
    window = ops.Window(*layer.kernel_size, *layer.stride, *layer.dilation, *layer.padding)
    matrix, taps_last = convolution_matrix(layer), not isinstance(layer, QuantizedLayer)
    patches = graph.new_value(like, window.kernel * x.width)
    arguments = ops.Patches(ops.Sliding(ops.Window(1, 1, 1, 0), window, grid.slot), x.slot, patches.slot, taps_last)
    return graph.product(graph.add("patches", arguments, patches, x), matrix, "gelu")


def queries_keys_values(graph: Graph, layer: Any, x: Value) -> tuple[Value, Value, Value]:
    attention, x = layer.self_attn, graph.layer_norm(x, layer.self_attn_layer_norm)
    return graph.linear(x, attention.q_proj), graph.linear(x, attention.k_proj), graph.linear(x, attention.v_proj)


def feed_forward(graph: Graph, layer: Any, x: Value) -> Value:
    hidden = graph.layer_norm(x, layer.final_layer_norm)
    hidden = graph.linear(hidden, layer.fc1, activation=activation_of(layer.activation_fn))
    return graph.linear(hidden, layer.fc2, residual=x)


class WhisperEncoder(Runner):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        require_default_causality(self.config)
        self.model, self.length, graph = model, self.config.max_source_positions, Graph()
        if model.embed_positions.num_embeddings != self.length:
            raise UnsupportedError("its position embedding does not fit its config")
        self.positions = torch.arange(self.length)[None]
        frames = graph.input("input_features", self.config.num_mel_bins, torch.float32)
        grid, mask = graph.input("grid"), graph.input("mask")
        x = convolved(graph, model.conv1, frames, grid, like=frames)
        x = convolved(graph, model.conv2, x, grid, like=mask)
        x = graph.lookup(model.embed_positions, graph.input("positions"), addend=x)
        for layer in model.layers:
            attention = layer.self_attn
            queries, keys, values = queries_keys_values(graph, layer, graph.record(x))
            kv = graph.store_kv(keys, values, mask, attention.head_dim)
            x = graph.linear(graph.attention(queries, kv, attention.scaling), attention.out_proj, residual=x)
            x = feed_forward(graph, layer, x)
        self.program = Program(graph, {"last_hidden_state": graph.record(graph.layer_norm(x, model.layer_norm))})

    def __call__(
        self,
        input_features: Any = None,
        attention_mask: Any = None,
        use_cache: Any = None,
        output_hidden_states: Any = None,
    ) -> BaseModelOutput:
        """Encodes the features. As in transformers, `attention_mask` and `use_cache` are ignored."""
        shape = self.config.num_mel_bins, FRAMES_PER_POSITION * self.length
        if not (isinstance(input_features, Tensor) and is_plain(input_features) and input_features.shape[1:] == shape):
            raise UnsupportedError(f"input_features is not a float32 tensor of [batch, {shape[0]}, {shape[1]}]")
        outputs = self.program.recording(
            self.wanted_states(output_hidden_states),
            input_features=input_features.mT,
            grid=Sizes(1, shape[1]),
            positions=self.positions,
            mask=Sizes(len(input_features), self.length),
        )
        return BaseModelOutput(**outputs)

    def probe(self) -> dict[str, Any]:
        shape = 1, self.config.num_mel_bins, FRAMES_PER_POSITION * self.length
        return {"input_features": torch.randn(shape, generator=torch.Generator().manual_seed(0))}

    def miniature(self) -> Any:
        """Returns a copy of the encoder that takes only a few frames, since a whole clip takes seconds to run."""
        short = copy(self.model)
        vars(short).pop("forward", None)  # this stand-in would call the original encoder
        short.config, short._modules = copy(self.config), dict(self.model._modules)
        short.embed_positions = copy(self.model.embed_positions)
        short.config.max_source_positions = short.embed_positions.num_embeddings = min(PROBE_TOKENS, self.length)
        return short


class WhisperDecoder(CrossDecoder):
    def __init__(self, model: Any, head: Head | None = None) -> None:
        attentions = [layer.encoder_attn for layer in model.layers]
        projections = [(attention.k_proj, attention.v_proj) for attention in attentions]
        super().__init__(model, projections, attentions[0].head_dim, head)

    def body(self, graph: StepGraph) -> Value:
        x = graph.lookup(self.stack.embed_tokens, graph.ids)  # transformers never applies `embed_scale`
        x = graph.lookup(self.stack.embed_positions, graph.input("position_ids"), addend=x)
        for index, layer in enumerate(self.stack.layers):
            own, cross = layer.self_attn, layer.encoder_attn
            projected = queries_keys_values(graph, layer, graph.record(x))
            attended = graph.self_attention(index, *projected, scale=own.scaling, eager=self.is_eager)
            x = graph.linear(attended, own.out_proj, residual=x)
            queries = graph.linear(graph.layer_norm(x, layer.encoder_attn_layer_norm), cross.q_proj)
            x = graph.linear(graph.cross_attention(index, queries, scale=cross.scaling), cross.out_proj, residual=x)
            x = feed_forward(graph, layer, x)
        return graph.layer_norm(x, self.stack.layer_norm)

    def __call__(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        cache: Any = None,
        position_ids: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: Any = None,
    ) -> BaseModelOutputWithPastAndCrossAttentions:
        step = Step(self, input_ids, attention_mask, cache, use_cache)
        positions = positions_of(step, position_ids)
        return step.stack_output(step.run(encoder_hidden_states, output_hidden_states, position_ids=positions))


def positions_of(step: Step, position_ids: Tensor | None) -> Tensor:
    if position_ids is None:
        return torch.arange(step.past, step.end)[None]
    per_token(position_ids, "position_ids", step.batch, step.length)
    if isinstance(step.mask, Sizes) and step.cache is None:
        require_unpacked(position_ids)
    return position_ids


class Whisper(ConditionalGeneration):
    def __init__(self, model: Any) -> None:
        decoder = WhisperDecoder(model.model.decoder, lambda graph, x: graph.linear(x, model.proj_out))
        super().__init__(model, model.model.encoder, decoder)

    def __call__(
        self,
        input_features: Tensor | None = None,
        attention_mask: Tensor | None = None,  # only for SpecAugment, in training
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: Any = None,
        cache: Any = None,
        decoder_position_ids: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: Any = None,
    ) -> Seq2SeqLMOutput:
        step = Step(self.decoder, decoder_input_ids, decoder_attention_mask, cache, use_cache)
        positions = positions_of(step, decoder_position_ids)
        if encoder_outputs is None and getattr(input_features, "shape", ())[:1] != (step.batch,):
            raise UnsupportedError("it is not given a clip for each sequence")
        encoded = self.encoded(
            encoder_outputs, input_features=input_features, output_hidden_states=output_hidden_states
        )
        outputs = step.run(encoded.last_hidden_state, output_hidden_states, position_ids=positions)
        return step.language_output(outputs, encoded)


RUNNERS = {
    "WhisperEncoder": WhisperEncoder,
    "WhisperDecoder": WhisperDecoder,
    "WhisperForConditionalGeneration": Whisper,
}
