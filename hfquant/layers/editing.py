"""Turns a quantized weight back into a float one, in every layer that shares it.

Codes cannot hold arbitrary values, and rounding again would erase a small edit, such as a merged LoRA. So a weight that
is edited or trained is decoded for good.

A weight is known by its `codes` parameter, which tied layers share. Views made before an edit hold that parameter too,
so they find the edit in its attributes.
"""

from functools import cache
from threading import Lock
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from hfquant import kernels
from hfquant.common.progress import log
from hfquant.errors import InputError
from hfquant.formats import Matrix
from hfquant.layers.geometry import Encoding, part_name
from hfquant.layers.lazy import refresh_slices

_layers: WeakValueDictionary[int, Any] = WeakValueDictionary()  # a layer knows neither its model nor its ties
_lock = Lock()


def register(layer: nn.Module) -> None:
    with _lock:
        _layers[id(layer)] = layer


def live_layers() -> list[Any]:
    """Returns every quantized layer of the process."""
    with _lock:
        return list(_layers.values())


def decode(matrix: Matrix, encoding: Encoding) -> Tensor:
    rows = torch.arange(matrix.rows, device=matrix.parts["codes"].device)
    return encoding.from_matrix(kernels.bind(matrix).lookup(rows)).to(matrix.dtype)


def float_form(matrix: Matrix) -> nn.Parameter | None:
    """Returns the float parameter that has replaced this weight, or None while the weight is quantized."""
    return vars(matrix.parts["codes"]).get("float_form")


def float_memory(matrix: Matrix) -> Tensor | None:
    """Returns the float form's first storage, which earlier views keep even if the parameter gets other `.data`."""
    return vars(matrix.parts["codes"]).get("float_memory")


def edits(matrix: Matrix) -> int:
    return vars(matrix.parts["codes"]).get("edits", 0)


def count_edit(matrix: Matrix) -> None:
    vars(matrix.parts["codes"])["edits"] = edits(matrix) + 1
    refresh_slices()


def make_float(matrix: Matrix, encoding: Encoding) -> nn.Parameter:
    """Replaces the weight by a frozen float parameter of the same values, and returns that."""
    if (parameter := float_form(matrix)) is not None:
        return parameter
    codes = matrix.parts["codes"]
    uses = [
        (layer, name)
        for layer in live_layers()
        for name in list(vars(layer).get("encodings", ()))
        if layer._parameters.get(part_name(name, "codes")) is codes
    ]
    if codes.is_meta or any(layer.is_offloaded for layer, _ in uses):
        raise InputError("An offloaded weight cannot be changed. Load the model without offloading.")
    with torch.inference_mode(False), torch.no_grad():
        parameter = nn.Parameter(decode(matrix, encoding), requires_grad=False)
    for layer, name in uses:
        layer.hold_float(name, parameter)
    vars(codes).update(float_form=parameter, float_memory=parameter.detach())
    count_edit(matrix)
    return parameter


@cache
def warn_once() -> None:
    log.warning(
        "A quantized weight was edited, or its memory was asked for. Such a weight turns float, and so is larger and "
        "slower."
    )
