"""MPNet: RoBERTa without token types, and with one bias by relative position that all layers add to their scores."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from hfquant.engine.errors import UnsupportedError
from hfquant.engine.families.encoder import EncoderGraph, runners
from hfquant.engine.families.heads import ROBERTA_HEADS
from hfquant.engine.families.text_encoder import PositionRange, TextEncoder, embedded, feed_forward
from hfquant.engine.nodes import Value
from hfquant.engine.program import Sizes
from hfquant.engine.weights import matrix_of


class MPNet(TextEncoder):
    output_class = BaseModelOutputWithPooling

    def __init__(self, model: Any, **head: Any) -> None:
        super().__init__(model, **head)
        if not self.is_eager:
            raise UnsupportedError("MPNet has only eager attention")
        self.positions = PositionRange(self.base.embeddings.padding_idx + 1, self.config.max_position_embeddings)
        self.bias_table = self.base.encoder.relative_attention_bias
        if matrix_of(self.bias_table).columns != self.config.num_attention_heads:
            raise UnsupportedError("its position bias does not fit its heads")
        self.buckets: dict[int, Tensor] = {}  # for each length, the bucket of every relative position

    def body(self, graph: EncoderGraph) -> Value:
        x, bias = embedded(graph, self.base), graph.input("bias", dtype=torch.float32)
        for layer in self.base.encoder.layer:
            attention, head_dim = layer.attention.attn, layer.attention.attn.attention_head_size
            queries, keys, values = (graph.linear(x, part) for part in (attention.q, attention.k, attention.v))
            if queries.width != head_dim * self.config.num_attention_heads:
                raise UnsupportedError("its position bias does not fit its heads")
            attended = graph.self_attention(queries, keys, values, head_dim, head_dim**-0.5, bias=bias)
            x = graph.layer_norm(graph.linear(attended, attention.o, residual=x), layer.attention.LayerNorm)
            x = graph.record(feed_forward(graph, layer, x))
        return x

    def default_positions(self, input_ids: Tensor, batch: int, length: int) -> Tensor | Sizes:
        return self.positions.skipping_padding(input_ids, batch, length)

    def extra_inputs(
        self, batch: int, length: int, mask: Tensor | None, types: Tensor | None, positions: Tensor | None
    ) -> dict[str, Tensor | Sizes]:
        """Returns the relative position bias, which depends on the tokens' indices and ignores `positions`."""
        if length not in self.buckets:
            self.buckets[length] = self.base.encoder.relative_position_bucket(torch.arange(1 - length, length))
        return {"bias": self.bias_table(self.buckets[length]).T}

    def wanted_states(self, output_hidden_states: Any) -> bool:
        """Returns whether hidden states are asked for. MPNet gives all of them, even for a list of indices."""
        return bool(super().wanted_states(output_hidden_states))

    def as_tuple(self, result: Any) -> tuple[Any, ...]:
        """Returns the output as a tuple. MPNet's base model includes the pooler's output even when that is None."""
        is_base = isinstance(result, BaseModelOutputWithPooling)
        rest = () if result.hidden_states is None else (result.hidden_states,)
        return (result.last_hidden_state, result.pooler_output, *rest) if is_base else result.to_tuple()


RUNNERS = runners("MPNet", MPNet, **ROBERTA_HEADS)
