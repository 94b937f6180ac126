"""Runs GPT-2."""

from typing import Any

from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions, CausalLMOutputWithCrossAttentions

from hfquant.architectures import architectures
from hfquant.engine.activations import activation_of
from hfquant.engine.errors import UnsupportedError
from hfquant.engine.families.decoder import Call, Decoder, DecoderGraph
from hfquant.engine.nodes import Value
from hfquant.engine.runner import per_token


class GPT2(Decoder):
    base_output = BaseModelOutputWithPastAndCrossAttentions
    language_output = CausalLMOutputWithCrossAttentions

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.architecture = architectures()[self.config.model_type]
        if self.config.add_cross_attention:
            raise UnsupportedError("this GPT-2 has cross-attention")

    def optional_inputs(self, call: Call) -> dict[str, Any]:
        return {name: per_token(ids, name, call.batch, call.length) for name, ids in call.arguments.items()}

    def body(self, graph: DecoderGraph) -> Value:
        family, words = self.architecture, self.architecture.outer(self.base, "embedding")
        x = graph.lookup(family.outer(self.base, "position_embedding"), graph.positions, addend=graph.embed(words))
        if "token_type_ids" in graph.variant.optional_inputs:  # GPT-2 looks them up in the token embedding
            x = graph.lookup(words, graph.input("token_type_ids"), addend=x)
        for block in self.base.get_submodule(family.blocks):
            x = self.attention(graph, block, graph.record(x))
            norm, up, down = family.modules(block, "mlp_norm", "up", "down")
            hidden = graph.linear(
                graph.layer_norm(x, norm), up, activation=activation_of(family.parent(block, "up").act)
            )
            x = graph.linear(hidden, down, residual=x)
        return graph.layer_norm(x, family.outer(self.base, "final_norm"))

    def attention(self, graph: DecoderGraph, block: Any, x: Value) -> Value:
        norm, qkv, output = self.architecture.modules(block, "attention_norm", "qkv", "attention_output")
        attention, normed = self.architecture.parent(block, "qkv"), graph.layer_norm(x, norm)
        width = attention.split_size
        queries, keys, values = (graph.linear(normed, qkv, rows=slice(i * width, (i + 1) * width)) for i in range(3))
        kv = graph.remember(attention.layer_idx, keys, values, attention.head_dim, None)
        return graph.linear(graph.attend(queries, kv, attention.scaling), output, residual=x)


RUNNERS = dict.fromkeys(("GPT2Model", "GPT2LMHeadModel", "GPT2ForSequenceClassification"), GPT2)
