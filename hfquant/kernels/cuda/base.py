"""What the GPU kernels share. None of them reads a value on the host, so CUDA graphs can capture them.

Nor may a tensor that is made during a product outlive it. `torch.compile(mode="reduce-overhead")` warms up inside its
graphs' memory pool, and raises if it finds anything there but the outputs.
"""

from torch import Tensor
from torch.nn import functional

from hfquant.formats import Matrix
from hfquant.kernels.base import Kernel


class DecodingKernel(Kernel):
    """Decodes the whole matrix for each product, since a GPU would spend longer launching chunks."""

    name = "decode"

    def __init__(self, matrix: Matrix, bias: Tensor | None) -> None:
        super().__init__(matrix, bias)
        self.tensors = self.plain_tensors(widen=False)

    def linear(self, x: Tensor) -> Tensor:
        rows, columns = self.matrix.rows, self.matrix.columns
        if (
            x.shape[-1] != columns
            or not (x.numel() and x.is_floating_point())
            or x.device != self.tensors["codes"].device
        ):
            return super().linear(x)  # the reference kernel handles it, or raises torch's usual error
        return self.product(x.reshape(-1, columns).contiguous()).view(*x.shape[:-1], rows)

    def product(self, x: Tensor) -> Tensor:
        """Multiplies contiguous [tokens, columns] to contiguous [tokens, rows], of the same dtype."""
        inputs = self.matrix.format.round_inputs(x, self.matrix.parts).to(x.dtype)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return functional.linear(inputs, self.matrix.decode().to(x.dtype), bias)
