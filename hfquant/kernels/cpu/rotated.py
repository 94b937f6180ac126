"""Calls the C kernels of the rotated formats. Nothing reaches them unchecked."""

import ctypes
from ctypes import c_int, c_int64, c_void_p
from dataclasses import asdict

import torch
from torch import Tensor

from hfquant.formats import Matrix
from hfquant.kernels.base import PLAIN_TENSORS, Kernel
from hfquant.kernels.cpu.library import INSTRUCTION_SETS, Backend

FORMATS = ("int8", "int4", "pq")  # numbered as in rotated.c


class CMatrix(ctypes.Structure):
    """`Matrix` in rotated.h."""

    _fields_ = (
        *((name, c_int64) for name in ("format", "rows", "columns")),
        *((name, c_void_p) for name in ("codes", "scale", "column_scale", "offset", "bias", "choices", "grids")),
        *((name, c_void_p) for name in ("codebook", "outlier_columns", "outlier_values")),
        *((name, c_int64) for name in ("block", "centroids", "outliers")),
    )


class RotatedKernel(Kernel):
    def __init__(self, matrix: Matrix, bias: Tensor | None, backend: Backend) -> None:
        super().__init__(matrix, bias)
        self.name = INSTRUCTION_SETS[backend.instruction_set]
        self.tensors = self.plain_tensors()
        settings = asdict(matrix.format)
        self.struct = CMatrix(
            format=FORMATS.index(settings.pop("name")),
            rows=matrix.rows,
            columns=matrix.columns,
            **settings,
            **{name: tensor.data_ptr() for name, tensor in self.tensors.items()},
        )
        self.address = ctypes.addressof(self.struct)
        self.rows, self.columns, self.instruction_set = matrix.rows, matrix.columns, backend.instruction_set
        self.c_linear = backend.library.hfquant_rotated_linear
        self.c_linear.argtypes = [c_void_p, c_void_p, c_void_p, c_int64, c_int, c_int]
        self.c_lookup = backend.library.hfquant_rotated_lookup
        self.c_lookup.argtypes = [c_void_p, c_void_p, c_void_p, c_int64, c_int]

    def linear(self, x: Tensor) -> Tensor:
        *leading, columns = x.shape
        if columns != self.columns or not x.is_cpu or type(x) not in PLAIN_TENSORS:
            return super().linear(x)  # torch words the error, or serves the subclass
        if x.dtype is not torch.float32:
            return self.linear(x.float()).to(x.dtype) if x.is_floating_point() else super().linear(x)
        x = x.contiguous()
        y = x.new_empty(*leading, self.rows)
        tokens, threads = x.numel() // columns, torch.get_num_threads()
        if tokens and self.c_linear(self.address, x.data_ptr(), y.data_ptr(), tokens, self.instruction_set, threads):
            raise MemoryError("no memory for the kernel's scratch space")
        return y

    def lookup(self, ids: Tensor) -> Tensor:
        if ids.dtype not in (torch.int64, torch.int32) or not ids.is_cpu or type(ids) not in PLAIN_TENSORS:
            return super().lookup(ids)
        ids = ids.long().contiguous()
        y = ids.new_empty(*ids.shape, self.columns, dtype=torch.float32)
        status = self.c_lookup(self.address, ids.data_ptr(), y.data_ptr(), ids.numel(), torch.get_num_threads())
        if status == 1:
            raise MemoryError("no memory for the kernel's scratch space")
        if status:
            raise IndexError(f"index out of range: ids {ids.min()} to {ids.max()}, for a table of {self.rows} rows")
        return y
