"""A checkpoint's tensors as an ordinary model's, each decoded only when it is read."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hfquant.checkpoint.manifest import Manifest
from hfquant.checkpoint.reader import Stored
from hfquant.checkpoint.verify import check_values, stored_matrix
from hfquant.layers.geometry import Encoding


def float_tensors(
    manifest: Manifest, tensors: dict[str, Stored], skeleton: Any, dtype: torch.dtype
) -> dict[str, Stored]:
    found = {name: tensors[name] for name in manifest.tensors}
    for name, encoding in manifest.weights.items():
        found[name] = Stored(encoding.shape, dtype, partial(_decode, name, encoding, tensors, dtype))
    for convolution, norm in manifest.folded.items():
        found |= _unfolded(found, convolution, norm, skeleton)
    return found


def _decode(name: str, encoding: Encoding, tensors: dict[str, Stored], dtype: torch.dtype, rows: slice) -> Tensor:
    matrix = stored_matrix(name, encoding, tensors)
    if encoding.axes == "out_in" and len(encoding.shape) == 2:
        check_values(name, matrix := matrix.take(rows))
        return matrix.decode().to(dtype)
    check_values(name, matrix)
    return encoding.from_matrix(torch.cat([chunk.decode().to(dtype) for chunk in matrix.chunks()]))[rows]


def _unfolded(found: dict[str, Stored], convolution: str, norm: str, skeleton: Any) -> dict[str, Stored]:
    """The model's class still has the norm. It gets values that only subtract minus the folded bias."""
    module = skeleton.get_submodule(norm)
    state = {name: torch.zeros(tensor.shape, dtype=tensor.dtype) for name, tensor in module.state_dict().items()}
    state["running_var"] += 1 - getattr(module, "eps", 1e-5)
    if "weight" in state:
        state["weight"] += 1
    if skeleton.get_submodule(convolution).bias is None:
        state["running_mean"] -= found.pop(f"{convolution}.bias").load()
    return {f"{norm}.{name}": Stored.of(tensor) for name, tensor in state.items()}
