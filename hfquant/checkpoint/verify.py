"""Checks a checkpoint's tensors against its manifest."""

from collections.abc import Container
from math import inf, isnan

import torch

from hfquant.checkpoint.manifest import Manifest
from hfquant.checkpoint.reader import Stored
from hfquant.errors import CheckpointError, some
from hfquant.formats import Matrix
from hfquant.layers.geometry import Encoding, part_name


def check_headers(manifest: Manifest, tensors: dict[str, Stored]) -> None:
    """Checks the tensors' names, and the quantized parts' shapes and dtypes, against the manifest.

    transformers does not: it initialises a missing tensor at random, and casts one of the wrong dtype.
    """
    slots = manifest.slots()
    if missing := [name for name in (*slots, *manifest.tensors) if name not in tensors]:
        raise CheckpointError(f"The checkpoint lacks {some(missing)}. Download or convert it again.")
    if unlisted := tensors.keys() - slots.keys() - manifest.weights.keys() - set(manifest.tensors):
        raise CheckpointError(f"The checkpoint holds {some(sorted(unlisted))}, which its manifest does not list.")
    for name, slot in slots.items():
        found = tensors[name]
        saved_from_half = slot.dtype == torch.float32 and found.dtype.is_floating_point and found.dtype.itemsize > 1
        if found.shape != slot.shape or not (found.dtype == slot.dtype or saved_from_half):
            raise CheckpointError(
                f"The checkpoint's {name} is {found.dtype} {list(found.shape)}, "
                f"but must be {slot.dtype} {list(slot.shape)}. Download or convert it again."
            )


def check_values(name: str, matrix: Matrix) -> None:
    if fault := matrix.fault():
        raise CheckpointError(f"The checkpoint's {name} is damaged: {fault}. Download or convert it again.")


def check_floats(tensors: dict[str, Stored], parameters: Container[str]) -> None:
    if name := first_not_finite(tensors, parameters):
        raise CheckpointError(f"The checkpoint's {name} is not finite. Download or convert it again.")


def first_not_finite(tensors: dict[str, Stored], parameters: Container[str]) -> str | None:
    """Returns the name of the first tensor with a NaN, or of `parameters` with an infinity, or None.

    A bias may hold -inf, to ban an output. Buffers such as attention masks hold infinities by design.
    """
    for name, stored in tensors.items():
        for piece in stored.pieces() if stored.dtype.is_floating_point and 0 not in stored.shape else ():
            low, high = map(float, (piece.float() if piece.itemsize == 1 else piece).aminmax())
            overflowed = high == inf or (low == -inf and not name.endswith("bias"))
            if isnan(high) or (overflowed and name in parameters):
                return name
    return None


def stored_matrix(name: str, encoding: Encoding, tensors: dict[str, Stored]) -> Matrix:
    parts = {part: tensors[part_name(name, part)].load() for part in encoding.layout}
    return Matrix(encoding.format, encoding.rows, encoding.columns, parts)
