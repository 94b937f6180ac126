"""The float export: a checkpoint's tensors under the model's names, each decoded only when it is read."""

from functools import partial

import torch
from torch import Tensor, nn

from hfquant.checkpoint.manifest import Manifest
from hfquant.checkpoint.reader import Stored
from hfquant.checkpoint.verify import check_values, stored_matrix
from hfquant.layers.folding import KEPT, pass_through_state
from hfquant.layers.geometry import Encoding


def float_tensors(
    manifest: Manifest, tensors: dict[str, Stored], skeleton: nn.Module, dtype: torch.dtype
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


def _unfolded(found: dict[str, Stored], convolution: str, norm: str, skeleton: nn.Module) -> dict[str, Stored]:
    """Tensors for a batch norm that was folded into its convolution, since the stock model class still runs it."""
    kept = {name: found[f"{norm}.{name}"].load() for name in KEPT if f"{norm}.{name}" in found}
    has_no_bias = skeleton.get_submodule(convolution).bias is None
    lost_bias = found.pop(f"{convolution}.bias").load() if has_no_bias else None
    state = pass_through_state(skeleton.get_submodule(norm), kept, lost_bias)
    return {f"{norm}.{name}": Stored.of(tensor) for name, tensor in state.items()}
