"""Runs any decoder with RMS norms, rotary embeddings and a gated MLP or experts, as `architectures` describes it."""

from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor
from transformers.modeling_outputs import MoeCausalLMOutputWithPast, MoeModelOutputWithPast

from hfquant.architectures import architectures
from hfquant.architectures.base import Role
from hfquant.engine import experts
from hfquant.engine.activations import activation_of
from hfquant.engine.families.decoder import Decoder, DecoderGraph
from hfquant.engine.families.decoder_rope import Rotary
from hfquant.engine.graph import KVCacheLayer
from hfquant.engine.nodes import Value

HEADS = ("Model", "ForCausalLM", "ForSequenceClassification")  # the endings of the classes that it runs
ACTIVATION_NAMES = ("act_fn", "activation_fn", "activation")  # what an MLP may call its activation


class Llama(Decoder):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.architecture = architectures()[self.config.model_type]
        if "experts" in self.architecture.block:
            self.base_output, self.language_output = MoeModelOutputWithPast, MoeCausalLMOutputWithPast
        self.rotary = Rotary(self.base.rotary_emb)
        self.takes_axes = self.rotary.is_multimodal
        self.delegated = [self.rotary.module] if self.rotary.is_delegated else []

    def probe(self) -> dict[str, Any]:
        arguments = super().probe()
        if self.rotary.is_dynamic:
            arguments["position_ids"] = self.rotary.idle_positions(arguments["input_ids"].shape[1])
        return arguments

    def extra_inputs(self, position_ids: Tensor) -> dict[str, Tensor]:
        return self.rotary.inputs(position_ids)

    def body(self, graph: DecoderGraph) -> Value:
        graph.rotations = self.rotary.angles(graph)
        x = self.blocks(graph, self.embed(graph))
        return self.rms_norm(graph, self.architecture.outer(self.base, "final_norm"), x)

    def blocks(self, graph: DecoderGraph, x: Value) -> Value:
        for block in self.base.get_submodule(self.architecture.blocks):
            x = self.block(graph, block, graph.record(x))
        return x

    def block(self, graph: DecoderGraph, block: Any, x: Value) -> Value:
        return self.feed_forward(graph, block, self.mix_tokens(graph, block, x))

    def mix_tokens(self, graph: DecoderGraph, block: Any, x: Value) -> Value:
        attended = self.attention(graph, block, self.norm(graph, block, "attention_norm", x))
        return self.add_branch(graph, block, x, attended, "attention_output", "attention_output_norm")

    def feed_forward(self, graph: DecoderGraph, block: Any, x: Value) -> Value:
        normed = self.norm(graph, block, "mlp_norm", x)
        if self.architecture.modules(block, "experts"):
            return self.add_branch(graph, block, x, self.mixture(graph, block, normed), None, "mlp_output_norm")
        hidden = self.gated(graph, block, normed, "gate_up", "gate", "up")
        return self.add_branch(graph, block, x, hidden, "down", "mlp_output_norm")

    def embed(self, graph: DecoderGraph) -> Value:
        x = graph.embed(self.architecture.outer(self.base, "embedding"))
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

    def add_branch(self, graph: DecoderGraph, block: Any, x: Value, y: Value, matrix: Role | None, norm: Role) -> Value:
        """Returns `x` plus `y` after any matrix, any norm and any multiplier. The last op does the sum."""
        norms, option = self.architecture.modules(block, norm), self.architecture.multipliers.residual
        if matrix:
            [linear] = self.architecture.modules(block, matrix)
            y = graph.linear(y, linear, residual=None if norms or option else x)
        y = self.rms_norm(graph, norms[0], y, None if option else x) if norms else y
        if option or not (matrix or norms):
            return graph.elementwise(y, gain=getattr(self.config, option) if option else 1.0, residual=x)
        return y

    def attention(self, graph: DecoderGraph, block: Any, x: Value) -> Value:
        attention, head_dim = block.self_attn, block.self_attn.head_dim
        if fused := self.architecture.modules(block, "qkv"):
            heads = self.config.num_attention_heads, self.config.num_key_value_heads, self.config.num_key_value_heads
            bounds = accumulate((count * head_dim for count in heads), initial=0)
            queries, keys, values = (graph.linear(x, fused[0], rows=slice(*rows)) for rows in pairwise(bounds))
        else:
            queries, keys, values = (
                graph.linear(x, part) for part in self.architecture.modules(block, "query", "key", "value")
            )
        gate = None
        if self.architecture.gates_attention:
            queries, gate = (graph.take_columns(queries, 2 * head_dim, first, head_dim) for first in (0, head_dim))
        queries, kv = self.rotated_queries(graph, block, queries), self.remember(graph, block, keys, values)
        y = graph.attend(queries, kv, attention.scaling, self.softcap(attention), getattr(attention, "sinks", None))
        return graph.elementwise(gate, activation="sigmoid", factor=y) if gate else y

    def rotated_queries(self, graph: DecoderGraph, block: Any, queries: Value) -> Value:
        return self.rotate(graph, block.self_attn, self.norm(graph, block, "query_norm", queries))

    def remember(self, graph: DecoderGraph, block: Any, keys: Value, values: Value) -> KVCacheLayer:
        attention = block.self_attn
        keys = self.rotate(graph, attention, self.norm(graph, block, "key_norm", keys))
        return graph.remember(attention.layer_idx, keys, values, attention.head_dim, self.window(attention))

    def rotate(self, graph: DecoderGraph, attention: Any, x: Value) -> Value:
        return graph.rope(x, graph.rotations.get(None) or graph.rotations[attention.layer_type], attention.head_dim)

    def window(self, attention: Any) -> int | None:
        kind = self.architecture.window
        slides = kind == "always" or (
            kind == "by_layer_type" and self.config.layer_types[attention.layer_idx] == "sliding_attention"
        )
        return self.config.sliding_window if slides else None

    def softcap(self, attention: Any) -> float:
        return 0.0

    def gated(self, graph: DecoderGraph, block: Any, x: Value, *roles: Role) -> Value:
        """Returns activation(gate(x)) * up(x). `roles` are those of the fused matrix, the gate and the up matrix."""
        matrices = self.architecture.modules(block, *roles)
        mlp = self.architecture.parent(block, next(role for role in roles if role in self.architecture.block))
        named = (getattr(mlp, name) for name in ACTIVATION_NAMES if hasattr(mlp, name))
        activation = self.architecture.activation or activation_of(next(named))
        if len(matrices) == 2:
            return graph.linear(x, matrices[1], factor=graph.linear(x, matrices[0], activation=activation))
        half = matrices[0].out_features // 2
        gate = graph.linear(x, matrices[0], rows=slice(0, half), activation=activation)
        return graph.linear(x, matrices[0], rows=slice(half, 2 * half), factor=gate)

    def mixture(self, graph: DecoderGraph, block: Any, x: Value) -> Value:
        """Returns the weighted sum of the experts that the router chooses, and of any shared expert."""
        router, stacked = self.architecture.modules(block, "router", "experts")
        renormalizes = getattr(router, "norm_topk_prob", True)
        chosen, weights = experts.route(graph, graph.linear(x, router), router.top_k, renormalizes)
        shared = []  # the shared expert's output and the logit of its weight, as far as there are any
        for down in self.architecture.modules(block, "shared_down"):
            shared.append(graph.linear(self.gated(graph, block, x, "shared_gate_up", "shared_gate", "shared_up"), down))
        shared += [graph.linear(x, layer) for layer in self.architecture.modules(block, "shared_weight")]
        return experts.mix(graph, experts.expert_outputs(graph, stacked, x, chosen), weights, *shared)


def runner_named(name: str) -> type[Llama] | None:
    return Llama if name.endswith(HEADS) else None
