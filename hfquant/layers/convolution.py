"""Quantized convolutions: direct where the kernel can convolve, and otherwise a matmul over patches (im2col)."""

import torch
from torch import Tensor, nn

from hfquant.kernels.base import Window
from hfquant.layers.base import QuantizedLayer

Convolution = nn.Conv1d | nn.Conv2d


def padded(layer: Convolution, x: Tensor) -> Tensor:
    if not any(layer._reversed_padding_repeated_twice):
        return x
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    return nn.functional.pad(x, layer._reversed_padding_repeated_twice, mode)


def patches(layer: Convolution, x: Tensor) -> Tensor:
    """Applies im2col: [batch, channels, *size] to [batch, *output size, columns], in the matrix's column order."""
    x = padded(layer, x).movedim(1, -1).contiguous()
    for axis, (size, stride, gap) in enumerate(zip(layer.kernel_size, layer.stride, layer.dilation, strict=True), 1):
        x = x.unfold(axis, (size - 1) * gap + 1, stride)[..., ::gap]
    channels = len(layer.kernel_size) + 1
    return x.movedim(channels, -1).flatten(channels)


def convolve(layer: "QuantizedConv1d | QuantizedConv2d", x: Tensor) -> Tensor:
    rank = len(layer.kernel_size) + 2
    if layer.groups > 1:  # each group's matrix is too small for the kernel to gain on
        y = layer._conv_forward(x, layer.weight, layer.bias)
    elif x.ndim == rank - 1:
        y = convolve(layer, x[None])[0]
    elif x.ndim != rank or x.shape[1] != layer.in_channels:
        raise RuntimeError(f"expected an input of {rank} axes and {layer.in_channels} channels, but got {x.shape}")
    elif not layer.needs_operator(x) and (direct := _directly(layer, x)) is not None:
        return direct
    else:
        y = layer.multiply(patches(layer, x)).movedim(-1, 1)
        channels_last = x.ndim == 4 and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)
        y = y if channels_last else y.contiguous()
    return y


def _directly(layer: "QuantizedConv1d | QuantizedConv2d", x: Tensor) -> Tensor | None:
    """Returns the result of the kernel's direct convolution, or None if the kernel has none for this input."""
    kernel, padding = layer.kernel(), layer.padding
    if not kernel.convolves:
        return None
    if layer.padding_mode != "zeros" or isinstance(padding, str):
        x, padding = padded(layer, x), (0, 0)
    *down, across = map(Window, layer.kernel_size, layer.stride, layer.dilation, padding)
    if down:
        return kernel.convolve(x, down[0], across)
    y = kernel.convolve(x[:, :, None], Window(1), across)
    return None if y is None else y[:, :, 0]


class QuantizedConv1d(QuantizedLayer, nn.Conv1d):
    def forward(self, input: Tensor) -> Tensor:
        return convolve(self, input)


class QuantizedConv2d(QuantizedLayer, nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return convolve(self, input)
