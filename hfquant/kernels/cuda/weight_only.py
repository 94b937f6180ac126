"""Float activations times packed weights. Few tokens are bound by memory, so they read the codes and nothing more."""

from torch import Tensor

from hfquant.formats.rotated import RotatedFormat, rotate
from hfquant.kernels.cuda.base import DecodingKernel

PACKINGS = {"row-int8": "bytes", "int8": "bytes", "int4-uniform": "nibbles", "int4": "grids"}
FEW_TOKENS = 64


class WeightOnlyKernel(DecodingKernel):
    name = "triton weight-only"

    def product(self, x: Tensor) -> Tensor:
        format, tensors = self.matrix.format, self.tensors
        if len(x) > FEW_TOKENS or "input_gain" in tensors:
            return super().product(x)
        from hfquant.kernels.cuda.triton_kernels import packed_product

        shifts = None
        if isinstance(format, RotatedFormat):
            shifts = x.float() @ tensors["offset"].float()
            x = rotate(x.float() * tensors["column_scale"].float()).to(x.dtype).contiguous()
        return packed_product(x, shifts, tensors, PACKINGS[format.name], getattr(format, "group", 1))
