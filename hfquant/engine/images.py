"""The ops of a convolutional network. Images are NHWC: each is a sequence of pixels, and a pixel is a token.

Between int8-static convolutions the activations stay bytes: one convolution's epilogue writes the next one's int8
input, and writes floats only for the residual stream.
"""

from collections.abc import Sequence
from ctypes import pointer
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from hfquant.engine import ops
from hfquant.engine.activations import ACTIVATIONS
from hfquant.engine.errors import UnsupportedError
from hfquant.engine.graph import Graph, slot_of
from hfquant.engine.nodes import Value
from hfquant.engine.program import Sizes
from hfquant.engine.weights import convolution_matrix, matrix_of
from hfquant.formats.base import ceil_div
from hfquant.formats.static import StaticInt8
from hfquant.kernels.base import Window
from hfquant.kernels.cpu.matrix import CMatrix
from hfquant.kernels.cpu.native import is_plain
from hfquant.layers.base import QuantizedLayer

Windows = tuple[Window, Window]  # down and across


@dataclass(frozen=True, eq=False)
class Resolution:
    """The two graph inputs that give the sizes of feature maps at one resolution. `inputs_for` supplies them."""

    pixels: Value  # the batch, and height * width
    grid: Value  # the height and the width


@dataclass(frozen=True)
class Images:
    """A batch of feature maps, as floats, as int8 for the convolutions that read it, or as both."""

    resolution: Resolution
    channels: int
    floats: Value | None
    rounded: dict[nn.Module, Value] = field(default_factory=dict)  # by the int8-static convolution that reads it


@dataclass(frozen=True)
class Readers:
    """The layers that will read a feature map. Its floats are skipped if all are int8-static convolutions."""

    convolutions: Sequence[nn.Module] = ()
    others: bool = False

    @property
    def static(self) -> list[nn.Module]:
        return [layer for layer in self.convolutions if is_static(layer)][: ops.READERS]

    @property
    def need_floats(self) -> bool:
        return self.others or len(self.static) < len(self.convolutions)


FLOATS = Readers(others=True)


def is_static(layer: nn.Module) -> bool:
    return isinstance(layer, QuantizedLayer) and isinstance(layer.encodings["weight"].format, StaticInt8)


