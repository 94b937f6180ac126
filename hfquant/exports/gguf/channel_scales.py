"""Moves a scale for each channel from a matrix's input into its columns, as AWQ does (Lin et al., 2023).

Column j is multiplied by c[j], and whatever produces input j is divided by it: a norm's weight, or a row of the matrix
before. A block's rounding step grows with weights * c, and the harm of that step with inputs / c, so without GPTQ the
best c is near sqrt(input size / weight size). It also evens out the activations, which llama.cpp rounds to 8 bits.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from hfquant.exports.gguf.activations import input_squares
from hfquant.exports.gguf.edits import Edits
from hfquant.exports.gguf.layout import FileTensor, Layout
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.calibration.batches import Calibration

PRE_NORM = ("llama", "qwen2", "qwen3", "gemma2", "gemma3", "phi3", "gpt2")  # a norm's output goes only into matrices
INPUT_POWER, WEIGHT_POWER = 0.2, 0.5  # GPTQ already protects large inputs, so they get less than the square root
SCALE_RANGE = 30.0  # a channel's RMS counts as at most this many times above or below the mean


@dataclass(frozen=True)
class Channels:
    """One activation: the rows that produce it, and the matrices that read it."""

    producers: list[FileTensor]  # a norm's weight or a matrix, and its bias
    first_row: int  # of the producers, as they may be fused with others
    readers: list[FileTensor]
    of_column: Tensor  # each column's channel. Under grouped-query attention, several heads read one.


def scale_channels(edits: Edits, layout: Layout, calibration: Calibration) -> None:
    all_channels = list(_channels({tensor.name: tensor for tensor in layout.tensors if tensor.source}, layout))
    squares = input_squares(calibration, {one.readers[0].name: _module(calibration, one) for one in all_channels})
    for channels in (one for one in all_channels if one.readers[0].name in squares):
        scales = _best_scales(channels, squares[channels.readers[0].name], edits.floats)
        for reader in {reader.source: reader for reader in channels.readers}.values():
            edits.scale_columns(reader, scales[channels.of_column])
        for producer in channels.producers:
            edits.scale_rows(producer, 1 / scales, channels.first_row)


def _module(calibration: Calibration, channels: Channels) -> nn.Module:
    return calibration.model.get_submodule(str(channels.readers[0].source).rpartition(".")[0])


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


def _best_scales(channels: Channels, input_squares: Tensor, floats: FloatWeights) -> Tensor:
    def relative_size(squares: Tensor) -> Tensor:
        sizes = torch.zeros(int(channels.of_column.max()) + 1).index_add_(0, channels.of_column, squares).sqrt()
        return (sizes / sizes.mean().clamp(min=1e-30)).nan_to_num(1).clamp(1 / SCALE_RANGE, SCALE_RANGE)

    # Each row has scales of its own, so all rows count alike.
    rows = (nn.functional.normalize(reader.read(floats.tensors)) for reader in channels.readers)
    weight_squares = torch.stack([matrix.square_().sum(0) for matrix in rows]).sum(0)
    return relative_size(input_squares) ** INPUT_POWER / relative_size(weight_squares) ** WEIGHT_POWER
