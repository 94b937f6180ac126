"""Python bindings of the C library in ../csrc, and the choice of a kernel for each format."""

from functools import cache, partial

from torch import Tensor

from hfquant.formats import Matrix
from hfquant.kernels.base import Kernel
from hfquant.kernels.cpu import library, self_check
from hfquant.kernels.cpu.isolation import isolated
from hfquant.kernels.cpu.matrix import FORMATS, format_name
from hfquant.kernels.cpu.native import NativeKernel


@cache
def backend() -> library.Backend | None:
    """Returns the library with its best instruction set that passes the self-check, or None to use torch."""
    return library.choose(lambda candidate: isolated(partial(self_check.passes, candidate)))


def bind(matrix: Matrix, bias: Tensor | None) -> Kernel:
    if format_name(matrix.format) in FORMATS and (chosen := backend()):
        return NativeKernel(matrix, bias, chosen)
    return Kernel(matrix, bias)