class ImageGraph(Graph):
    def __init__(self, first: nn.Conv2d) -> None:
        """`first` is the one layer that reads the input, `self.images`."""
        super().__init__()
        self.takes_nchw = is_static(first)
        self._resolutions: dict[tuple[Resolution, Windows], Resolution] = {}
        self._latest_sizes: tuple[tuple[int, ...], dict[str, Sizes]] = (), {}
        x = self.input("pixel_values", first.in_channels, torch.float32)
        self.images = Images(Resolution(x, self.input("grid")), x.width, None if self.takes_nchw else x)
        if self.takes_nchw:
            self.images.rounded[first] = self._round(x, first, ops.PLANES)

    def inputs_for(self, pixel_values: Tensor) -> dict[str, Any]:
        """Returns a program's inputs for NCHW images that have passed `require_images`."""
        batch, _, height, width = pixel_values.shape
        data = (pixel_values if self.takes_nchw else pixel_values.permute(0, 2, 3, 1)).contiguous()
        shape, sizes = self._latest_sizes
        if shape != (batch, height, width):
            sizes = self._sizes_for(batch, height, width)
            self._latest_sizes = (batch, height, width), sizes
        return sizes | {"pixel_values": Sizes(batch, height * width, data)}

    def _sizes_for(self, batch: int, height: int, width: int) -> dict[str, Sizes]:
        inputs = {"grid": Sizes(height, width)}
        for number, (resolution, (down, across)) in enumerate(self._resolutions):
            height, width, _ = inputs[self.name_of(resolution.grid)]
            if not (down.fits(height) and across.fits(width)):
                raise UnsupportedError("the images are too small")
            inputs[f"grid {number}"] = grid = Sizes(down.outputs(height), across.outputs(width))
            inputs[f"pixels {number}"] = Sizes(batch, grid.batch * grid.length)
        return inputs

    def require_images(self, x: Any) -> None:
        if not is_plain(x) or x.layout != torch.strided or x.is_nested:
            raise UnsupportedError("pixel_values is not a plain float32 tensor on the CPU")
        if x.ndim != 4 or x.shape[1] != self.images.channels or not x.numel():
            raise UnsupportedError(f"pixel_values has the shape {list(x.shape)}")
        if x.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError("pixel_values needs a gradient")

    def name_of(self, given: Value) -> str:
        return self.inputs[given.extent].name

    # ---- Ops ----

    def convolve(
        self,
        x: Images,
        layer: nn.Conv2d,
        norm: nn.Module,
        activation: str | None = None,
        residual: Images | None = None,
        readers: Readers = FLOATS,
    ) -> Images:
        """Adds the ops for activation(norm(layer(x)) + residual), where `norm` is a batch norm or an identity."""
        if layer.groups != 1 or layer.padding_mode != "zeros" or isinstance(layer.padding, str):
            raise UnsupportedError("it runs convolutions with one group and a number of zeros for padding")
        matrix, windows = convolution_matrix(layer), _windows_of(layer)
        resolution = self._resolution_after(x.resolution, windows)
        if matrix.columns != windows[0].kernel * windows[1].kernel * x.channels:
            raise UnsupportedError(f"a convolution does not take the {x.channels} channels that it is given")
        if residual and (residual.resolution, residual.channels) != (resolution, matrix.rows):
            raise UnsupportedError("two of its tensors differ in shape")
        addend = floats_of(residual) if residual else None
        if type(norm) is nn.Identity:
            return self._convolve(x, layer, matrix, resolution, activation, addend, readers)
        y = floats_of(self._convolve(x, layer, matrix, resolution, None, None, FLOATS))
        return Images(resolution, y.width, self._batch_norm(y, norm, activation, addend))

    def _convolve(
        self,
        x: Images,
        layer: nn.Conv2d,
        matrix: CMatrix,
        resolution: Resolution,
        activation: str | None,
        residual: Value | None,
        readers: Readers,
    ) -> Images:
        sliding = _sliding(x.resolution, _windows_of(layer))
        if is_static(layer):
            rounded = x.rounded.get(layer) or self._round(floats_of(x), layer, ops.PIXELS)
            return self._convolve_bytes(rounded, matrix, sliding, resolution, activation, residual, readers)
        tokens = floats_of(x)
        if matrix.columns != x.channels or resolution is not x.resolution:
            patches = self.new_value(resolution.pixels, matrix.columns)
            arguments = ops.Patches(sliding, tokens.slot, patches.slot, not isinstance(layer, QuantizedLayer))
            tokens = self.add("patches", arguments, patches, tokens)
        return Images(resolution, matrix.rows, self.product(tokens, matrix, activation, residual))

    def _round(self, x: Value, layer: nn.Module, layout: int) -> Value:
        y = self.new_value(x, ceil_div(x.width, 4))
        arguments = ops.StaticRounding(_reader_matrix(layer, x.width), x.slot, y.slot, layout)
        return self.add("round_static", arguments, y, x)

    def _convolve_bytes(
        self,
        x: Value,
        matrix: CMatrix,
        sliding: ops.Sliding,
        resolution: Resolution,
        activation: str | None,
        residual: Value | None,
        readers: Readers,
    ) -> Images:
        y = self.new_value(resolution.pixels, matrix.rows) if readers.need_floats else None
        rounded = {layer: self.new_value(resolution.pixels, ceil_div(matrix.rows, 4)) for layer in readers.static}
        first, *others = filter(None, (y, *rounded.values()))
        epilogue = ops.Epilogue(ACTIVATIONS.index(activation), slot_of(residual), ops.NONE)
        product = ops.Product(pointer(matrix), None, ops.NONE, x.slot, slot_of(y), epilogue)
        arguments = ops.StaticProduct(product, sliding, outputs=first.slot)
        for i, (layer, value) in enumerate(rounded.items()):
            arguments.readers[i] = ops.Reader(_reader_matrix(layer, matrix.rows), value.slot)
        spent = residual if y else None
        self.add(
            "static_product", arguments.product, first, x, residual, may_overwrite=spent, also_writes=tuple(others)
        )
        return Images(resolution, matrix.rows, y, rounded)

    def _batch_norm(self, x: Value, norm: Any, activation: str | None, residual: Value | None) -> Value:
        tensors = norm.running_mean, norm.running_var, norm.weight, norm.bias
        if any(tensor is None for tensor in tensors):
            raise UnsupportedError("a batch norm lacks its statistics or its weights")
        y = self.new_value(x)
        addresses = (self.address(tensor, x.width) for tensor in tensors)
        operands = x.slot, slot_of(residual), y.slot
        arguments = ops.BatchNorm(*addresses, *operands, ACTIVATIONS.index(activation), norm.eps)
        return self.add("batch_norm", arguments, y, x, residual, may_overwrite=x)

    def max_pool(self, x: Images, pool: nn.MaxPool2d) -> Images:
        """Adds max pooling of x's floats, and of each of its int8 forms."""
        windows = _windows_of(pool)
        if pool.ceil_mode or any(window.dilation != 1 or 2 * window.padding > window.kernel for window in windows):
            raise UnsupportedError("it has no op for this kind of max pooling")
        resolution = self._resolution_after(x.resolution, windows)

        def pooled(value: Value) -> Value:
            y = self.new_value(resolution.pixels, value.width)
            arguments = ops.MaxPool(_sliding(x.resolution, windows), value.slot, y.slot, value is not x.floats)
            return self.add("max_pool", arguments, y, value)

        rounded = {layer: pooled(value) for layer, value in x.rounded.items()}
        return Images(resolution, x.channels, pooled(x.floats) if x.floats else None, rounded)

    def average_pool(self, x: Images, each_image: Value) -> Value:
        """Adds global average pooling. `each_image` is an input with the images' batch and a length of 1."""
        floats, y = floats_of(x), self.new_value(each_image, x.channels)
        return self.add("average_pool", ops.AveragePool(floats.slot, y.slot), y, floats)

    def _resolution_after(self, resolution: Resolution, windows: Windows) -> Resolution:
        """Returns the windows' output resolution. Equal sizes give the same object, as a residual sum requires."""
        down, across = map(_sizing, windows)
        if down == across == Window(1):
            return resolution
        if (resolution, (down, across)) not in self._resolutions:
            number = len(self._resolutions)
            pixels, grid = self.input(f"pixels {number}"), self.input(f"grid {number}")
            self._resolutions[resolution, (down, across)] = Resolution(pixels, grid)
        return self._resolutions[resolution, (down, across)]


def _sizing(window: Window) -> Window:
    """Returns the simplest window that has the same output size as this one, for any input size."""
    overhang = (window.kernel - 1) * window.dilation - 2 * window.padding
    return Window(overhang + 1, window.stride) if overhang >= 0 else window


def _windows_of(layer: Any) -> Windows:
    settings = layer.kernel_size, layer.stride, layer.dilation, layer.padding
    down, across = map(Window, *((value, value) if isinstance(value, int) else value for value in settings))
    return down, across


def _sliding(resolution: Resolution, windows: Windows) -> ops.Sliding:
    return ops.Sliding(ops.Window(*windows[0]), ops.Window(*windows[1]), resolution.grid.slot)


def floats_of(x: Images) -> Value:
    assert x.floats is not None, "the op that wrote these images was not told of all their readers"
    return x.floats


def _reader_matrix(layer: nn.Module, channels: int) -> Any:
    matrix = matrix_of(layer)
    if matrix.columns != matrix.taps * channels:
        raise UnsupportedError(f"a convolution does not take the {channels} channels that it is given")
    return pointer(matrix)
