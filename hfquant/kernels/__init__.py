"""Multiplies by a format on some hardware. `cpu` binds the C library in `csrc`, and `cuda` holds the GPU kernels."""

from typing import Any

import torch
from torch import Tensor, nn

from hfquant.formats import Matrix
from hfquant.kernels import cpu, cuda
from hfquant.kernels.base import Kernel, warn_once


def bind(matrix: Matrix, bias: Tensor | None = None) -> Kernel:
    """Returns the fastest kernel for the matrix on the device that holds it."""
    device = matrix.parts["codes"].device
    if device.type == "cpu":
        return cpu.bind(matrix, bias)
    if device.type == "cuda" and torch.version.hip is None:
        return cuda.bind(matrix, bias, cuda.describe(device))
    if device.type != "meta":  # where nothing is computed
        name = "ROCm" if device.type == "cuda" else device.type
        warn_once(
            f"hfquant has no kernels for {name}, so it decodes the weights at every call, which is slow. "
            'Its CPU kernels run after `model.to("cpu")`, or with `device="cpu"` in a pipeline.'
        )
    return Kernel(matrix, bias)


def describe(model: nn.Module) -> str:
    """Returns the names of the kernels that a model's layers use, separated by commas."""
    layers: list[Any] = [module for module in model.modules() if "encodings" in vars(module)]
    return ", ".join(sorted({bind(layer.matrix(name)).name for layer in layers for name in layer.encodings})) or "torch"
