"""Finds how a graph uses a weight, and replaces a node with new ones."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor


class Product(NamedTuple):
    """A node that computes x @ matrix.T + bias."""

    node: ir.Node
    is_transposed: bool  # whether the weight is stored as [columns, rows]
    bias: ir.Value | None

    @property
    def x(self) -> ir.Value:
        assert self.node.inputs[0] is not None
        return self.node.inputs[0]


def uses_of(weight: ir.Value) -> list[Product] | list[ir.Node] | None:
    """The products by a weight, or the Gather nodes that look its rows up. None if it has another use, or both."""
    products, lookups = [], []
    for node, place in weight.uses():
        if node.op_type == "Gather" and place == 0 and node.attributes.get_int("axis", 0) == 0:
            lookups.append(node)
        elif node.op_type == "Transpose" and list(node.attributes.get_ints("perm", [1, 0])) == [1, 0]:
            products += [_product(*use, is_transposed=False) for use in node.outputs[0].uses()]
        else:
            products.append(_product(node, place, is_transposed=True))
    known = [product for product in products if product]
    if len(known) < len(products) or len({product.is_transposed for product in known}) + bool(lookups) != 1:
        return None
    return known or lookups


def _product(node: ir.Node, place: int, is_transposed: bool) -> Product | None:
    x, get = node.inputs[0], node.attributes
    if place != 1 or x is None or x.shape is None or len(x.shape) < 2 or x.dtype != ir.DataType.FLOAT:
        return None
    if node.op_type == "MatMul":
        return Product(node, is_transposed, None)
    if (
        node.op_type == "Gemm"
        and not get.get_int("transA")
        and get.get_float("alpha", 1) == get.get_float("beta", 1) == 1
    ):
        return Product(node, is_transposed != bool(get.get_int("transB")), (*node.inputs, None)[2])
    return None


def added_bias(product: Product, rows: int) -> tuple[ir.Node, ir.Value] | None:
    """The Add that alone reads a product, and the constant of [rows] that it adds."""
    y = product.node.outputs[0]
    readers = y.consumers()
    if product.bias is not None or y.is_graph_output() or [node.op_type for node in readers] != ["Add"]:
        return None
    bias = readers[0].inputs[readers[0].inputs[0] is y]
    return (readers[0], bias) if bias is not None and bias.is_initializer() and bias.shape == (rows,) else None


def is_normalised(x: ir.Value | None) -> bool:
    """Whether it is a layer norm's output. The exporter writes a dropout as Identity."""
    if x is None or (node := x.producer()) is None:
        return False
    return is_normalised(node.inputs[0]) if node.op_type == "Identity" else node.op_type == "LayerNormalization"


class Editor:
    """Adds nodes in front of the one that they replace."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self.pending = graph, list[ir.Node]()

    def constant(self, name: str, values: Tensor | np.ndarray) -> ir.Value:
        """An initializer. Constants of one name are one constant."""
        if name not in self.graph.initializers:
            array = values.contiguous().numpy() if isinstance(values, Tensor) else values
            self.graph.register_initializer(ir.val(name, const_value=ir.tensor(array, name=name)))
        return self.graph.initializers[name]

    def integers(self, *values: int) -> ir.Value:
        return self.constant(f"integers_{'_'.join(map(str, values))}", torch.tensor(values))

    def op(self, kind: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any) -> ir.Value:
        self.pending.append(node := ir.node(kind, inputs, attributes, domain=domain))
        return node.outputs[0]

    def replace(self, node: ir.Node, result: ir.Value) -> None:
        ir.convenience.replace_nodes_and_values(self.graph, node, [node], self.pending, node.outputs, [result])
        self.pending = []
