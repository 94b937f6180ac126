"""Adds a mixture of experts to a graph: the router's choice, the chosen experts' two products, and their sum."""

from ctypes import pointer
from typing import Any

from torch import Tensor

from hfquant.engine import ops
from hfquant.engine.activations import ACTIVATIONS, activation_of
from hfquant.engine.errors import UnsupportedError
from hfquant.engine.graph import Graph, slot_of
from hfquant.engine.nodes import Value
from hfquant.engine.weights import experts_matrix

STOCK_IMPLEMENTATIONS = (None, "eager", "auto", "grouped_mm", "batched_mm")


def route(
    graph: Graph, logits: Value, top_k: int, renormalizes: bool, scales: Tensor | None = None
) -> tuple[Value, Value]:
    """Returns each token's `top_k` experts, as int64, and its softmax weights for them, times their `scales`."""
    if not 0 < top_k <= logits.width:
        raise UnsupportedError(f"its router chooses {top_k} of {logits.width} experts")
    chosen, weights = graph.new_value(logits, 2 * top_k), graph.new_value(logits, top_k)
    arguments = ops.Route(
        logits.slot, chosen.slot, weights.slot, top_k, renormalizes, graph.address(scales, logits.width)
    )
    return graph.add("route", arguments, chosen, logits, also_writes=(weights,)), weights


def expert_outputs(graph: Graph, experts: Any, x: Value, chosen: Value) -> Value:
    """Returns the output of each of a token's chosen experts, side by side. `experts` has transformers' interface."""
    if (implementation := experts.config._experts_implementation) not in STOCK_IMPLEMENTATIONS:
        raise UnsupportedError(f"its experts run through {implementation}. Load it with experts_implementation='eager'")
    if experts.is_concatenated:
        gating = {"gating": ops.GATE_THEN_UP, "activation": ACTIVATIONS.index(activation_of(experts.act_fn))}
    else:
        gating = {"gating": ops.CLAMPED_SWIGLU, "alpha": experts.alpha, "limit": experts.limit}
    hidden = _routed_product(graph, experts, "gate_up_proj", x, chosen, **gating)
    return _routed_product(graph, experts, "down_proj", hidden, chosen, gating=ops.UNGATED)


def mix(graph: Graph, outputs: Value, weights: Value, shared: Value | None = None, gate: Value | None = None) -> Value:
    """Returns the weighted sum of `expert_outputs`, plus any shared expert's output times the sigmoid of its `gate`."""
    y = graph.new_value(outputs, outputs.width // weights.width)
    if (shared and shared.width != y.width) or (gate and gate.width != 1):
        raise UnsupportedError("its shared expert does not fit the others")
    arguments = ops.MixExperts(outputs.slot, weights.slot, slot_of(shared), slot_of(gate), y.slot)
    return graph.add("mix_experts", arguments, y, outputs, weights, shared, gate, may_overwrite=shared)


def _routed_product(graph: Graph, experts: Any, name: str, x: Value, chosen: Value, **gating: Any) -> Value:
    parts, top_k = 1 if gating["gating"] == ops.UNGATED else 2, chosen.width // 2
    matrix = experts_matrix(experts, name, parts)
    if x.width not in (matrix.columns, top_k * matrix.columns):
        raise UnsupportedError(f"its experts take {matrix.columns} inputs, and are given {x.width}")
    y = graph.new_value(x, top_k * (matrix.rows // experts.num_experts // parts))
    arguments = ops.RoutedProduct(pointer(matrix), x.slot, chosen.slot, y.slot, experts.num_experts, top_k, **gating)
    return graph.add("routed_product", arguments, y, x, chosen)
