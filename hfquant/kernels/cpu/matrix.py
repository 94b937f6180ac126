"""Describes a weight matrix to C. Nothing is copied: the struct points into the tensors, and keeps them alive."""

import ctypes
from ctypes import c_int64, c_void_p

from torch import Tensor

from hfquant.formats import Format

ROTATED = ("int8", "int4", "pq", "pq-additive", "trellis")
STATIC = "int8-static"
FORMATS = (  # numbered as in matrix.h
    *ROTATED,
    STATIC,
    *("float32", "transposed float32", "pq-plain", "int4-uniform", "row-int8", "fp8 e4m3", "fp8 e5m2"),
)
SETTINGS = ("block", "centroids", "outliers", "group", "taps", "bits")


class CMatrix(ctypes.Structure):
    """Mirrors `Matrix` in matrix.h."""

    _fields_ = (
        *((name, c_int64) for name in ("format", "rows", "columns", "row_bytes")),
        *((name, c_void_p) for name in ("codes", "scale", "bias", "column_scale", "offset", "choices", "grids")),
        *((name, c_void_p) for name in ("levels", "codebook", "outlier_columns", "outlier_values")),
        *((name, c_void_p) for name in ("input_gain", "input_zero", "code_sums")),
        *((name, c_int64) for name in SETTINGS),
    )
    tensors: dict[str, Tensor]

    @property
    def name(self) -> str:
        return FORMATS[self.format]


def format_name(format: Format) -> str:
    return f"fp8 {vars(format)['kind']}" if format.name == "fp8" else format.name


def describe(format: Format, rows: int, columns: int, tensors: dict[str, Tensor]) -> CMatrix:
    """Returns the C struct of a quantized matrix, whose `tensors` `Kernel.plain_tensors` must have checked."""
    settings = {name: value for name, value in vars(format).items() if name in SETTINGS}
    return _struct(format_name(format), rows, columns, tensors["codes"].shape[1], tensors, settings)


def describe_float(weight: Tensor, bias: Tensor | None) -> CMatrix:
    """Returns the C struct of a float32 weight of [rows, columns], whose rows or columns are contiguous."""
    rows, columns = weight.shape
    name, stride = ("float32", 0) if weight.stride(1) == 1 or columns == 1 else ("transposed float32", 1)
    tensors = {"codes": weight} | ({} if bias is None else {"bias": bias})
    return _struct(name, rows, columns, weight.stride(stride) * weight.itemsize, tensors, {})


def _struct(
    name: str, rows: int, columns: int, row_bytes: int, tensors: dict[str, Tensor], settings: dict[str, int]
) -> CMatrix:
    addresses = {part: tensor.data_ptr() for part, tensor in tensors.items()}
    struct = CMatrix(FORMATS.index(name), rows, columns, row_bytes, **addresses, **settings)
    struct.tensors = tensors
    return struct
