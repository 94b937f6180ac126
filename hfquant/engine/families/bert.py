"""Runs BERT, RoBERTa and XLM-R."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from hfquant.architectures import architectures
from hfquant.engine.activations import activation_of
from hfquant.engine.errors import UnsupportedError
from hfquant.engine.families.encoder import EncoderGraph, runners
from hfquant.engine.families.heads import ROBERTA_HEADS, TOKEN_HEADS
from hfquant.engine.families.text_encoder import PositionRange, TextEncoder, embedded, feed_forward, start_of
from hfquant.engine.nodes import Value
from hfquant.engine.program import Sizes
from hfquant.engine.runner import per_token, require_unpacked
from hfquant.engine.weights import matrix_of


class Bert(TextEncoder):
    output_class = BaseModelOutputWithPoolingAndCrossAttentions

    def __init__(self, model: Any, **head: Any) -> None:
        self.architecture = architectures()[model.config.model_type]
        super().__init__(model, **head)
        embeddings = self.base.embeddings
        self.position_buffer, self.type_buffer = embeddings.position_ids, embeddings.token_type_ids
        self.position_count = matrix_of(self.architecture.outer(self.base, "position_embedding")).rows
        self.zeros = bytes(self.position_count * torch.int64.itemsize)

    def body(self, graph: EncoderGraph) -> Value:
        family = self.architecture
        x = embedded(graph, self.base, family, has_types=True)
        for block in self.base.get_submodule(family.blocks):
            attention = family.parent(block, "query")
            queries, keys, values = (graph.linear(x, part) for part in family.modules(block, "query", "key", "value"))
            attended = graph.self_attention(queries, keys, values, attention.attention_head_size, attention.scaling)
            output, norm = family.modules(block, "attention_output", "attention_sum_norm")
            x = graph.layer_norm(graph.linear(attended, output, residual=x), norm)
            x = graph.record(feed_forward(graph, block, x, family))
        return x

    def default_positions(self, input_ids: Tensor, batch: int, length: int) -> Tensor | Sizes:
        return start_of(self.position_buffer, length)

    def extra_inputs(
        self, batch: int, length: int, mask: Tensor | None, types: Tensor | None, positions: Tensor | None
    ) -> dict[str, Tensor | Sizes]:
        if positions is not None and mask is None:
            require_unpacked(positions)
        if types is not None:
            return {"token_type_ids": per_token(types, "token_type_ids", batch, length)}
        # The model takes default token types from a buffer. If the buffer is all zeros, one zero serves every token.
        start_of(self.type_buffer, self.position_count)
        if ctypes.string_at(self.type_buffer.data_ptr(), len(self.zeros)) != self.zeros:
            raise UnsupportedError("the model's default token types are not zeros")
        return {"token_type_ids": Sizes(1, 1, self.type_buffer)}


class Roberta(Bert):
    def __init__(self, model: Any, **head: Any) -> None:
        super().__init__(model, **head)
        self.positions = PositionRange(self.base.embeddings.padding_idx + 1, self.position_count)

    def default_positions(self, input_ids: Tensor, batch: int, length: int) -> Tensor | Sizes:
        return self.positions.skipping_padding(input_ids, batch, length)


def sequence_logits(graph: EncoderGraph, model: Any, x: Value) -> Value:
    return graph.linear(graph.pooled(model.bert.pooler, x), model.classifier)


def word_logits(graph: EncoderGraph, model: Any, x: Value) -> Value:
    transform, decoder = model.cls.predictions.transform, model.cls.predictions.decoder
    x = graph.linear(x, transform.dense, activation=activation_of(transform.transform_act_fn))
    return graph.linear(graph.layer_norm(x, transform.LayerNorm), decoder)


RUNNERS = {
    **runners("Bert", Bert, ForSequenceClassification=sequence_logits, ForMaskedLM=word_logits, **TOKEN_HEADS),
    **runners("Roberta", Roberta, **ROBERTA_HEADS),
    **runners("XLMRoberta", Roberta, **ROBERTA_HEADS),
}
