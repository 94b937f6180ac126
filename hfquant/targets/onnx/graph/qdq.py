"""int8-static as a QDQ graph: float nodes between QuantizeLinear and DequantizeLinear, which a runtime fuses.

    DequantizeLinear -> Conv -> QuantizeLinear    becomes QLinearConv, and likewise for Gemm, Add and the pools

Those kernels take one scale for a whole activation, so SmoothQuant's factors for each channel are folded into the
weights on either side. Where bytes meet a float node there is no such weight, and a Mul applies the factors.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor

from hfquant.common.progress import track
from hfquant.formats.static import StaticInt8
from hfquant.report.results import Layer
from hfquant.targets.onnx.graph.qdq_grids import Grid, choose_grids
from hfquant.targets.onnx.graph.qdq_plan import Activation, Product, plan_integers
from hfquant.targets.onnx.graph.qdq_statistics import observe
from hfquant.targets.onnx.graph.qdq_weights import Rounded, round_product

Uses = Sequence[tuple[ir.Node, int]]  # nodes, each with the index of the input that reads a value


def to_qdq(graph_model: ir.Model, weights: set[str], batches: list[dict[str, np.ndarray]]) -> list[Layer]:
    """Rewrites a float graph in place, with ranges from `batches`, and returns the layers that it made int8.

    Those are the parameters in `weights` that a Conv or a Gemm multiplies by. Any other stays float.
    """
    graph = graph_model.graph
    plan = plan_integers(graph, weights)
    if not plan.products:
        return []
    statistics = observe(graph_model, plan, batches)
    grids = choose_grids(plan, statistics.channels)

    layers: dict[str, Layer] = {}
    for index, product in enumerate(track(plan.products, "Rounding the weights")):
        source, target = grids[product.input], grids[product.output] if product.output else None
        rounded = round_product(product, source, target, statistics.hessians.pop(product, None))
        _replace_weight(_Writer(graph, f"qdq/{index}"), product, rounded, source.step)
        layer = Layer(name=product.name, format=StaticInt8.name, weights=rounded.codes.numel(), bytes=0)
        layer = layers.setdefault(product.name, layer)  # a weight that several nodes share is rounded for each
        layer.bytes += rounded.codes.nbytes + rounded.scale.nbytes
        layer.error = max(layer.error or 0, round(rounded.error, 6))

    integer_nodes = {product.node for product in plan.products} | {each.source for each in plan.activations}
    for activation in plan.activations:
        readers = [use for use in activation.value.uses() if use.node in integer_nodes]
        writer = _Writer(graph, f"qdq/{activation.value.name}")
        _round_activation(writer, activation, grids[activation], statistics.channels[activation].rank, readers)
    graph.sort()
    RemoveUnusedNodesPass()(graph_model)
    return list(layers.values())


@dataclass
class _Writer:
    """Appends nodes and constants to a graph, with names under one prefix."""

    graph: ir.Graph
    prefix: str

    def constant(self, name: str, array: np.ndarray | Tensor) -> ir.Value:
        tensor = ir.tensor(array.numpy() if isinstance(array, Tensor) else array)
        value = ir.val(f"{self.prefix}/{name}", const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def node(self, name: str, op_type: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        output = ir.Value(name=f"{self.prefix}/{name}")
        self.graph.append(ir.node(op_type, inputs, attributes, outputs=[output], name=output.name))
        return output


def _replace_weight(writer: _Writer, product: Product, rounded: Rounded, input_step: float) -> None:
    codes, scale = writer.constant("codes", rounded.codes), writer.constant("scale", rounded.scale)
    zeros = writer.constant("zeros", np.zeros(len(rounded.codes), np.int8))  # QGemm is not fused without them
    bias, bias_scale = writer.constant("bias", rounded.bias), writer.constant("bias_scale", rounded.scale * input_step)
    node = product.node
    node.resize_inputs(3)
    node.replace_input_with(1, writer.node("weight", "DequantizeLinear", codes, scale, zeros, axis=0))
    node.replace_input_with(2, writer.node("float_bias", "DequantizeLinear", bias, bias_scale, axis=0))
    if node.op_type == "Gemm":
        node.attributes["transB"] = ir.AttrInt64("transB", 1)


def _round_activation(writer: _Writer, activation: Activation, grid: Grid, rank: int, readers: Uses) -> None:
    """Gives the integer nodes in `readers` the rounded activation, and leaves all others a float of the same size."""
    value, factors = activation.value, grid.factors.view(-1, *[1] * (rank - 2))
    others = [use for use in value.uses() if use not in readers]
    step = writer.constant("step", np.array(grid.step, np.float32))
    zero = writer.constant("zero", np.array(grid.zero, np.uint8))
    if activation.source is None:
        smoothed = writer.node("smoothed", "Mul", value, writer.constant("gains", 1 / factors))
    else:
        smoothed = activation.source.outputs[0]  # passes over the clamp, which is then unused
    codes = writer.node("bytes", "QuantizeLinear", smoothed, step, zero)
    rounded = writer.node("rounded", "DequantizeLinear", codes, step, zero)
    for node, index in readers:
        node.replace_input_with(index, rounded)

    if activation.source is not None and (others or value.is_graph_output()):
        # The Mul is needed even if all factors are 1: ONNX Runtime would round, over the full int8 range, the weight of
        # a float Conv or Gemm that lay right between a DequantizeLinear and a QuantizeLinear.
        restored = writer.node("restored", "Mul", rounded, writer.constant("factors", factors))
        restored.type, restored.shape = value.type, value.shape
        restored.name, value.name = value.name, f"{writer.prefix}/smoothed"
        for node, index in others:
            node.replace_input_with(index, restored)
        for index, output in enumerate(writer.graph.outputs):
            if output is value:
                writer.graph.outputs[index] = restored
