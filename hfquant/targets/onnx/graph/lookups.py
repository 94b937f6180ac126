"""Embedding tables in int8. The rows that are looked up are decoded, and the table never is."""

import onnx_ir as ir
import torch
from torch import Tensor

from hfquant.targets.onnx.graph.edit import Editor


def look_up_in_int8(editor: Editor, name: str, table: Tensor, lookups: list[ir.Node]) -> tuple[Tensor, int]:
    """Rewrites Gather nodes as codes[ids] * scale[ids] + mean. Returns the rounded table, and its bytes."""
    mean = table.mean(0)
    scale = ((table - mean).abs().amax(1, keepdim=True) / 127).clamp(min=1e-30)
    codes = ((table - mean) / scale).round_().to(torch.int8)
    for node in lookups:
        rows, steps = (
            editor.op("Gather", editor.constant(f"{name}_{part}", values), node.inputs[1])
            for part, values in (("codes", codes), ("scale", scale))
        )
        rows = editor.op("Mul", editor.op("Cast", rows, to=ir.DataType.FLOAT), steps)
        editor.replace(node, editor.op("Add", rows, editor.constant(f"{name}_mean", mean)))
    return codes * scale + mean, codes.nbytes + scale.nbytes + mean.nbytes
