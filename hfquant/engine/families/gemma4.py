"""Runs the text models of Gemma 4: inputs for each block, blocks that share keys, and experts beside the dense MLP."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.gemma4.modeling_gemma4 import Gemma4CausalLMOutputWithPast, Gemma4TextModelOutputWithPast

from hfquant.engine import experts
from hfquant.engine.activations import activation_of
from hfquant.engine.errors import UnsupportedError
from hfquant.engine.families.decoder import Call, Decoder, DecoderGraph
from hfquant.engine.families.gemma import Gemma3
from hfquant.engine.graph import KVCacheLayer
from hfquant.engine.nodes import Value
from hfquant.engine.program import Sizes


class Gemma4(Gemma3):
    own_arguments = ("token_type_ids", "per_layer_inputs")
    attends_causally = Decoder.attends_causally  # its config sets `is_causal`, if all its tokens attend both ways

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.base_output, self.language_output = Gemma4TextModelOutputWithPast, Gemma4CausalLMOutputWithPast
        self.first_sharing = self.base.first_kv_shared_layer_idx  # from here on, blocks have no keys of their own
        self.shares_keys = bool(self.config.num_kv_shared_layers)
        self.per_layer_width = self.config.hidden_size_per_layer_input
        if not self.first_sharing:
            raise UnsupportedError("it takes all its keys from another model")

    def optional_inputs(self, call: Call) -> dict[str, Any]:
        inputs: dict[str, Any] = {}
        table = call.arguments.get("per_layer_inputs")
        if (table is not None) != bool(call.takes_embeddings and self.per_layer_width):
            raise UnsupportedError("only one of inputs_embeds and per_layer_inputs is given. Pass both, or input_ids")
        if table is not None:
            shape = call.batch, call.length, self.config.num_hidden_layers, self.per_layer_width
            if not isinstance(table, Tensor) or table.shape != shape:
                raise UnsupportedError(f"per_layer_inputs is not a tensor of {list(shape)}")
            inputs["per_layer_inputs"] = table.flatten(2)
        if self.shares_keys and call.kept < call.length:
            if self.lm_head is None and call.kept > 1 and not self.is_eager:  # its length then depends on the padding
                raise UnsupportedError("logits_to_keep is above 1 in a call of the base model")
            inputs["last tokens"] = Sizes(call.batch, call.kept)
        return inputs

    def blocks(self, graph: DecoderGraph, x: Value) -> Value:
        table = self.per_layer_inputs(graph, x) if self.per_layer_width else None
        for index, block in enumerate(self.base.layers):
            if index == self.first_sharing and "last tokens" in graph.variant.optional_inputs:
                last = graph.input("last tokens")  # no later token reads what these blocks make of the others
                x, table = graph.take_tokens(x, last, from_end=True), table and graph.take_tokens(table, last, True)
                graph.rotations = {kind: graph.take_tokens(y, last, True) for kind, y in graph.rotations.items()}
            x = self.block(graph, block, graph.record(x))
            if table:
                own = graph.take_columns(table, table.width, index * self.per_layer_width, self.per_layer_width)
                gate = graph.linear(x, block.per_layer_input_gate, activation=activation_of(block.act_fn), factor=own)
                x = self.rms_norm(
                    graph, block.post_per_layer_input_norm, graph.linear(gate, block.per_layer_projection), x
                )
            x = graph.elementwise(x, learned_gain=block.layer_scalar)
        return x

    def per_layer_inputs(self, graph: DecoderGraph, x: Value) -> Value:
        """Returns every block's own input, side by side: a second embedding, plus a projection of the first."""
        base, embedding = self.base, self.base.embed_tokens_per_layer
        if graph.variant.takes_embeddings:
            looked_up = graph.input("per_layer_inputs", embedding.embedding_dim, torch.float32)
        else:
            looked_up = graph.elementwise(
                graph.lookup(embedding, graph.input("tokens")), learned_gain=embedding.embed_scale
            )
        y = graph.elementwise(graph.linear(x, base.per_layer_model_projection), base.per_layer_model_projection_scale)
        y = graph.elementwise(self.rms_norm(graph, base.per_layer_projection_norm, y), residual=looked_up)
        return graph.elementwise(y, base.per_layer_input_scale)

    def attention(self, graph: DecoderGraph, block: Any, x: Value) -> Value:
        queries = self.rotated_queries(graph, block, graph.linear(x, block.self_attn.q_proj))
        return graph.attend(queries, self.keys_and_values(graph, block, x), block.self_attn.scaling)

    def keys_and_values(self, graph: DecoderGraph, block: Any, x: Value) -> KVCacheLayer:
        attention = block.self_attn
        if attention.is_kv_shared_layer:
            return graph.remembered[
                max(i for i in graph.remembered if self.config.layer_types[i] == attention.layer_type)
            ]
        keys = graph.linear(x, attention.k_proj)
        values = keys if attention.v_proj is None else graph.linear(x, attention.v_proj)
        values = graph.unit_rms(values, attention.head_dim, attention.v_norm.variance_epsilon)
        return self.remember(graph, block, keys, values)

    def feed_forward(self, graph: DecoderGraph, block: Any, x: Value) -> Value:
        if not block.enable_moe_block:
            return super().feed_forward(graph, block, x)
        hidden = self.gated(graph, block, self.norm(graph, block, "mlp_norm", x), "gate", "up")
        dense = self.rms_norm(graph, block.post_feedforward_layernorm_1, graph.linear(hidden, block.mlp.down_proj))
        router = block.router
        routed = graph.elementwise(
            graph.rms_norm(x, router.scale, router.norm.variance_epsilon), router.scalar_root_size
        )
        logits = graph.linear(routed, router.proj)
        chosen, weights = experts.route(graph, logits, self.config.top_k_experts, True, router.per_expert_scale)
        normed = self.rms_norm(graph, block.pre_feedforward_layernorm_2, x)
        mixed = experts.mix(graph, experts.expert_outputs(graph, block.experts, normed, chosen), weights)
        both = self.rms_norm(graph, block.post_feedforward_layernorm_2, mixed, residual=dense)
        return self.add_branch(graph, block, x, both, None, "mlp_output_norm")


RUNNERS = dict.fromkeys(("Gemma4TextModel", "Gemma4ForCausalLM"), Gemma4)
