"""Runs GPT-2."""

from typing import Any

from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions, CausalLMOutputWithCrossAttentions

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
        if self.config.add_cross_attention:
            raise UnsupportedError("this GPT-2 has cross-attention")

    def optional_inputs(self, call: Call) -> dict[str, Any]:
        return {name: per_token(ids, name, call.batch, call.length) for name, ids in call.arguments.items()}

    def body(self, graph: DecoderGraph) -> Value:
        x = graph.lookup(self.base.wpe, graph.positions, addend=graph.embed(self.base.wte))
        if "token_type_ids" in graph.variant.optional_inputs:  # GPT-2 looks them up in the token embedding
            x = graph.lookup(self.base.wte, graph.input("token_type_ids"), addend=x)
        for block in self.base.h:
            x = self.attention(graph, block.attn, graph.layer_norm(graph.record(x), block.ln_1), residual=x)
            mlp = block.mlp
            hidden = graph.linear(graph.layer_norm(x, block.ln_2), mlp.c_fc, activation=activation_of(mlp.act))
            x = graph.linear(hidden, mlp.c_proj, residual=x)
        return graph.layer_norm(x, self.base.ln_f)

    def attention(self, graph: DecoderGraph, attention: Any, x: Value, residual: Value) -> Value:
        width = attention.split_size
        queries, keys, values = (
            graph.linear(x, attention.c_attn, rows=slice(part * width, (part + 1) * width)) for part in range(3)
        )
        kv = graph.remember(attention.layer_idx, keys, values, attention.head_dim, None)
        return graph.linear(graph.attend(queries, kv, attention.scaling), attention.c_proj, residual=residual)


RUNNERS = dict.fromkeys(("GPT2Model", "GPT2LMHeadModel", "GPT2ForSequenceClassification"), GPT2)
