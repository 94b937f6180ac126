"""int8 stand-ins for float matrices. They multiply several times as fast, with errors far below those of four bits."""

import torch
from torch import Tensor

from hfquant.formats import Matrix
from hfquant.formats.int8 import Int8
from hfquant.kernels.cpu import backend, stand_in
from hfquant.methods.base import Job, bits_per_weight
from hfquant.methods.basis import Basis

MOST_BITS = 5.75  # a weight, on average. Finer formats have errors too near a stand-in's own


def has_integer_kernels(device: torch.device) -> bool:
    return device.type == "cpu" and backend() is not None


def tolerate_stand_ins(jobs: list[Job]) -> bool:
    """Whether the jobs round so coarsely that calibration can run through stand-ins."""
    return bits_per_weight(jobs) <= MOST_BITS


def stand_in_for(job: Job, values: Matrix | None = None) -> Matrix:
    """Returns the job's float weight in int8, or else `values`: that weight in a format with no fast kernel."""
    native, geometry = backend(), job.weight.geometry
    assert native is not None
    basis = Basis.fit(job.sample()).parts
    chunks = job.chunks() if values is None else (chunk.decode() for chunk in values.chunks())
    parts = {
        name: torch.empty(slot.shape, dtype=slot.dtype)
        for name, slot in Int8().layout(geometry.rows, geometry.columns).items()
    }
    start = 0
    for rows in chunks:
        for name, part in stand_in.round_int8(native, rows, **basis).items():
            parts[name][start : start + len(rows)] = part
        start += len(rows)
    return Matrix(Int8(), geometry.rows, geometry.columns, parts | {name: x.float() for name, x in basis.items()})


def rows_in_int8(rows: Tensor) -> Matrix:
    """Returns float32 rows in int8, with no offset and no column scales."""
    native, basis = backend(), {"offset": rows.new_zeros(rows.shape[1]), "column_scale": rows.new_ones(rows.shape[1])}
    assert native is not None
    return Matrix(Int8(), len(rows), rows.shape[1], stand_in.round_int8(native, rows, **basis) | basis)
