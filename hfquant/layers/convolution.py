"""A convolution is a linear layer over patches."""

import torch
from torch import Tensor, nn

from hfquant.layers.base import QuantizedLayer

Convolution = nn.Conv1d | nn.Conv2d


def padded(layer: Convolution, x: Tensor) -> Tensor:
    if not any(layer._reversed_padding_repeated_twice):
        return x
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    return nn.functional.pad(x, layer._reversed_padding_repeated_twice, mode)


def patches(layer: Convolution, x: Tensor) -> Tensor:
    """[batch, channels, *size] to [batch, *output size, columns], with columns in the matrix's order."""
    x = padded(layer, x).movedim(1, -1).contiguous()
    for axis, (size, stride, gap) in enumerate(zip(layer.kernel_size, layer.stride, layer.dilation, strict=True), 1):
        x = x.unfold(axis, (size - 1) * gap + 1, stride)[..., ::gap]
    channels = len(layer.kernel_size) + 1
    return x.movedim(channels, -1).flatten(channels)


def convolve(layer: "QuantizedConv1d | QuantizedConv2d", x: Tensor) -> Tensor:
    if layer.groups > 1:  # each group's matrix is too small for the kernel to gain on
        return layer._conv_forward(x, layer.weight, layer.bias)
    if x.ndim == len(layer.kernel_size) + 1:
        return convolve(layer, x[None])[0]
    y = layer.multiply(patches(layer, x)).movedim(-1, 1)
    channels_last = x.ndim == 4 and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)
    return y if channels_last else y.contiguous()


class QuantizedConv1d(QuantizedLayer, nn.Conv1d):
    def forward(self, input: Tensor) -> Tensor:
        return convolve(self, input)


class QuantizedConv2d(QuantizedLayer, nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return convolve(self, input)
