"""The C kernels, and the choice among them."""

from torch import Tensor

from hfquant.formats import Matrix
from hfquant.kernels.base import Kernel
from hfquant.kernels.cpu import library, rotated


def bind(matrix: Matrix, bias: Tensor | None) -> Kernel:
    if matrix.format.name in rotated.FORMATS and (backend := library.backend()):
        return rotated.RotatedKernel(matrix, bias, backend)
    return Kernel(matrix, bias)
