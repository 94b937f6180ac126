"""Makes a language model's head easier to round, and its input easier for llama.cpp to round."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from hfquant.exports.gguf.activations import input_squares
from hfquant.exports.gguf.edits import Edits
from hfquant.exports.gguf.layout import FileTensor, Layout
from hfquant.formats.base import split_columns
from hfquant.formats.ggml import SUPER_BLOCK
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.calibration.batches import Calibration
from hfquant.tasks.outputs import divergence

MEAN_MUST_SAVE = 0.04  # of the head's squared norm
CAPS = (16, 64)  # to try for the head's largest input channels, as multiples of the median channel


def center_head(edits: Edits, layout: Layout) -> None:
    """Subtracts the mean row. It adds the same to every logit, which softmax ignores, yet can be most of the head.

    A tied head's rows are also looked up, so there it takes a position embedding to give the mean row back.
    """
    tensors = {tensor.name: tensor for tensor in layout.tensors}
    head, is_tied = _head(tensors)
    positions = tensors.get("position_embd.weight")
    if any("softcapping" in key for key in layout.metadata) or (is_tied and not positions):
        return
    stored = edits.tensors[str(head.source)]
    sums = [(piece.float().sum(0), piece.float().square().sum()) for piece in stored.pieces()]
    mean, mean_square = (torch.stack(parts).sum(0) / stored.shape[0] for parts in zip(*sums, strict=True))
    if mean.square().sum() > MEAN_MUST_SAVE * mean_square:
        edits.add_to_rows(head, -mean)
        if is_tied and positions:
            edits.add_to_rows(positions, mean)


@torch.no_grad()
def cap_tied_inputs(
    floats: FloatWeights, layout: Layout, calibrate: Callable[[FloatWeights], Calibration]
) -> FloatWeights:
    """Moves the largest channels' scales from the last norm into a tied head, if that is measured to pay.

    llama.cpp rounds up to 256 activations with one step. gpt2's head has inputs 400 times the median, which leave
    nothing of their neighbours. Unlike other channel scales this one is not exact, since it also scales those columns
    of the embedding. But where an input is that large, the column is usually next to zero.
    """
    tensors = {tensor.name: tensor for tensor in layout.tensors}
    (head, is_tied), calibration = _head(tensors), calibrate(floats)
    if not is_tied:
        return floats
    sizes = input_squares(calibration, {"head": _head_module(calibration)})["head"].sqrt()
    candidates = [floats]
    for cap in CAPS:
        if (scales := (sizes / (cap * sizes.median())).nan_to_num(1, 1).clamp(min=1)).max() > 1:
            edits = Edits(floats)
            edits.scale_columns(head, scales)
            for name in tensors.keys() & {"output_norm.weight", "output_norm.bias"}:
                edits.scale_rows(tensors[name], 1 / scales)
            candidates.append(edits.weights)
    if len(candidates) == 1:
        return floats
    batch = calibration.batches[-1]
    expected = calibration.run(batch)

    def cost(weights: FloatWeights) -> float:
        changed = calibrate(weights)
        with _head_module(changed).register_forward_pre_hook(lambda _, inputs: _as_llama_cpp_rounds(inputs[0])):
            return float(divergence(expected, changed.run(batch)))

    return min(candidates, key=cost)


def _head(tensors: dict[str, FileTensor]) -> tuple[FileTensor, bool]:
    """The head, and whether it is tied to the embedding."""
    embedding = tensors["token_embd.weight"]
    head = tensors.get("output.weight", embedding)
    return head, head.source == embedding.source


def _head_module(calibration: Calibration) -> nn.Module:
    return calibration.model.get_output_embeddings()  # type: ignore[operator]


def _as_llama_cpp_rounds(x: Tensor) -> Tensor:
    blocks = split_columns(x, 32 if x.shape[-1] % SUPER_BLOCK else SUPER_BLOCK)
    step = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / step).round() * step).flatten(-2)[..., : x.shape[-1]]
