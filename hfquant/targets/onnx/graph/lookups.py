"""Embedding tables in 8 or 10 bits. The rows that are looked up are decoded, and the table never is."""

import onnx_ir as ir
import torch
from torch import Tensor

from hfquant.targets.onnx.graph import int10
from hfquant.targets.onnx.graph.edit import Editor
from hfquant.targets.onnx.graph.products import rotate, unrotate, unrotated


def look_up(editor: Editor, name: str, table: Tensor, lookups: list[ir.Node], in_int10: bool) -> tuple[Tensor, int]:
    """Rewrites Gather nodes as codes[ids] * scale[ids] + mean. Returns the rounded table, and its bytes.

    10-bit rows are also rotated, since those of the tokens that become attention sinks hold outliers.
    """
    mean, columns = table.mean(0), table.shape[1]
    centred = rotate(table - mean) if in_int10 else table - mean
    scale = (centred.abs().amax(1, keepdim=True) / (int10.LIMIT if in_int10 else 127)).clamp(min=1e-30)
    codes = (centred / scale).round_()
    parts = {"scale": scale} | (int10.pack(codes)._asdict() if in_int10 else {"codes": codes.to(torch.int8)})
    for node in lookups:
        found = {
            part: editor.op("Gather", editor.constant(f"{name}_{part}", values), node.inputs[1])
            for part, values in parts.items()
        }
        if in_int10:
            rows = unrotated(editor, int10.unpack(editor, found["high"], found["low"], columns), columns)
        else:
            rows = editor.op("Cast", found["codes"], to=ir.DataType.FLOAT)
        rows = editor.op("Mul", rows, found["scale"])
        editor.replace(node, editor.op("Add", rows, editor.constant(f"{name}_mean", mean)))
    rounded = (unrotate(codes) if in_int10 else codes) * scale + mean
    return rounded, sum(part.nbytes for part in parts.values()) + mean.nbytes
