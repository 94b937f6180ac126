"""Describes a layer's weights to C without copying them, so that an edit to their values takes effect at once."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hfquant.engine.errors import UnsupportedError
from hfquant.formats.rowwise import Rowwise
from hfquant.kernels.base import Kernel
from hfquant.kernels.cpu.matrix import FORMATS, STATIC, CMatrix, describe, describe_float, format_name
from hfquant.kernels.cpu.native import is_plain
from hfquant.layers.base import QuantizedLayer

ALL_ROWS = slice(None)
NOT_CONTIGUOUS = "one of its tensors is not contiguous. Replace it with its .contiguous()"


def require_on_cpu_in_float32(tensor: Tensor) -> None:
    if not tensor.is_cpu:
        raise UnsupportedError(f"it has weights on {tensor.device}, and the engine runs only on a CPU")
    if tensor.is_floating_point() and tensor.dtype is not torch.float32:
        dtype = str(tensor.dtype).removeprefix("torch.")
        raise UnsupportedError(f"it computes in {dtype}, and the engine in float32. Load it with dtype=torch.float32")


def in_place(tensor: Tensor, count: int | None = None) -> Tensor:
    """Returns a detached view of a parameter or buffer, which must be contiguous float32 on the CPU for C to read."""
    require_on_cpu_in_float32(tensor)
    if not is_plain(tensor):
        raise UnsupportedError(f"one of its tensors is a {type(tensor).__name__} of {tensor.dtype}")
    if not tensor.is_contiguous():
        raise UnsupportedError(NOT_CONTIGUOUS)
    if count is not None and tensor.numel() != count:
        raise UnsupportedError(f"a tensor has {tensor.numel()} values where {count} are expected")
    return tensor.detach()


def matrix_of(layer: nn.Module, rows: slice = ALL_ROWS) -> CMatrix:
    """Describes the weight and bias of a linear layer, an embedding or a quantized convolution, or some of its rows."""
    bias = getattr(layer, "bias", None)
    bias = None if bias is None else in_place(bias)[rows]
    if isinstance(layer, QuantizedLayer):
        return _quantized_matrix(layer, "weight", rows, bias)
    weight = in_place(layer.get_parameter("weight"))
    if weight.ndim != 2:
        raise UnsupportedError(f"the engine has no op for a float {type(layer).__name__}")
    weight = (weight.T if isinstance(layer, Conv1D) else weight)[rows]
    return describe_float(weight, None if bias is None else in_place(bias, len(weight)))


def convolution_matrix(layer: nn.Conv1d | nn.Conv2d) -> CMatrix:
    """Describes a convolution as a matrix. The columns are [taps, channels] if quantized, else [channels, taps]."""
    if isinstance(layer, QuantizedLayer):
        return matrix_of(layer)
    weight = in_place(layer.weight)
    if weight.shape[2:] != layer.kernel_size:
        raise UnsupportedError("a convolution's weight does not have its kernel's size")
    return describe_float(weight.flatten(1), None if layer.bias is None else in_place(layer.bias, len(weight)))


def experts_matrix(experts: Any, name: str, parts: int) -> CMatrix:
    """Describes one of the stacked weights of a mixture, which has `parts` projections fused in each expert."""
    bias = in_place(getattr(experts, f"{name}_bias")).flatten() if experts.has_bias else None
    if name in getattr(experts, "encodings", ()):
        matrix, strip = _quantized_matrix(experts, name, ALL_ROWS, bias), experts.encodings[name].format.strip
    else:
        weight, strip = in_place(experts.get_parameter(name)), 1
        matrix = describe_float(weight[0].T if experts.is_transposed else weight[0], bias)
        matrix.rows *= len(weight)
    if matrix.name == STATIC:
        raise UnsupportedError(f"the engine has no op for experts in {STATIC}. Quantize them with int8-dynamic")
    if matrix.rows % (experts.num_experts * parts * strip) or (bias is not None and len(bias) != matrix.rows):
        raise UnsupportedError(f"its experts' projections do not begin at multiples of {strip} rows")
    return matrix


def _quantized_matrix(layer: QuantizedLayer, name: str, rows: slice, bias: Tensor | None) -> CMatrix:
    matrix = layer.matrix(name)
    format = matrix.format
    rounds_as_a_gpu = isinstance(format, Rowwise) and not getattr(format, "weight_only", False)
    if format_name(format) not in FORMATS or (rounds_as_a_gpu and not isinstance(layer, nn.Embedding)):
        raise UnsupportedError(
            f"the engine has no op for the format {format.name}. For a CPU, use int8-dynamic or int4"
        )
    with torch.no_grad():
        kernel = Kernel(matrix.take(rows), bias)
    tensors = kernel.plain_tensors()
    if kernel.matrix.parts["codes"].untyped_storage().data_ptr() != matrix.parts["codes"].untyped_storage().data_ptr():
        raise UnsupportedError(f"a fused layer's parts do not begin at multiples of {format.strip} rows")
    if kernel.holds_copies or not tensors["codes"].is_cpu:
        for part in matrix.parts.values():
            require_on_cpu_in_float32(part)
        raise UnsupportedError(NOT_CONTIGUOUS)
    return describe(format, kernel.matrix.rows, matrix.columns, tensors)
