"""int8 and fp8 products through torch, padded to the shapes that CUDA accepts."""

from collections.abc import Callable

import torch
from torch import Tensor

from hfquant.formats import Matrix
from hfquant.formats.rowwise import Rowwise
from hfquant.kernels.cuda.base import DecodingKernel
from hfquant.kernels.cuda.triton_guard import launch

ALIGNMENT = 16  # of rows and columns: what _scaled_mm needs, and twice what _int_mm does
MIN_TOKENS = 32  # _int_mm needs more than 16


def pad(codes: Tensor, rows: int, columns: int) -> Tensor:
    """Pads codes with zeros to [rows, columns]. It pads their bytes, since not every float8 type supports padding."""
    if codes.shape == (rows, columns):
        return codes
    margins = (0, columns - codes.shape[1], 0, rows - len(codes))
    return torch.nn.functional.pad(codes.view(torch.uint8), margins).view(codes.dtype)


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def padded_product(multiply: Callable[[Tensor, Tensor], Tensor], tokens: Tensor, weights: Tensor) -> Tensor:
    """Returns tokens @ weights.T through aligned shapes. Unless columns need padding, only the last rows are copied."""
    count, (rows, columns) = len(tokens), weights.shape
    tokens = pad(tokens, max(MIN_TOKENS, aligned(count)), aligned(columns))
    parts = [part for part in weights.split([rows - rows % ALIGNMENT, rows % ALIGNMENT]) if len(part)]
    results = [
        multiply(tokens, pad(part, aligned(len(part)), aligned(columns)).T)[:count, : len(part)] for part in parts
    ]
    return results[0].contiguous() if len(results) == 1 else torch.cat(results, 1)


class Int8Kernel(DecodingKernel):
    name = "int8 tensor cores"

    def __init__(self, matrix: Matrix, bias: Tensor | None, triton: bool) -> None:
        super().__init__(matrix, bias)
        assert isinstance(matrix.format, Rowwise)
        self.format, self.triton, self.weights = matrix.format, triton, matrix.format.values(self.tensors)

    def product(self, x: Tensor) -> Tensor:
        codes, steps = self.round(x)
        return self.finish(padded_product(self.multiply, codes, self.weights), steps, x.dtype)

    def multiply(self, tokens: Tensor, weights: Tensor) -> Tensor:
        return torch._int_mm(tokens, weights)

    def round(self, x: Tensor) -> tuple[Tensor, Tensor]:
        dtype = torch.int8 if self.weights.dtype == torch.int8 else torch.float8_e4m3fn
        gain = self.tensors.get("input_gain")
        rounded = launch("round_tokens", x, gain, dtype, self.format.limit) if self.triton else None
        return rounded or self.format.token_codes(x, self.tensors)

    def finish(self, sums: Tensor, steps: Tensor, dtype: torch.dtype) -> Tensor:
        scale, bias = self.tensors["scale"], self.tensors.get("bias")
        if self.triton and (y := launch("scale_and_bias", sums, steps, scale, bias, dtype)) is not None:
            return y
        y = sums * steps * scale.float()
        return (y if bias is None else y + bias).to(dtype)


class Fp8Kernel(Int8Kernel):
    name = "fp8 tensor cores"

    def __init__(self, matrix: Matrix, bias: Tensor | None, triton: bool, scales_rows: bool) -> None:
        """`scales_rows` says that the GPU can apply the scales inside the product, which saves a pass."""
        super().__init__(matrix, bias, triton)
        is_aligned = not (matrix.rows % ALIGNMENT or matrix.columns % ALIGNMENT)
        self.scales_rows = scales_rows and is_aligned and self.weights.dtype == torch.float8_e4m3fn

    def product(self, x: Tensor) -> Tensor:
        if not (self.scales_rows and x.dtype == torch.bfloat16):
            return super().product(x)
        (codes, steps), scale = self.round(x), self.tensors["scale"].float()[None]
        bias = None if self.bias is None else self.tensors["bias"].to(x.dtype)
        return torch._scaled_mm(codes, self.weights.T, steps, scale, bias, out_dtype=x.dtype, use_fast_accum=True)

    def multiply(self, tokens: Tensor, weights: Tensor) -> Tensor:
        one = tokens.new_ones((), dtype=torch.float32)
        return torch._scaled_mm(tokens, weights, one, one, out_dtype=torch.float32)
