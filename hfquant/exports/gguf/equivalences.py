"""Changes to a model's weights that leave its float function as it is, and make them easier to round.

Channel scales. A matrix's column j is multiplied by c[j], and whatever produces input j is divided by it: a norm's
weight, or a row of the matrix before. This is AWQ's transformation (Lin et al., 2023, arXiv:2306.00978). A block's
rounding step grows with its weights * c, and the harm of that step with its inputs / c, so the best c is near
sqrt(input size / weight size). It also evens out the activations, which llama.cpp rounds to 8 bits.

The head's mean row. It adds the same to every logit, which softmax ignores, yet it can be most of the head's size.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from hfquant.checkpoint.reader import Stored
from hfquant.common.progress import log, track
from hfquant.exports.gguf.layout import FileTensor, Layout
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.calibration.batches import Calibration, without_padding
from hfquant.tasks import Batch
from hfquant.tasks.outputs import Fidelity

PRE_NORM = ("llama", "qwen2", "qwen3", "gemma2", "gemma3", "phi3", "gpt2")  # a norm's output goes only into matrices
ARCHITECTURES = (*PRE_NORM, "bert")
MEASURED_BATCHES = 10
INPUT_POWER, WEIGHT_POWER = 0.2, 0.5
SCALE_RANGE = 30.0  # a channel's RMS counts as at most this many times above or below the mean
MEAN_MUST_SAVE = 0.02  # of the head's norm
SAME_FUNCTION = 1e-5  # the KL, or one minus the cosine, that float32's rounding stays well under


@dataclass
class Edit:
    """(value + offset) * the gains of its row and column + shift - offset, with rows along the stored first axis."""

    offset: float = 0.0
    first_gain: Tensor | None = None
    last_gain: Tensor | None = None
    shift: Tensor | None = None  # along the last axis

    def applied_to(self, stored: Stored) -> Stored:
        def read(rows: slice) -> Tensor:
            values = stored.read(rows).float() + self.offset
            if self.first_gain is not None:
                values *= self.first_gain[rows].view(-1, *[1] * (values.ndim - 1))
            if self.last_gain is not None:
                values *= self.last_gain
            return values.sub_(self.offset) if self.shift is None else values.add_(self.shift - self.offset)

        return Stored(stored.shape, torch.float32, read)


@dataclass(frozen=True)
class Channels:
    """One activation: the rows that produce it, and the matrices that read it."""

    producers: list[FileTensor]  # a norm's weight or a matrix, and its bias
    first_row: int  # of the producers, as they may be fused with others
    readers: list[FileTensor]
    of_column: Tensor  # each column's channel. Under grouped-query attention, several heads read one.


def easier_weights(
    floats: FloatWeights, layout: Layout, calibrate: Callable[[FloatWeights], Calibration]
) -> FloatWeights:
    """The edited weights, which are read lazily. They are run beside the originals before they are trusted."""
    if layout.architecture not in ARCHITECTURES:
        return floats
    calibration, edits = calibrate(floats), defaultdict[str, Edit](Edit)
    tensors = {tensor.name: tensor for tensor in layout.tensors if tensor.source}
    all_channels = list(_channels(tensors, layout))
    input_squares = _input_squares(calibration, [channels.readers[0] for channels in all_channels])
    for channels in all_channels:
        if (squares := input_squares.get(channels.readers[0].name)) is not None:
            _rescale(channels, _best_scales(channels, squares, floats), floats, edits)
    _center_head(tensors, layout, floats, edits)

    edited = {name: edit.applied_to(floats.tensors[name]) for name, edit in edits.items()}
    easier, fidelity = replace(floats, tensors=floats.tensors | edited), Fidelity()
    with torch.no_grad():
        fidelity.add(calibration.run(calibration.batches[0]), calibrate(easier).run(calibration.batches[0]))
    figures = fidelity.figures()
    if figures.get("kl", 0) < SAME_FUNCTION and 1 - figures.get("cosine", 1) < SAME_FUNCTION:
        return easier
    log.info("This model is not wired as its architecture usually is, so its channels are not rescaled")
    return floats


def _channels(tensors: dict[str, FileTensor], layout: Layout) -> Iterator[Channels]:
    def named(prefix: str, *roles: str, parts: tuple[str, ...] = ("weight",)) -> list[FileTensor]:
        return [tensors[name] for role in roles for part in parts if (name := f"{prefix}{role}.{part}") in tensors]

    def plain(producers: list[FileTensor], readers: list[FileTensor], first_row: int = 0) -> Iterator[Channels]:
        if producers and readers:
            yield Channels(producers, first_row, readers, torch.arange(readers[0].shape[1]))

    with_bias, is_pre_norm = partial(named, parts=("weight", "bias")), layout.architecture in PRE_NORM
    heads = layout.metadata[f"{layout.architecture}.attention.head_count"].value
    shared = layout.metadata.get(f"{layout.architecture}.attention.head_count_kv")
    for block in dict.fromkeys(re.findall(r"blk\.\d+\.", " ".join(tensors))):
        if is_pre_norm:
            yield from plain(with_bias(block, "attn_norm"), named(block, "attn_qkv", "attn_q", "attn_k", "attn_v"))
        values, output = with_bias(block, "attn_v", "attn_qkv"), named(block, "attn_output")
        if values and output:
            columns = torch.arange(output[0].shape[1])
            depth, group = len(columns) // heads, heads // (shared.value if shared else heads)
            of_column = columns // depth // group * depth + columns % depth
            yield Channels(values, values[0].shape[0] - len(columns) // group, output, of_column)
        up, down = with_bias(block, "ffn_up"), named(block, "ffn_down")
        if is_pre_norm and up and down and not named(block, "ffn_gate_inp"):
            yield from plain(with_bias(block, "ffn_norm"), named(block, "ffn_up", "ffn_gate"))
            first_row = up[0].shape[0] - down[0].shape[1]  # Phi-3's gate is the first half of its ffn_up
            if first_row or named(block, "ffn_gate"):  # without a gate, the activation function is in the way
                yield from plain(up, down, first_row)
    head = named("", "output")
    if is_pre_norm and head and head[0].source != tensors["token_embd.weight"].source:
        yield from plain(with_bias("", "output_norm"), head)


@torch.no_grad()
def _input_squares(calibration: Calibration, matrices: list[FileTensor]) -> dict[str, Tensor]:
    """The sum of each input channel's squares, by the matrix's name. This is the diagonal of its Hessian."""
    sums: dict[str, Tensor] = {}

    def add(name: str, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        sums[name] = without_padding(inputs[0], batch).float().square().sum(0).cpu() + sums.get(name, 0)

    batches: list[Batch] = calibration.batches[:: max(1, len(calibration.batches) // MEASURED_BATCHES) | 1]
    with ExitStack() as cleanup:
        for matrix in matrices:
            module = calibration.model.get_submodule(str(matrix.source).rpartition(".")[0])
            cleanup.callback(module.register_forward_pre_hook(partial(add, matrix.name)).remove)
        for batch in track(batches, "Measuring each channel's size"):
            calibration.run(batch)
    return sums


def _best_scales(channels: Channels, input_squares: Tensor, floats: FloatWeights) -> Tensor:
    def relative_size(squares: Tensor) -> Tensor:
        sizes = torch.zeros(int(channels.of_column.max()) + 1).index_add_(0, channels.of_column, squares).sqrt()
        return (sizes / sizes.mean().clamp(min=1e-30)).nan_to_num(1).clamp(1 / SCALE_RANGE, SCALE_RANGE)

    # Each row has scales of its own, so all rows count alike.
    rows = (nn.functional.normalize(reader.read(floats.tensors)) for reader in channels.readers)
    weight_squares = torch.stack([matrix.square_().sum(0) for matrix in rows]).sum(0)
    return relative_size(input_squares) ** INPUT_POWER / relative_size(weight_squares) ** WEIGHT_POWER


def _rescale(channels: Channels, scales: Tensor, floats: FloatWeights, edits: dict[str, Edit]) -> None:
    def multiply(tensor: FileTensor, on_first_axis: bool, places: Tensor, gains: Tensor) -> None:
        edit, shape = edits[str(tensor.source)], floats.tensors[str(tensor.source)].shape
        name, size = ("first_gain", shape[0]) if on_first_axis else ("last_gain", shape[-1])
        current = torch.ones(size) if getattr(edit, name) is None else getattr(edit, name)
        current[places] *= gains
        edit.offset = tensor.offset
        setattr(edit, name, current)

    for reader in {reader.source: reader for reader in channels.readers}.values():
        multiply(reader, reader.transposed, torch.arange(reader.shape[1]), scales[channels.of_column])
    for producer in channels.producers:
        rows = torch.arange(len(scales)) + channels.first_row
        multiply(producer, not producer.transposed, rows if producer.rows is None else producer.rows[rows], 1 / scales)


def _center_head(tensors: dict[str, FileTensor], layout: Layout, floats: FloatWeights, edits: dict[str, Edit]) -> None:
    """A tied head's rows are also looked up, so that takes a position embedding to give the mean row back."""
    embedding, positions = tensors["token_embd.weight"], tensors.get("position_embd.weight")
    head = tensors.get("output.weight", embedding)
    is_tied, is_capped = head.source == embedding.source, any("softcapping" in key for key in layout.metadata)
    if layout.architecture not in PRE_NORM or is_capped or (is_tied and not positions):
        return
    stored = edits[str(head.source)].applied_to(floats.tensors[str(head.source)])
    sums = [(piece.sum(0), piece.square().sum()) for piece in stored.pieces()]
    mean, mean_square = (sum(parts) / stored.shape[0] for parts in zip(*sums, strict=True))
    if mean.square().sum() > 2 * MEAN_MUST_SAVE * mean_square:
        edits[str(head.source)].shift = -mean
        if is_tied and positions:
            edits[str(positions.source)].shift = mean
