"""Runs the float graph on the calibration data, and keeps what rounding needs: extremes and Hessians."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from hfquant.common.progress import track
from hfquant.errors import InputError
from hfquant.methods.calibration.statistics import HEADROOM_QUANTILE, HESSIAN_COLUMNS, PATCHES_PER_SAMPLE
from hfquant.targets.onnx.graph.qdq_plan import Activation, Plan, Product

Arrays = dict[str, np.ndarray]


class Channels:
    """The statistics of each channel of an activation."""

    def __init__(self) -> None:
        self.low = self.high = torch.zeros(())  # [channels]; the extremes include 0
        self.top_peaks = torch.empty(0)  # [at most 2, channels]: the largest two of the samples' max |x|
        self.rank = 0

    def add(self, x: Tensor) -> None:
        self.rank = x.ndim
        x = x.reshape(*x.shape[:2], -1)  # [samples, channels, positions]
        low, high = x.amin(2), x.amax(2)
        self.low, self.high = self.low.minimum(low.amin(0)), self.high.maximum(high.amax(0))
        self.top_peaks = torch.cat([self.top_peaks, high.maximum(-low)]).sort(0, descending=True).values[:2]

    def expected_bounds(self) -> Tensor:
        """[2, channels]: the extremes, with headroom on each side of 0 that the tensor reaches.

        A channel that stayed small on the calibration data may be large on other data. The gap between a channel's two
        largest samples shows how much one more sample can add, so all get a high quantile of those gaps.
        """
        headroom = (self.top_peaks[0] - self.top_peaks[-1]).quantile(HEADROOM_QUANTILE, interpolation="lower")
        return torch.stack([self.low - headroom * self.low.any(), self.high + headroom * self.high.any()])


@dataclass(frozen=True)
class Statistics:
    channels: dict[Activation, Channels]
    hessians: dict[Product, Tensor]  # the sum of x^T x over patches of [taps, channels], for narrow convolutions


def observe(model: ir.Model, plan: Plan, batches: list[Arrays]) -> Statistics:
    if not batches:
        raise InputError("int8-static needs calibration data.")
    channels = {activation: Channels() for activation in plan.activations}
    hessians = {product: torch.zeros(2 * [product.weight[0].size]) for product in filter(_is_narrow, plan.products)}
    computed = [activation.value for activation in channels if not activation.value.is_graph_input()]
    session = _session(model, computed)
    names = [output.name for output in session.get_outputs()]
    random = np.random.default_rng(0)
    for batch in track(batches, "Finding the ranges of the activations"):
        for inputs in _samples(model.graph, batch):
            arrays = inputs | dict(zip(names, session.run(names, inputs), strict=True))
            for activation, statistics in channels.items():
                statistics.add(torch.tensor(arrays[str(activation.value.name)]))
            for product, hessian in hessians.items():
                patches = torch.from_numpy(_patches(product, arrays[str(product.input.value.name)], random))
                hessian.addmm_(patches.T, patches)
    for activation, statistics in channels.items():
        if not (statistics.high - statistics.low).isfinite().all():
            raise InputError(f"The tensor {activation.value.name} is not finite on the calibration data.")
    return Statistics(channels, hessians)


def _session(model: ir.Model, watched: list[ir.Value]) -> onnxruntime.InferenceSession:
    proto = ir.to_proto(model)
    for value in watched:
        if not value.is_graph_output():
            proto.graph.output.add().name = value.name
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3  # errors only
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores between runs
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _samples(graph: ir.Graph, batch: Arrays) -> Iterator[Arrays]:
    """One sample at a time if the graph allows it, since a run holds all of its activations at once."""
    inputs = {str(value.name): batch[str(value.name)] for value in graph.inputs}
    has_batch_axis = all(value.shape and value.shape.is_dynamic(0) for value in graph.inputs)
    if has_batch_axis and len(sizes := set(map(len, inputs.values()))) == 1:
        for index in range(sizes.pop()):
            yield {name: array[index : index + 1] for name, array in inputs.items()}
    else:
        yield inputs


def _is_narrow(product: Product) -> bool:
    has_explicit_pads = product.node.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
    is_dense = product.node.op_type == "Conv" and product.groups == 1
    return is_dense and has_explicit_pads and product.weight[0].size <= HESSIAN_COLUMNS


def _patches(product: Product, x: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """[patches, taps * channels]: a random few of the windows that a convolution reads from `x`."""
    kernel, options = product.weight.shape[2:], product.node.attributes
    rank = len(kernel)
    pads = options.get_ints("pads", [0] * 2 * rank)
    strides, dilations = options.get_ints("strides", [1] * rank), options.get_ints("dilations", [1] * rank)
    if any(pads):
        x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    spans = tuple((size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True))
    windows = sliding_window_view(x, spans, axis=tuple(range(2, x.ndim)))
    windows = windows[tuple(slice(None, None, step) for step in (1, 1, *strides, *dilations))]
    windows = np.moveaxis(windows, 1, -1)  # [samples, *positions, *kernel, channels]
    places = windows.shape[: 1 + rank]
    chosen = np.sort(random.permutation(prod(places))[: PATCHES_PER_SAMPLE * len(x)])
    return windows[np.unravel_index(chosen, places)].reshape(len(chosen), -1)
