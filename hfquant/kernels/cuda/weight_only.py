"""Multiplies float activations by packed weights. A few tokens are bound by memory, so decoding stays in registers."""

from torch import Tensor

from hfquant.formats.rotated import RotatedFormat, rotate
from hfquant.kernels.cuda import triton_guard
from hfquant.kernels.cuda.base import DecodingKernel

PACKINGS = {"row-int8": "bytes", "int8": "bytes", "int4-uniform": "nibbles", "int4": "grids"}
FEW_TOKENS = 64


class WeightOnlyKernel(DecodingKernel):
    name = "triton weight-only"

    def product(self, x: Tensor) -> Tensor:
        format, tensors = self.matrix.format, self.tensors
        if len(x) > FEW_TOKENS or "input_gain" in tensors or triton_guard.failed:
            return super().product(x)
        inputs, shifts = x, None
        if isinstance(format, RotatedFormat):
            shifts = x.float() @ tensors["offset"].float()
            inputs = rotate(x.float() * tensors["column_scale"].float()).to(x.dtype).contiguous()
        packing, group = PACKINGS[format.name], getattr(format, "group", 1)
        y = triton_guard.launch("packed_product", inputs, shifts, tensors, packing, group)
        return super().product(x) if y is None else y
