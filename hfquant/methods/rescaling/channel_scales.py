"""Moves a scale for each channel from a matrix's input into its columns, as AWQ does (Lin et al., 2023).

Column j is multiplied by c[j], and whatever produces input j is divided by it: a norm's weight, or a row of the matrix
before. A block's rounding step grows with weights * c, and the harm of that step with inputs / c, so without GPTQ the
best c is near sqrt(input size / weight size). It also evens out the activations, which runtimes round to 8 bits.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hfquant.architectures import language_model_of
from hfquant.architectures.base import SAME_INPUT, Architecture
from hfquant.methods.calibration.batches import Calibration
from hfquant.methods.calibration.channel_sizes import input_squares
from hfquant.methods.rescaling.edits import Edits

INPUT_POWER, WEIGHT_POWER = 0.2, 0.5  # GPTQ already protects large inputs, so they get less than the square root
SCALE_RANGE = 30.0  # a channel's RMS counts as at most this many times above or below the mean


@dataclass(frozen=True)
class Channels:
    """One activation: the module whose last outputs it is, and the matrices that read it."""

    producer: nn.Module
    readers: list[nn.Module]
    of_column: Tensor  # each column's channel. Under grouped-query attention, several heads read one.


def scale_channels(edits: Edits, family: Architecture, calibration: Calibration, smoothing: float = 0.0) -> None:
    """With `smoothing`, c = input peak^smoothing / weight size^(1 - smoothing), which is for the activations' sake."""
    by_reader = {edits.paths[own.readers[0]]: own for own in _channels(edits, family, with_head=not smoothing)}
    for path, squares in input_squares(calibration, by_reader, of_peaks=bool(smoothing)).items():
        channels = by_reader[path]
        scales = _best_scales(channels, squares, edits, smoothing)
        for reader in channels.readers:
            edits.scale_inputs(reader, scales[channels.of_column])
        edits.scale_outputs(channels.producer, 1 / scales, family.norm_offset)


def _channels(edits: Edits, family: Architecture, with_head: bool) -> Iterator[Channels]:
    """The activations that go only into matrices, with nothing in between that a scale would not pass through."""

    def plain(producers: list[nn.Module], readers: list[nn.Module]) -> Iterator[Channels]:
        if producers and readers:
            yield Channels(producers[0], readers, torch.arange(edits.shape(readers[0])[1]))

    model: PreTrainedModel = edits.floats.model
    trunk = language_model_of(model)
    heads, (attention_inputs, mlp_inputs) = trunk.config.num_attention_heads, SAME_INPUT
    group = heads // getattr(trunk.config, "num_key_value_heads", heads)
    for block in trunk.get_submodule(family.blocks):
        yield from plain(family.modules(block, "attention_norm"), family.modules(block, *attention_inputs))
        if values := family.modules(block, "value", "qkv"):  # a hybrid's other blocks have none
            [output] = family.modules(block, "attention_output")
            columns = torch.arange(edits.shape(output)[1])
            head_dim = len(columns) // heads
            yield Channels(values[0], [output], columns // head_dim // group * head_dim + columns % head_dim)
        yield from plain(family.modules(block, "mlp_norm"), family.modules(block, *mlp_inputs))
        if family.modules(block, "gate", "gate_up"):  # without a gate, the activation function is in the way
            yield from plain(family.modules(block, "up", "gate_up"), family.modules(block, "down"))
    head = model.get_output_embeddings() if with_head else None
    if "final_norm" in family.after and head is not None and edits.key(head) != edits.key(model.get_input_embeddings()):
        yield from plain([trunk.get_submodule(family.after["final_norm"])], [head])


def _best_scales(channels: Channels, input_squares: Tensor, edits: Edits, smoothing: float) -> Tensor:
    def rows_of(matrix: nn.Module) -> Tensor:
        values = edits.floats.tensors[edits.key(matrix)].load().float()
        return values.T if isinstance(matrix, Conv1D) else values

    def relative_size(squares: Tensor, most: float = SCALE_RANGE) -> Tensor:
        sizes = torch.zeros(int(channels.of_column.max()) + 1).index_add_(0, channels.of_column, squares).sqrt()
        return (sizes / sizes.mean().clamp(min=1e-30)).nan_to_num(1).clamp(1 / SCALE_RANGE, most)

    # Each row has scales of its own, so all rows count alike.
    rows = (nn.functional.normalize(rows_of(reader)) for reader in channels.readers)
    weight_squares = torch.stack([matrix.square_().sum(0) for matrix in rows]).sum(0)
    if smoothing:
        return relative_size(input_squares, SCALE_RANGE**2) ** smoothing / relative_size(weight_squares) ** (
            1 - smoothing
        )
    return relative_size(input_squares) ** INPUT_POWER / relative_size(weight_squares) ** WEIGHT_POWER
