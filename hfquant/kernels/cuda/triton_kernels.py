"""The Triton kernels, each with its launcher. Every tensor is contiguous, and a None drops its code at compile time."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

PACKED_TILE = {"TOKENS": 16, "ROWS": 32, "COLUMNS": 128}


def _on(tensor: Tensor) -> AbstractContextManager[Any]:
    """Makes the tensor's GPU the current one, where Triton launches. Under a device_map it may not be already."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


@triton.jit
def round_kernel(
    x: tl.tensor,
    gain: tl.tensor,
    codes: tl.tensor,
    steps: tl.tensor,
    columns: int,
    LIMIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Quantizes activations to int8 or e4m3, with a step for each token. Each program reads one token, once."""
    token, k = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + token * columns + k, k < columns, other=0.0).to(tl.float32)
    if gain is not None:
        values *= tl.load(gain + k, k < columns, other=0.0).to(tl.float32)
    # The maximum may skip a NaN. The sum of zeros does not, and hands it to the step.
    step = tl.maximum(tl.max(tl.abs(values)), 1e-30) / LIMIT + tl.sum(values * 0.0)
    scaled = tl.minimum(tl.maximum(values / step, -LIMIT), LIMIT)
    # Adding 1.5 * 2^23 units pushes all that is finer than a unit out of a float32. So the cast is exact, and does
    # not depend on how it would round. e4m3's unit is an eighth of the value's power of two, and at least 2^-9.
    unit = 1.0
    if LIMIT != 127:
        unit = tl.maximum((scaled.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) / 8, 2.0**-9)
    scaled = scaled + unit * 12582912.0 - unit * 12582912.0
    tl.store(codes + token * columns + k, scaled.to(codes.dtype.element_ty), k < columns)
    tl.store(steps + token, step)


def round_tokens(x: Tensor, gain: Tensor | None, dtype: torch.dtype, limit: int) -> tuple[Tensor, Tensor]:
    codes, steps = torch.empty_like(x, dtype=dtype), x.new_empty(len(x), 1, dtype=torch.float32)
    block = triton.next_power_of_2(x.shape[1])
    with _on(x):
        warps = min(32, max(4, block // 512))
        round_kernel[(len(x),)](x, gain, codes, steps, x.shape[1], limit, block, num_warps=warps)
    return codes, steps


@triton.jit
def scale_kernel(
    sums: tl.tensor, steps: tl.tensor, scale: tl.tensor, bias: tl.tensor, y: tl.tensor, rows: int, BLOCK: tl.constexpr
) -> None:
    token, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(sums + token * rows + n, n < rows).to(tl.float32) * tl.load(steps + token)
    values *= tl.load(scale + n, n < rows).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + n, n < rows).to(tl.float32)
    tl.store(y + token * rows + n, values.to(y.dtype.element_ty), n < rows)


def scale_and_bias(sums: Tensor, steps: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    y, (count, rows) = torch.empty_like(sums, dtype=dtype), sums.shape
    with _on(y):
        scale_kernel[(count, triton.cdiv(rows, 1024))](sums, steps, scale, bias, y, rows, 1024)
    return y


@triton.jit
def packed_kernel(
    x: tl.tensor,
    shifts: tl.tensor,
    codes: tl.tensor,
    scale: tl.tensor,
    choices: tl.tensor,
    grids: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    tokens: int,
    rows: int,
    columns: tl.constexpr,
    row_bytes: tl.constexpr,
    PACKING: tl.constexpr,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Computes one [ROWS, TOKENS] tile of a product, decoding [ROWS, COLUMNS] weights at a time in registers."""
    n = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    t = (tl.program_id(1) * TOKENS + tl.arange(0, TOKENS))[None, :]
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    for start in range(0, columns, COLUMNS):
        along = start + tl.arange(0, COLUMNS)
        inputs = tl.load(x + t * columns + along[:, None], (t < tokens) & (along[:, None] < columns), other=0.0)
        k = along[None, :]
        inside = (n < rows) & (k < columns)
        if PACKING == "bytes":
            weights = tl.load(codes + n * row_bytes + k, inside, other=0).to(tl.float32)
        elif PACKING == "nibbles":
            at = (start // 2 + tl.arange(0, COLUMNS // 2))[None, :]
            pairs = tl.load(codes + n * row_bytes + at, (n < rows) & (at < row_bytes), other=0)
            levels = tl.interleave(pairs & 15, pairs >> 4).to(tl.float32) - 8
            steps = tl.load(scale + n * tl.cdiv(columns, GROUP) + k // GROUP, inside, other=0.0)
            weights = levels * steps.to(tl.float32)
        else:
            shift = k // 32 % 2 * 4
            level = tl.load(codes + n * row_bytes + k // 64 * 32 + k % 32, inside, other=0).to(tl.int32) >> shift & 15
            grid = tl.load(choices + n * (row_bytes // 32) + k // 64, inside, other=0).to(tl.int32) >> shift & 15
            weights = tl.load(grids + grid * 16 + level).to(tl.float32)
        sums = tl.dot(weights.to(inputs.dtype), inputs, sums, input_precision="ieee")
    if PACKING != "nibbles":
        sums *= tl.load(scale + n, n < rows).to(tl.float32)
    if shifts is not None:
        sums += tl.load(shifts + t, t < tokens)
    if bias is not None:
        sums += tl.load(bias + n, n < rows).to(tl.float32)
    tl.store(y + t * rows + n, sums.to(y.dtype.element_ty), (n < rows) & (t < tokens))


def packed_product(x: Tensor, shifts: Tensor | None, tensors: dict[str, Tensor], packing: str, group: int) -> Tensor:
    (count, columns), (rows, row_bytes) = x.shape, tensors["codes"].shape
    y, parts = x.new_empty(count, rows), map(tensors.get, ("codes", "scale", "choices", "grids", "bias"))
    grid = triton.cdiv(rows, PACKED_TILE["ROWS"]), triton.cdiv(count, PACKED_TILE["TOKENS"])
    with _on(x):
        packed_kernel[grid](x, shifts, *parts, y, count, rows, columns, row_bytes, packing, group, **PACKED_TILE)
    return y
