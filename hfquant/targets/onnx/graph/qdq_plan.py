"""Finds the nodes of a float graph that can run on integers, and the tensors that pass between them as bytes.

Those are the chosen convolutions and Gemms, and the sums, pools and reshapes that join one to the next. Every such
tensor has its channels on axis 1.
"""

from dataclasses import dataclass, field
from math import inf, prod

import numpy as np
import onnx_ir as ir

from hfquant.formats.static import MAX_COLUMNS
from hfquant.targets.onnx.graph.trace import PREFIX


@dataclass(eq=False)
class Activation:
    """A tensor that is held in uint8."""

    value: ir.Value
    source: ir.Node | None = None  # the integer node that writes it; None if it is rounded from a float tensor
    inputs: list["Activation"] = field(default_factory=list)  # of `source`
    clamp: ir.Node | None = None  # a Relu or Clip between `source` and `value`, which saturating to uint8 replaces
    ceiling: float = inf  # the clamp's upper bound

    @property
    def is_selection(self) -> bool:
        """Whether it only picks or rearranges its input's bytes, and so must keep their scale."""
        return self.source is not None and self.source.op_type in ("MaxPool", "Flatten", "Reshape")


@dataclass(eq=False)
class Product:
    """A Conv or a Gemm whose weight is to be int8."""

    name: str  # the parameter's
    node: ir.Node
    input: Activation
    output: Activation | None  # None for a Gemm, whose integer kernel can write floats

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def weight(self) -> np.ndarray:
        """[outputs, channels in a group, *kernel]"""
        return _weight(self.node)

    @property
    def bias(self) -> np.ndarray:
        bias = _constant(self.node, 2)
        return np.zeros(len(self.weight), np.float32) if bias is None else bias


@dataclass(frozen=True)
class Plan:
    products: list[Product]
    activations: list[Activation]  # in the graph's order

    def families(self) -> list[list[Activation]]:
        """The sets of activations that no product separates. A channel can only be rescaled in all of a set at once."""
        outputs = {product.output for product in self.products}
        family = {activation: [activation] for activation in self.activations}
        for activation in self.activations:
            for other in [] if activation in outputs else activation.inputs:
                if family[other] is not family[activation]:
                    joined = family[other] + family[activation]
                    family.update(dict.fromkeys(joined, joined))
        return [members for activation, members in family.items() if members[0] is activation]


def plan_integers(graph: ir.Graph, weights: set[str]) -> Plan:
    """Also turns means over whole images into GlobalAveragePool, which unlike ReduceMean has an integer kernel."""
    names = {node: name for node in graph if (name := _weight_name(node)) and name in weights}
    if names:
        for node in list(graph):
            _mean_to_pool(graph, node)

    # A tensor that leads to no product stays float: rounding it would lose precision and gain little.
    wanted: set[ir.Value | None] = set()
    for node in reversed(graph):
        if node in names:
            wanted.add(node.inputs[0])
        elif node.outputs[0] in wanted:
            wanted.update(node.inputs[:1] if _ceiling(node) else _carried(node))

    products = []
    held: dict[ir.Value, Activation] = {}
    for node in graph:
        if node in names and (value := node.inputs[0]) is not None:
            source = held.setdefault(value, Activation(value))
            output = _written_by(node, [source]) if node.op_type == "Conv" else None
            products.append(Product(names[node], node, source, output))
        elif node.outputs[0] in wanted and (carried := _carried(node)) and all(value in held for value in carried):
            output = _written_by(node, [held[value] for value in carried])
        else:
            continue
        if output:
            held[output.value] = output
    return Plan(products, list(held.values()))


def _constant(node: ir.Node, index: int) -> np.ndarray | None:
    value = node.inputs[index] if index < len(node.inputs) else None
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _has_input(node: ir.Node, index: int) -> bool:
    return index < len(node.inputs) and node.inputs[index] is not None


def _dimensions(value: ir.Value | None) -> list[int | None]:
    """None for a size that varies. An unknown shape has no dimensions."""
    if value is None or value.shape is None:
        return []
    return [size if isinstance(size, int) else None for size in value.shape]


def _weight(node: ir.Node) -> np.ndarray:
    weight = _constant(node, 1)
    assert weight is not None
    return weight.T if node.op_type == "Gemm" and not node.attributes.get_int("transB", 0) else weight


def _weight_name(node: ir.Node) -> str | None:
    """The name of the parameter by which `node` multiplies, if an integer kernel can take the node's place."""
    if node.op_type not in ("Conv", "Gemm") or (value := node.inputs[1]) is None or not value.is_initializer():
        return None
    weight, bias, options = _weight(node), _constant(node, 2), node.attributes
    is_plain = options.get_float("alpha", 1) == options.get_float("beta", 1) == 1 and not options.get_int("transA", 0)
    has_plain_bias = not _has_input(node, 2) or (bias is not None and bias.shape == weight.shape[:1])
    fits = weight.dtype == np.float32 and prod(weight.shape[1:]) <= MAX_COLUMNS
    return str(value.name).removeprefix(PREFIX) if is_plain and has_plain_bias and fits else None


def _carried(node: ir.Node) -> list[ir.Value]:
    """The inputs whose channels become the output's, if `node` can run on bytes and commutes with a channel's scale."""
    inputs = [value for value in node.inputs[: 2 if node.op_type == "Add" else 1] if value is not None]
    shapes, result = list(map(_dimensions, inputs)), _dimensions(node.outputs[0])
    if len(result) < 2 or result[1] is None or any(shape[1:2] != result[1:2] for shape in shapes):
        return []
    if node.op_type in ("Flatten", "Reshape"):
        return inputs if set(shapes[0][2:] + result[2:]) <= {1} else []
    is_known = node.op_type in ("Add", "MaxPool", "GlobalAveragePool") and len(node.outputs) == 1
    return inputs if is_known and all(len(shape) == len(result) for shape in shapes) else []


def _ceiling(node: ir.Node) -> float | None:
    """The upper bound of a node that clamps from 0 up to a positive constant."""
    if node.op_type == "Relu":
        return inf
    if node.op_type != "Clip" or _constant(node, 1) != 0:
        return None
    high = _constant(node, 2) if _has_input(node, 2) else np.array(inf)
    return float(high) if high is not None and high > 0 else None


def _written_by(node: ir.Node, inputs: list[Activation]) -> Activation:
    plain = Activation(node.outputs[0], node, inputs)
    readers = plain.value.consumers()
    if len(readers) == 1 and not (plain.is_selection or plain.value.is_graph_output()):
        clamp = readers[0]
        if clamp.graph is node.graph and (ceiling := _ceiling(clamp)):
            return Activation(clamp.outputs[0], node, inputs, clamp, ceiling)
    return plain


def _mean_to_pool(graph: ir.Graph, node: ir.Node) -> None:
    if node.op_type != "ReduceMean" or (axes := _constant(node, 1)) is None:
        return
    image, mean = node.inputs[0], node.outputs[0]
    sizes = _dimensions(image)
    if len(sizes) != 4 or sorted(axes % 4) != [2, 3] or mean.dtype != ir.DataType.FLOAT:
        return
    nodes = [ir.node("GlobalAveragePool", [image], name=f"{mean.name}/pool")]
    pooled = nodes[0].outputs[0]
    pooled.name, pooled.type, pooled.shape = f"{mean.name}/pooled", mean.type, ir.Shape([*sizes[:2], 1, 1])
    if not node.attributes.get_int("keepdims", 1):
        nodes.append(ir.node("Flatten", [pooled], name=f"{mean.name}/flatten"))
    ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, [mean], nodes[-1].outputs)
