"""Products with int8 weights, whose inputs are rounded as the graph runs, in operators that ONNX Runtime fuses.

x = rotate(x * gain)                a Hadamard rotation of each group of columns, which spreads outliers
peak = max |x|                      for each token, so that no token depends on its batch
y = MatMulInteger(round(127 * x / peak), codes) * scale * peak

observe.py says which inputs have a `gain`, and when `peak` is a constant. The layers that fragile.py picks are
multiplied in float.
"""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from hfquant.formats import Matrix
from hfquant.formats.base import split_columns
from hfquant.formats.rotated import CPU_HADAMARD
from hfquant.formats.static import StaticInt8
from hfquant.formats.uniform_int4 import UniformInt4
from hfquant.methods.gptq import Gptq
from hfquant.methods.static import pair_scales, round_pairs_with_gptq
from hfquant.targets.onnx.graph import int10
from hfquant.targets.onnx.graph.attention import ORT_DOMAIN
from hfquant.targets.onnx.graph.edit import Editor, Product, added_bias, is_normalised

GROUP = 32  # columns rotated together. The rotation is a float product, which costs this many multiplications a value
LEVELS, ZERO = 127, 128  # inputs are unsigned bytes, since every CPU has a fast product for those
DAMPING = 0.1


def rotation(columns: int) -> Tensor:
    """Orthogonal, of the largest width up to GROUP that divides the columns."""
    width, coin = min(GROUP, columns & -columns), random.Random(0)
    # A smooth input resembles one row of the Hadamard matrix, and would rotate into a spike. Random signs prevent it.
    signs = torch.tensor([coin.choice((-1.0, 1.0)) for _ in range(width)])
    return signs[:, None] * CPU_HADAMARD[:width, :width].sign() / width**0.5


def rotate(x: Tensor) -> Tensor:
    turn = rotation(x.shape[-1])
    return (x.unflatten(-1, (-1, len(turn))) @ turn).flatten(-2)


def unrotate(x: Tensor) -> Tensor:
    turn = rotation(x.shape[-1])
    return (x.unflatten(-1, (-1, len(turn))) @ turn.T).flatten(-2)


def unrotated(editor: Editor, x: ir.Value, columns: int) -> ir.Value:
    """Adds the nodes that do what `unrotate` does, to an x of [..., columns]."""
    turn = rotation(columns)
    groups = editor.op("Reshape", x, editor.integers(-1, len(turn)))
    groups = editor.op("MatMul", groups, editor.constant(f"unrotation_{len(turn)}", turn.T))
    return editor.op("Reshape", groups, editor.op("Shape", x))


class Rounded(NamedTuple):
    """An input as bytes. Its values are (codes - ZERO) * step, times each token's peak if it has those."""

    codes: ir.Value
    step: ir.Value
    peaks: ir.Value | None = None


class Observed(NamedTuple):
    """What is known of some weights' inputs, by the weights' names. Ranges and Hessians are of rotate(x * gain)."""

    gains: dict[str, Tensor]
    ranges: dict[str, float]
    hessians: dict[str, Tensor]
    fragile: set[str]


