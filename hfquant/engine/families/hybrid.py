"""Runs decoders in which most blocks have a recurrent layer in place of attention: Qwen 3.5 and LFM2."""

from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from hfquant.engine import recurrent
from hfquant.engine.activations import activation_of
from hfquant.engine.families.decoder import Call, DecoderGraph
from hfquant.engine.families.llama import HEADS, Llama
from hfquant.engine.nodes import Value


class Hybrid(Llama):
    def optional_inputs(self, call: Call) -> dict[str, Any]:
        """Returns `shown` if the call has padding. transformers zeroes its tokens, unless a call has only one."""
        mask = call.attention_mask
        if call.length == 1 or not (isinstance(mask, Tensor) and mask.ndim == 2 and mask.is_cpu):
            return {}
        shown = mask[:, -call.length :, None].bool()
        return {} if shown.all() else {"shown": shown.float().expand(-1, -1, self.config.hidden_size)}

    def mix_tokens(self, graph: DecoderGraph, block: Any, x: Value) -> Value:
        if not self.architecture.modules(block, "convolution"):
            return super().mix_tokens(graph, block, x)
        normed = self.norm(graph, block, "attention_norm", x)
        if "shown" in graph.variant.optional_inputs:
            normed = graph.elementwise(normed, factor=graph.input("shown", x.width, torch.float32))
        mixer = self.delta_net if "delta_qkv" in self.architecture.block else self.short_convolution
        return self.add_branch(graph, block, x, mixer(graph, block, normed), "mixer_output", "attention_output_norm")

    def delta_net(self, graph: DecoderGraph, block: Any, x: Value) -> Value:
        qkv, gate, decay, strength, norm = self.architecture.modules(
            block, "delta_qkv", "delta_gate", "delta_decay", "delta_strength", "delta_norm"
        )
        module = self.architecture.parent(block, "convolution")
        mixed = self.convolve(graph, block, graph.linear(x, qkv), activation_of(ACT2FN[module.activation]))
        shape = module.num_v_heads, module.head_k_dim, module.head_v_dim
        state = graph.state(module.layer_idx, "recurrent_states", shape)
        y = recurrent.delta_rule(graph, mixed, graph.linear(x, decay), graph.linear(x, strength), module, state)
        y = graph.rms_norm(y, norm.weight, norm.variance_epsilon)
        return graph.linear(x, gate, activation=activation_of(ACT2FN[norm.activation]), factor=y)

    def short_convolution(self, graph: DecoderGraph, block: Any, x: Value) -> Value:
        [fused] = self.architecture.modules(block, "convolution_input")
        input_gate, output_gate, values = (slice(part * x.width, (part + 1) * x.width) for part in range(3))
        gated = graph.linear(x, fused, rows=values, factor=graph.linear(x, fused, rows=input_gate))
        return graph.linear(x, fused, rows=output_gate, factor=self.convolve(graph, block, gated, None))

    def convolve(self, graph: DecoderGraph, block: Any, x: Value, activation: str | None) -> Value:
        [layer], module = (
            self.architecture.modules(block, "convolution"),
            self.architecture.parent(block, "convolution"),
        )
        state = graph.state(module.layer_idx, "conv_states", (x.width, *layer.kernel_size))
        return recurrent.causal_convolution(graph, x, layer, state, activation)


def runner_named(name: str) -> type[Hybrid] | None:
    return Hybrid if name.endswith(HEADS) else None
