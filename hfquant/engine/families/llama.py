"""Runs any decoder with RMS norms, rotary embeddings and a gated MLP, as its file in `architectures` describes it."""

from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from hfquant.architectures import architectures
from hfquant.architectures.base import Role
from hfquant.engine.activations import activation_of
from hfquant.engine.families.decoder import Decoder, DecoderGraph
from hfquant.engine.families.decoder_rope import Rotary
from hfquant.engine.nodes import Value

HEADS = ("Model", "ForCausalLM", "ForSequenceClassification")  # the endings of the classes that it runs


class Llama(Decoder):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.architecture = architectures()[self.config.model_type]
        self.rotary = Rotary(self.base.rotary_emb)
        self.delegated = [self.rotary.module] if self.rotary.is_delegated else []

    def probe(self) -> dict[str, Any]:
        arguments = super().probe()
        if self.rotary.is_dynamic:
            arguments["position_ids"] = self.rotary.idle_positions(arguments["input_ids"].shape[1])
        return arguments

    def extra_inputs(self, position_ids: Tensor) -> dict[str, Tensor]:
        return self.rotary.inputs(position_ids)

    def body(self, graph: DecoderGraph) -> Value:
        x, angles = self.embed(graph), self.rotary.angles(graph)
        for block in self.base.get_submodule(self.architecture.blocks):
            own_angles = angles[None] if None in angles else angles[block.self_attn.layer_type]
            attended = self.attention(graph, block, self.norm(graph, block, "attention_norm", x), own_angles)
            x = self.add_branch(graph, block, x, attended, "attention_output", "attention_output_norm")
            hidden = self.mlp(graph, block, self.norm(graph, block, "mlp_norm", x))
            x = self.add_branch(graph, block, x, hidden, "down", "mlp_output_norm")
        return self.rms_norm(graph, self.base.get_submodule(self.architecture.after["final_norm"]), x)

    def embed(self, graph: DecoderGraph) -> Value:
        x = graph.embed(self.base.get_submodule(self.architecture.before["embedding"]))
        option = self.architecture.multipliers.embedding
        return graph.elementwise(x, gain=getattr(self.config, option)) if option else x

    def logits(self, graph: DecoderGraph, x: Value) -> Value:
        logits, option = super().logits(graph, x), self.architecture.multipliers.logit_divisor
        return graph.elementwise(logits, gain=1 / getattr(self.config, option)) if option else logits

    def norm(self, graph: DecoderGraph, block: Any, role: Role, x: Value) -> Value:
        """Returns `x` after the block's norm of that role, or unchanged if the family has no such norm."""
        norms = self.architecture.modules(block, role)
        return self.rms_norm(graph, norms[0], x) if norms else x

    def rms_norm(self, graph: DecoderGraph, norm: Any, x: Value, residual: Value | None = None) -> Value:
        epsilon = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
        return graph.rms_norm(x, norm.weight, epsilon, residual, weight_offset=self.architecture.norm_offset)

    def add_branch(self, graph: DecoderGraph, block: Any, x: Value, hidden: Value, matrix: Role, norm: Role) -> Value:
        """Returns `x` plus `hidden` after that matrix, any norm and any multiplier. The last op does the sum."""
        [linear], norms = self.architecture.modules(block, matrix), self.architecture.modules(block, norm)
        option = self.architecture.multipliers.residual
        y = graph.linear(hidden, linear, residual=None if norms or option else x)
        y = self.rms_norm(graph, norms[0], y, None if option else x) if norms else y
        return graph.elementwise(y, gain=getattr(self.config, option), residual=x) if option else y

    def attention(self, graph: DecoderGraph, block: Any, x: Value, angles: Value) -> Value:
        attention, head_dim = block.self_attn, block.self_attn.head_dim
        if fused := self.architecture.modules(block, "qkv"):
            heads = self.config.num_attention_heads, self.config.num_key_value_heads, self.config.num_key_value_heads
            bounds = accumulate((count * head_dim for count in heads), initial=0)
            queries, keys, values = (graph.linear(x, fused[0], rows=slice(*rows)) for rows in pairwise(bounds))
        else:
            queries, keys, values = (
                graph.linear(x, part) for part in self.architecture.modules(block, "query", "key", "value")
            )
        queries, keys = self.norm(graph, block, "query_norm", queries), self.norm(graph, block, "key_norm", keys)
        queries, keys = graph.rope(queries, angles, head_dim), graph.rope(keys, angles, head_dim)
        window, softcap = self.window(attention), self.softcap(attention)
        return graph.self_attention(queries, keys, values, head_dim, attention.scaling, window, softcap)

    def window(self, attention: Any) -> int | None:
        kind = self.architecture.window
        slides = kind == "always" or (kind == "by_layer_type" and attention.layer_type == "sliding_attention")
        return self.config.sliding_window if slides else None

    def softcap(self, attention: Any) -> float:
        return 0.0

    def mlp(self, graph: DecoderGraph, block: Any, x: Value) -> Value:
        """Returns the MLP's gated hidden state, which is the input of its `down` projection."""
        activation = activation_of(block.mlp.act_fn if hasattr(block.mlp, "act_fn") else block.mlp.activation_fn)
        if fused := self.architecture.modules(block, "gate_up"):
            half = fused[0].out_features // 2
            gate = graph.linear(x, fused[0], rows=slice(0, half), activation=activation)
            return graph.linear(x, fused[0], rows=slice(half, 2 * half), factor=gate)
        gate_matrix, up = self.architecture.modules(block, "gate", "up")
        return graph.linear(x, up, factor=graph.linear(x, gate_matrix, activation=activation))


def runner_named(name: str) -> type[Llama] | None:
    return Llama if name.endswith(HEADS) else None
