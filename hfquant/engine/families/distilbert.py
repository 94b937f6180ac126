"""Runs DistilBERT, which is BERT under other names, without token types or a pooler."""

from typing import Any

from torch import Tensor

from hfquant.engine.activations import activation_of
from hfquant.engine.families.encoder import EncoderGraph, runners
from hfquant.engine.families.heads import TOKEN_HEADS
from hfquant.engine.families.text_encoder import TextEncoder, embedded, start_of
from hfquant.engine.nodes import Value
from hfquant.engine.program import Sizes


class DistilBert(TextEncoder):
    def __init__(self, model: Any, **head: Any) -> None:
        super().__init__(model, **head)
        self.position_buffer = self.base.embeddings.position_ids

    def body(self, graph: EncoderGraph) -> Value:
        x = embedded(graph, self.base)
        for layer in self.base.transformer.layer:
            attention, ffn = layer.attention, layer.ffn
            queries, keys, values = (
                graph.linear(x, part) for part in (attention.q_lin, attention.k_lin, attention.v_lin)
            )
            attended = graph.self_attention(queries, keys, values, attention.attention_head_size, attention.scaling)
            x = graph.layer_norm(graph.linear(attended, attention.out_lin, residual=x), layer.sa_layer_norm)
            hidden = graph.linear(x, ffn.lin1, activation=activation_of(ffn.activation))
            x = graph.record(graph.layer_norm(graph.linear(hidden, ffn.lin2, residual=x), layer.output_layer_norm))
        return x

    def default_positions(self, input_ids: Tensor, batch: int, length: int) -> Tensor | Sizes:
        return start_of(self.position_buffer, length)


def sequence_logits(graph: EncoderGraph, model: Any, x: Value) -> Value:
    return graph.linear(graph.linear(graph.first_token(x), model.pre_classifier, activation="relu"), model.classifier)


def word_logits(graph: EncoderGraph, model: Any, x: Value) -> Value:
    x = graph.linear(x, model.vocab_transform, activation=activation_of(model.activation))
    return graph.linear(graph.layer_norm(x, model.vocab_layer_norm), model.vocab_projector)


RUNNERS = runners(
    "DistilBert", DistilBert, ForSequenceClassification=sequence_logits, ForMaskedLM=word_logits, **TOKEN_HEADS
)
