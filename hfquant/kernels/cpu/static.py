"""Calls the C kernel of int8-static."""

import ctypes
from ctypes import c_int64, c_void_p

from torch import Tensor

from hfquant.formats import Matrix
from hfquant.formats.static import StaticInt8
from hfquant.kernels.base import Window
from hfquant.kernels.cpu.library import Backend
from hfquant.kernels.cpu.native import PRODUCT_ARGUMENTS, NativeKernel, c_windows, is_plain
from hfquant.kernels.epilogue import Epilogue


class CMatrix(ctypes.Structure):
    """`StaticMatrix` in static.h."""

    _fields_ = (
        *((name, c_int64) for name in ("rows", "channels", "taps")),
        *((name, c_void_p) for name in ("codes", "scale", "code_sums", "input_gain", "input_zero", "bias")),
    )


class StaticKernel(NativeKernel):
    convolves = True

    def __init__(self, matrix: Matrix, bias: Tensor | None, backend: Backend) -> None:
        super().__init__(matrix, bias, backend)
        assert isinstance(matrix.format, StaticInt8)
        self.taps, self.channels = matrix.format.taps, self.columns // matrix.format.taps
        self.describe_to_c(CMatrix, rows=self.rows, channels=self.channels, taps=self.taps)
        self.c_product, self.linear_extras = backend.library.hfquant_static_product, (None,)
        self.c_product.argtypes = [*PRODUCT_ARGUMENTS, c_void_p]

    def linear(self, x: Tensor, epilogue: Epilogue | None = None) -> Tensor:
        if self.taps == 1:
            return super().linear(x, epilogue)
        # Patches that were gathered already are images with one window each.
        images = x.reshape(-1, self.taps, self.channels).mT[:, :, None].float()
        y = self.convolve(images, Window(1), Window(self.taps)) if x.shape[-1] == self.columns else None
        if y is None:
            return super(NativeKernel, self).linear(x, epilogue)
        y = y.view(*x.shape[:-1], self.rows).to(x.dtype)
        return epilogue.apply(y) if epilogue else y

    def convolve(self, x: Tensor, down: Window, across: Window, epilogue: Epilogue | None = None) -> Tensor | None:
        fits = is_plain(x) and x.shape[1] == self.channels and down.kernel * across.kernel == self.taps
        if not (fits and (windows := c_windows(x, down, across))):
            return None
        y = x.new_empty(len(x), self.rows, down.outputs(x.shape[2]), across.outputs(x.shape[3]))
        return self.product(x, y, len(x), epilogue, (windows,))
