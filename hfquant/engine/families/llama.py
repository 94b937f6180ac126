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
            attended = self.attention(
                graph, block, self.norm(graph, block, "attention_norm", graph.record(x)), own_angles
            )
            x = self.add_branch(graph, block, x, attended, "attention_output", "attention_output_norm")
            normed = self.norm(graph, block, "mlp_norm", x)
            if self.architecture.modules(block, "experts"):
                x = self.add_branch(graph, block, x, self.mixture(graph, block, normed), None, "mlp_output_norm")
            else:
                hidden = self.gated(graph, block, normed, "gate_up", "gate", "up")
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
        kv = graph.remember(attention.layer_idx, keys, values, head_dim, self.window(attention))
        return graph.attend(queries, kv, attention.scaling, self.softcap(attention), getattr(attention, "sinks", None))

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
        role, matrices = (
            next(r for r in roles if r in self.architecture.block),
            self.architecture.modules(block, *roles),
        )
        mlp = block.get_submodule(self.architecture.block[role].rpartition(".")[0])
        activation = activation_of(next(getattr(mlp, name) for name in ACTIVATION_NAMES if hasattr(mlp, name)))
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
