"""Products with int8 weights, whose inputs are rounded as the graph runs, in operators that ONNX Runtime fuses.

x = rotate(x)                       a Hadamard rotation of each group of columns, which spreads outliers
peak = max |x|                      for each token, so that no token depends on its batch
y = MatMulInteger(round(127 * x / peak), codes) * scale * peak

After a layer norm, `peak` may be a constant: see observe.py.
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
from hfquant.formats.static import PAIR_LIMIT, StaticInt8
from hfquant.formats.uniform_int4 import UniformInt4
from hfquant.methods.gptq import Gptq
from hfquant.methods.static import round_pairs_with_gptq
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


class Rounded(NamedTuple):
    """An input as bytes. Its values are (codes - ZERO) * step, times each token's peak if it has those."""

    codes: ir.Value
    step: ir.Value
    peaks: ir.Value | None = None


class Observed(NamedTuple):
    """What is known of the rotated inputs of some weights, by the weights' names."""

    ranges: dict[str, float]
    hessians: dict[str, Tensor]


@dataclass
class Products:
    editor: Editor
    observed: Observed
    rounded: dict[ir.Value, Rounded] = field(default_factory=dict)  # Q, K and V share one rounding

    def in_int8(self, name: str, matrix: Tensor, products: list[Product]) -> tuple[Tensor, int]:
        """Rewrites the products by a float matrix of [rows, columns]. Returns its rounded values, and their bytes."""
        editor, rotated, turn = self.editor, rotate(matrix), rotation(matrix.shape[1])
        # Without VNNI, a CPU adds neighbouring products in a saturating int16. Rounding can add 1 to a pair's sum.
        scale = torch.maximum(rotated.abs().amax(1) / 127, StaticInt8().pair_sums(rotated) / (PAIR_LIMIT - 1))
        scale = scale.clamp(min=1e-30)
        if (hessian := self.observed.hessians.get(name)) is None:
            codes = (rotated / scale[:, None]).round()
        else:
            codes = round_pairs_with_gptq(Gptq.prepare(hessian, 1, DAMPING), rotated / scale[:, None], len(hessian))
        stored = editor.constant(f"{name}_codes", codes.T.to(torch.int8)), editor.constant(f"{name}_scale", scale)
        for product in products:
            if (x := self.rounded.get(product.x)) is None:
                x = self.rounded[product.x] = self._round(product.x, name, matrix.shape[1])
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
        decoded = ((codes * scale[:, None]).unflatten(1, (-1, len(turn))) @ turn.T).flatten(1)
        return decoded, codes.numel() + scale.nbytes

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
        groups = editor.op("Reshape", x, editor.integers(*kept, columns // len(turn), len(turn)))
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

    def _finish(self, product: Product, y: ir.Value) -> None:
        self.editor.replace(product.node, y if product.bias is None else self.editor.op("Add", y, product.bias))

    @property
    def _zero(self) -> ir.Value:
        return self.editor.constant("input_zero", np.array(ZERO, np.uint8))
