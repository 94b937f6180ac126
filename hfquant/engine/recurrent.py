"""Adds the ops that carry a state from token to token: a short causal convolution, and the gated delta rule."""

from ctypes import pointer
from typing import Any

from torch import nn

from hfquant.engine import ops
from hfquant.engine.activations import ACTIVATIONS
from hfquant.engine.errors import UnsupportedError
from hfquant.engine.graph import Graph
from hfquant.engine.nodes import Value
from hfquant.engine.weights import convolution_matrix


def causal_convolution(graph: Graph, x: Value, layer: nn.Conv1d, state: ops.State, activation: str | None) -> Value:
    """Convolves each channel of x with its own filter, over a token and those just before it."""
    (taps,), y = layer.kernel_size, graph.new_value(x)
    if taps > ops.MOST_TAPS:
        raise UnsupportedError(f"its convolutions have {taps} taps, and the engine takes up to {ops.MOST_TAPS}")
    if ((matrix := convolution_matrix(layer)).rows, matrix.columns) != (x.width, taps):
        raise UnsupportedError(f"a convolution does not take the {x.width} channels that it is given")
    arguments = ops.CausalConvolution(pointer(matrix), x.slot, y.slot, state, ACTIVATIONS.index(activation))
    return graph.add("causal_convolution", arguments, y, x)


def delta_rule(graph: Graph, x: Value, decays: Value, strengths: Value, module: Any, state: ops.State) -> Value:
    """Adds the gated delta rule of transformers' `module`. x has the queries, the keys and the values side by side."""
    heads, key_heads, key_dim, value_dim = module.num_v_heads, module.num_k_heads, module.head_k_dim, module.head_v_dim
    y = graph.new_value(x, heads * value_dim)
    if heads % key_heads or x.width != 2 * key_heads * key_dim + y.width or {decays.width, strengths.width} != {heads}:
        raise UnsupportedError("its linear attention's layers do not fit its heads")
    addresses = graph.address(module.A_log, heads), graph.address(module.dt_bias, heads)
    slots = x.slot, decays.slot, strengths.slot, y.slot
    arguments = ops.DeltaRule(*addresses, *slots, state, key_heads, key_dim, value_dim)
    return graph.add("delta_rule", arguments, y, x, decays, strengths)
