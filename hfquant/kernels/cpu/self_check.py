"""Checks in about a millisecond that the compiled kernels give exact answers on this CPU."""

import torch

from hfquant.formats import Matrix
from hfquant.formats.int8 import Int8
from hfquant.formats.rotated import rotate
from hfquant.formats.rowwise import RowInt8
from hfquant.formats.static import StaticInt8
from hfquant.kernels.cpu.library import Backend
from hfquant.kernels.cpu.native import NativeKernel

ROWS, COLUMNS, TOKENS = 43, 128, 37


def passes(backend: Backend) -> bool:
    """Whether the backend's products are exact, on the extreme codes and on inputs that quantize without error."""
    codes = (torch.arange(ROWS * COLUMNS).view(ROWS, COLUMNS) * 7 % 41 - 20).to(torch.int8)
    codes[:, 0:4] = torch.tensor([127, -127, -127, 1])
    integers = (torch.arange(TOKENS * COLUMNS).view(TOKENS, COLUMNS) * 5 % 31 - 15).to(torch.float32)
    integers[:, ::64] = 63
    ones, shared = integers.new_ones(COLUMNS), {"codes": codes, "scale": integers.new_ones(ROWS)}
    dynamic = Matrix(Int8(), ROWS, COLUMNS, shared | {"column_scale": ones, "offset": 0 * ones})
    ranges = {"input_gain": ones, "input_zero": torch.tensor([192], dtype=torch.uint8)}
    static = Matrix(StaticInt8(), ROWS, COLUMNS, shared | ranges | {"code_sums": codes.sum(1).int()})
    rowwise = Matrix(RowInt8(weight_only=True), ROWS, COLUMNS, shared)
    expected = integers @ codes.float().T
    return all(
        torch.equal(NativeKernel(matrix, None, backend).linear(x[:count]), expected[:count])
        for matrix, x in ((dynamic, rotate(integers)), (static, integers), (rowwise, integers))
        for count in (1, TOKENS)
    )
