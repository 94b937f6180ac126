"""From a float model to a quantized ONNX file: export, rewrite the products and the embeddings, tidy, and save."""

from pathlib import Path
from typing import Literal, cast

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from torch import nn

from hfquant.common.progress import log, track
from hfquant.formats import Matrix
from hfquant.methods.base import require_finite
from hfquant.report.results import Layer
from hfquant.targets.onnx.graph.attention import ORT_DOMAIN
from hfquant.targets.onnx.graph.edit import Editor, Product, uses_of
from hfquant.targets.onnx.graph.lookups import look_up
from hfquant.targets.onnx.graph.observe import observe_inputs
from hfquant.targets.onnx.graph.products import Observed, Products
from hfquant.targets.onnx.graph.trace import PREFIX, trace
from hfquant.tasks import Batch, Task

LARGEST_FILE = 2_000_000_000  # bytes; protobuf's limit is 2 GiB

Choice = Literal["dynamic", "static"] | Matrix


def write_onnx(
    model: nn.Module, task: Task, weights: dict[str, Choice], calibration: list[Batch], path: Path
) -> list[Layer]:
    """Returns the weights that it quantized. One that the graph uses in a way with no quantized form stays float."""
    log.info("Exporting the graph")
    exported = trace(model, task)
    exported.opset_imports[ORT_DOMAIN] = 1
    passes.RemoveUnusedNodesPass()(exported)
    rewritten: dict[str, Choice] = {name: choice for name, choice in weights.items() if choice != "static"}
    static = weights.keys() - rewritten.keys()
    dynamic = set() if static else {name for name, choice in weights.items() if choice == "dynamic"}
    layers = _rewrite(exported.graph, model, rewritten, observe_inputs(model, task, dynamic, calibration))
    optimizer.optimize_ir(exported)
    _keep_norms_apart(exported.graph)
    if static:
        from hfquant.targets.onnx.graph.qdq import to_qdq

        names = [str(value.name) for value in exported.graph.inputs]
        layers += to_qdq(exported, static, [{n: batch.arguments[n].numpy() for n in names} for batch in calibration])
    _save(exported, path)
    return layers


def _rewrite(graph: ir.Graph, model: nn.Module, weights: dict[str, Choice], observed: Observed) -> list[Layer]:
    editor, layers = Editor(graph), []
    products, parameters = Products(editor, observed), dict(model.named_parameters(remove_duplicate=False))
    in_graph = {id(parameters[name]): PREFIX + name for name in parameters if PREFIX + name in graph.initializers}
    found = [(graph.initializers[in_graph[id(parameters[n])]], n) for n in weights if id(parameters[n]) in in_graph]
    for value, name in track(found, "Quantizing the graph"):
        weight, choice = parameters[name].detach(), weights[name]
        if weight.ndim != 2 or (uses := uses_of(value)) is None:
            continue
        require_finite(name, weight)
        if not isinstance(uses[0], Product):
            in_int10 = bool(observed.fragile)  # a table's error reaches every layer
            format = "int10" if in_int10 else "int8"
            rounded, size = look_up(editor, name, weight, cast(list[ir.Node], uses), in_int10)
        else:
            uses, weight = cast(list[Product], uses), weight.T if uses[0].is_transposed else weight
            if isinstance(choice, Matrix):
                format, (rounded, size) = choice.format.label, products.in_int4(name, choice, uses)
            elif name in observed.fragile:
                format, (rounded, size) = "int10", products.in_int10(name, weight, uses)
            else:
                format, (rounded, size) = "int8", products.in_int8(name, weight, uses)
        error = float(torch.dist(rounded, weight) / weight.norm().clamp(min=1e-20))
        layers.append(Layer(name=name, format=format, weights=weight.numel(), bytes=size, error=round(error, 6)))
    graph.sort()
    return layers


def _keep_norms_apart(graph: ir.Graph) -> None:
    """ONNX Runtime would fuse an Add and a norm into SkipLayerNormalization, which is much slower than the two."""
    for node in graph:
        x = node.inputs[0] if node.op_type == "LayerNormalization" else None
        if x is not None and (residual := x.producer()) is not None and residual.op_type == "Add":
            residual.op_type = "Sum"


def _save(exported: ir.Model, path: Path) -> None:
    """The exporter notes each node's Python stack, which holds this machine's paths, so the notes are dropped."""
    for tidy in (passes.RemoveUnusedNodesPass, passes.NameFixPass, passes.ClearMetadataAndDocStringPass):
        tidy()(exported)
    graph = exported.graph
    for value in (*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)):
        value.metadata_props.clear()
    size = sum(value.const_value.nbytes for value in graph.initializers.values() if value.const_value is not None)
    path.parent.mkdir(parents=True, exist_ok=True)
    ir.save(exported, path, external_data=f"{path.name}_data" if size > LARGEST_FILE else None)