@dataclass
class Products:
    editor: Editor
    observed: Observed
    rounded: dict[tuple[ir.Value, bytes], Rounded] = field(default_factory=dict)  # Q, K and V share one rounding

    def in_int8(self, name: str, matrix: Tensor, products: list[Product]) -> tuple[Tensor, int]:
        """Rewrites the products by a float matrix of [rows, columns]. Returns its rounded values, and their bytes."""
        editor, gain = self.editor, self._gain(name)
        rotated = rotate(matrix / gain)
        # Without VNNI, a CPU adds neighbouring products in a saturating int16.
        scale = pair_scales(rotated, StaticInt8()).clamp(min=1e-30)
        if (hessian := self.observed.hessians.get(name)) is None:
            codes = (rotated / scale[:, None]).round()
        else:
            codes = round_pairs_with_gptq(Gptq.prepare(hessian, 1, DAMPING), rotated / scale[:, None], len(hessian))
        stored = editor.constant(f"{name}_codes", codes.T.to(torch.int8)), editor.constant(f"{name}_scale", scale)
        for product in products:
            if (x := self.rounded.get(key := (product.x, gain.numpy().tobytes()))) is None:
                x = self.rounded[key] = self._round(product.x, name, matrix.shape[1])
            operands = (x.codes, stored[0], x.step, stored[1], self._zero)
            if x.peaks is not None:
                y = editor.op("MatMulIntegerToFloat", *operands, domain=ORT_DOMAIN)
                self._finish(product, editor.op("Mul", y, x.peaks))
            elif (added := added_bias(product, len(matrix))) is not None:
                adder, bias = added
                editor.replace(adder, editor.op("MatMulIntegerToFloat", *operands, None, bias, domain=ORT_DOMAIN))
                editor.graph.remove(product.node, safe=True)
            else:
                self._finish(product, editor.op("MatMulIntegerToFloat", *operands, domain=ORT_DOMAIN))
        return unrotate(codes * scale[:, None]) * gain, codes.numel() + scale.nbytes

    def in_int10(self, name: str, matrix: Tensor, products: list[Product]) -> tuple[Tensor, int]:
        """Keeps the products in float. ONNX Runtime folds the nodes that decode the matrix, once, as it loads them."""
        editor, gain, columns = self.editor, self._gain(name), matrix.shape[1]
        rotated = rotate(matrix / gain)
        scale = (rotated.abs().amax(1, keepdim=True) / int10.LIMIT).clamp(min=1e-30)
        codes = (rotated / scale).round_()

        def round_column(column: int, values: Tensor) -> Tensor:
            codes[:, column] = rounded = values.round().clamp_(-int10.LIMIT, int10.LIMIT)
            return rounded

        if (hessian := self.observed.hessians.get(name)) is not None:
            Gptq.prepare(hessian, 1, DAMPING).round_columns(rotated / scale, round_column)
        packed = int10.pack(codes)
        high, low = editor.constant(f"{name}_high", packed.high), editor.constant(f"{name}_low", packed.low)
        weight = editor.op("Mul", int10.unpack(editor, high, low, columns), editor.constant(f"{name}_scale", scale))
        weight = editor.op("Transpose", self._times_gain(unrotated(editor, weight, columns), name), perm=[1, 0])
        for product in products:
            self._finish(product, editor.op("MatMul", product.x, weight))
        return unrotate(codes * scale) * gain, packed.high.nbytes + packed.low.nbytes + scale.nbytes

    def in_int4(self, name: str, matrix: Matrix, products: list[Product]) -> tuple[Tensor, int]:
        """MatMulNBits holds int4-uniform's own codes and scales. It rounds its inputs to 8 bits in the same groups."""
        assert isinstance(matrix.format, UniformInt4)
        editor, group = self.editor, matrix.format.group
        codes, scale = split_columns(matrix.parts["codes"], group // 2), matrix.parts["scale"].float()
        stored = editor.constant(f"{name}_codes", codes), editor.constant(f"{name}_scale", scale.flatten())
        sizes = {"K": matrix.columns, "N": matrix.rows, "bits": 4, "block_size": group, "accuracy_level": 4}
        for product in products:
            self._finish(product, editor.op("MatMulNBits", product.x, *stored, domain=ORT_DOMAIN, **sizes))
        return matrix.decode(), codes.nbytes + scale.nbytes

    def _round(self, x: ir.Value, name: str, columns: int) -> Rounded:
        """A token of zeros divides 0 by 0, and its peak then makes the result 0."""
        assert x.shape is not None
        editor, turn, kept = self.editor, rotation(columns), [0] * (len(x.shape) - 1)  # Reshape keeps an axis of 0
        groups = editor.op(
            "Reshape", self._times_gain(x, name), editor.integers(*kept, columns // len(turn), len(turn))
        )
        groups = editor.op("MatMul", groups, editor.constant(f"rotation_{len(turn)}", turn))
        rotated = editor.op("Reshape", groups, editor.integers(*kept, columns))
        if (peak := self.observed.ranges.get(name)) and is_normalised(x):
            step = editor.constant(f"{name}_input_step", np.array(peak / LEVELS, np.float32))
            return Rounded(editor.op("QuantizeLinear", rotated, step, self._zero), step)
        # Two reductions only read the tensor, where Abs would write a copy of it.
        high, low = (editor.op(kind, rotated, editor.integers(-1)) for kind in ("ReduceMax", "ReduceMin"))
        peaks = editor.op("Max", high, editor.op("Neg", low))
        step = editor.constant("input_step", np.array(1 / LEVELS, np.float32))
        return Rounded(editor.op("QuantizeLinear", editor.op("Div", rotated, peaks), step, self._zero), step, peaks)

    def _gain(self, name: str) -> Tensor:
        return self.observed.gains.get(name, torch.ones(1))

    def _times_gain(self, x: ir.Value, name: str) -> ir.Value:
        gain = self.observed.gains.get(name)
        return x if gain is None else self.editor.op("Mul", x, self.editor.constant(f"{name}_gain", gain))

    def _finish(self, product: Product, y: ir.Value) -> None:
        self.editor.replace(product.node, y if product.bias is None else self.editor.op("Add", y, product.bias))

    @property
    def _zero(self) -> ir.Value:
        return self.editor.constant("input_zero", np.array(ZERO, np.uint8))
