"""10-bit codes, for weights that are used in float and whose 8-bit error would still be too much.

    code = 4 * high + low        high is int8, and low is from 0 to 3

A byte holds the low parts of four neighbouring columns, the first in its lowest bits.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from hfquant.formats.base import split_columns
from hfquant.targets.onnx.graph.edit import Editor

LIMIT = 511
PLACES = torch.tensor([1.0, 4.0, 16.0, 64.0])


class Packed(NamedTuple):
    high: Tensor  # int8 of [rows, columns]
    low: Tensor  # uint8 of [rows, columns / 4, 1], rounded up


def pack(codes: Tensor) -> Packed:
    """From whole numbers of [rows, columns], within ±LIMIT."""
    low = (split_columns(codes % 4, 4) * PLACES).sum(-1, keepdim=True)
    return Packed((codes / 4).floor().to(torch.int8), low.to(torch.uint8))


def unpack(editor: Editor, high: ir.Value, low: ir.Value, columns: int) -> ir.Value:
    """The codes of any rows of a `Packed`, as floats of [..., columns]."""
    four = editor.constant("four", np.array(4, np.float32))
    high, low = (editor.op("Cast", part, to=ir.DataType.FLOAT) for part in (high, low))
    shifted = editor.op("Floor", editor.op("Div", low, editor.constant("int10_places", PLACES)))
    low = editor.op("Sub", shifted, editor.op("Mul", editor.op("Floor", editor.op("Div", shifted, four)), four))
    padded = editor.integers(columns + -columns % 4)
    low = editor.op("Reshape", low, editor.op("Concat", editor.op("Shape", high, end=-1), padded, axis=0))
    if columns % 4:
        low = editor.op("Slice", low, editor.integers(0), editor.integers(columns), editor.integers(-1))
    return editor.op("Add", editor.op("Mul", high, four), low)
