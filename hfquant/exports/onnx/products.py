"""Products with int8 weights, whose inputs are rounded as the graph runs, in operators that ONNX Runtime fuses.

x = rotate(x)                       a Hadamard rotation of each group of columns, which spreads outliers
peak = max |x|                      for each token, so that no token depends on its batch
y = MatMulInteger(round(127 * x / peak), codes) * scale * peak
"""

import random
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from hfquant.exports.onnx.attention import ORT_DOMAIN
from hfquant.exports.onnx.edit import Editor, Product
from hfquant.formats import Matrix
from hfquant.formats.base import split_columns
from hfquant.formats.rotated import CPU_HADAMARD
from hfquant.formats.static import PAIR_LIMIT, StaticInt8
from hfquant.formats.uniform_int4 import UniformInt4

GROUP = 32  # columns rotated together. The rotation is a float product, which costs this many multiplications a value
LEVELS, ZERO = 127, 128  # inputs are unsigned bytes, since every CPU has a fast product for those


def rotation(columns: int) -> Tensor:
    """Orthogonal, of the largest width up to GROUP that divides the columns."""
    width, coin = min(GROUP, columns & -columns), random.Random(0)
    # A smooth input resembles one row of the Hadamard matrix, and would rotate into a spike. Random signs prevent it.
    signs = torch.tensor([coin.choice((-1.0, 1.0)) for _ in range(width)])
    return signs[:, None] * CPU_HADAMARD[:width, :width].sign() / width**0.5


@dataclass
class Products:
    editor: Editor
    rounded: dict[ir.Value, tuple[ir.Value, ir.Value]] = field(default_factory=dict)  # Q, K and V share one rounding

    def in_int8(self, name: str, matrix: Tensor, products: list[Product]) -> tuple[Tensor, int]:
        """Rewrites the products by a float matrix of [rows, columns]. Returns its rounded values, and their bytes."""
        editor, turn = self.editor, rotation(matrix.shape[1])
        rotated = (matrix.unflatten(1, (-1, len(turn))) @ turn).flatten(1)
        # Without VNNI, a CPU adds neighbouring products in a saturating int16. Rounding can add 1 to a pair's sum.
        scale = torch.maximum(rotated.abs().amax(1) / 127, StaticInt8().pair_sums(rotated) / (PAIR_LIMIT - 1))
        scale = scale.clamp(min=1e-30)
        codes = (rotated / scale[:, None]).round()
        stored = editor.constant(f"{name}_codes", codes.T.to(torch.int8)), editor.constant(f"{name}_scale", scale)
        for product in products:
            inputs, peak = self._round(product.x, turn, matrix.shape[1])
            y = editor.op(
                "MatMulIntegerToFloat", inputs, stored[0], self._step, stored[1], self._zero, domain=ORT_DOMAIN
            )
            self._finish(product, editor.op("Mul", y, peak))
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

    def _round(self, x: ir.Value, turn: Tensor, columns: int) -> tuple[ir.Value, ir.Value]:
        """The codes, and each token's peak. A token of zeros divides 0 by 0, and its peak then makes the result 0."""
        if x not in self.rounded:
            assert x.shape is not None
            editor, kept = self.editor, [0] * (len(x.shape) - 1)  # to Reshape, 0 means an axis as it is
            groups = editor.op("Reshape", x, editor.integers(*kept, columns // len(turn), len(turn)))
            groups = editor.op("MatMul", groups, editor.constant(f"rotation_{len(turn)}", turn))
            rotated = editor.op("Reshape", groups, editor.integers(*kept, columns))
            # Two reductions only read the tensor, where Abs would write a copy of it.
            high, low = (editor.op(kind, rotated, editor.integers(-1)) for kind in ("ReduceMax", "ReduceMin"))
            peak = editor.op("Max", high, editor.op("Neg", low))
            codes = editor.op("QuantizeLinear", editor.op("Div", rotated, peak), self._step, self._zero)
            self.rounded[x] = codes, peak
        return self.rounded[x]

    def _finish(self, product: Product, y: ir.Value) -> None:
        self.editor.replace(product.node, y if product.bias is None else self.editor.op("Add", y, product.bias))

    @property
    def _step(self) -> ir.Value:
        return self.editor.constant("input_step", np.array(1 / LEVELS, np.float32))

    @property
    def _zero(self) -> ir.Value:
        return self.editor.constant("input_zero", np.array(ZERO, np.uint8))
