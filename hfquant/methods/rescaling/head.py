"""Makes a language model's head easier to round, and its input easier for a runtime to round."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hfquant.architectures.base import Architecture
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.calibration.batches import Calibration
from hfquant.methods.calibration.channel_sizes import input_squares
from hfquant.methods.rescaling.edits import Edits
from hfquant.tasks.outputs import divergence

MEAN_MUST_SAVE = 0.04  # of the head's squared norm
CAPS = (16, 64)  # to try for the head's largest input channels, as multiples of the median channel

RoundInputs = Callable[[Tensor], Tensor]  # [..., columns] to what a runtime multiplies by in their place


def center_head(edits: Edits, family: Architecture) -> None:
    """Subtracts the mean row. It adds the same to every logit, which softmax ignores, yet can be most of the head.

    A tied head's rows are also looked up, so there it takes a position embedding to give the mean row back.
    """
    model = edits.floats.model
    head, is_tied = _head(edits)
    positions = family.before.get("position_embedding")
    if getattr(model.config, "final_logit_softcapping", None) or (is_tied and not positions):
        return
    stored = edits.tensors[edits.key(head)]
    sums = [(piece.float().sum(0), piece.float().square().sum()) for piece in stored.pieces()]
    mean, mean_square = (torch.stack(parts).sum(0) / stored.shape[0] for parts in zip(*sums, strict=True))
    if mean.square().sum() > MEAN_MUST_SAVE * mean_square:
        edits.add_to_rows(head, -mean)
        if is_tied and positions:
            edits.add_to_rows(_in_trunk(edits.floats, positions), mean)


@torch.no_grad()
def cap_tied_inputs(
    floats: FloatWeights,
    family: Architecture,
    calibrate: Callable[[FloatWeights], Calibration],
    round_inputs: RoundInputs,
) -> FloatWeights:
    """Moves the largest channels' scales from the last norm into a tied head, if that is measured to pay.

    A runtime rounds many activations with one step. gpt2's head has inputs 400 times the median, which leave
    nothing of their neighbours. Unlike other channel scales this one is not exact, since it also scales those columns
    of the embedding. But where an input is that large, the column is usually next to zero.
    """
    head, is_tied = _head(unedited := Edits(floats))
    if not is_tied:
        return floats
    calibration, path = calibrate(floats), unedited.paths[head]
    sizes = input_squares(calibration, [path])[path].sqrt()
    candidates = [floats]
    for cap in CAPS:
        if (scales := (sizes / (cap * sizes.median())).nan_to_num(1, 1).clamp(min=1)).max() > 1:
            edits = Edits(floats)
            edits.scale_inputs(head, scales)
            edits.scale_outputs(_in_trunk(floats, family.after["final_norm"]), 1 / scales, family.norm_offset)
            candidates.append(edits.weights)
    if len(candidates) == 1:
        return floats
    batch = calibration.batches[-1]
    expected = calibration.run(batch)

    def cost(weights: FloatWeights) -> float:
        changed = calibrate(weights)
        with changed.model.get_submodule(path).register_forward_pre_hook(lambda _, inputs: round_inputs(inputs[0])):
            return float(divergence(expected, changed.run(batch)))

    return min(candidates, key=cost)


def _head(edits: Edits) -> tuple[nn.Module, bool]:
    """The head, and whether it is tied to the embedding."""
    model: PreTrainedModel = edits.floats.model
    head = model.get_output_embeddings()
    return head, edits.key(head) == edits.key(model.get_input_embeddings())


def _in_trunk(floats: FloatWeights, path: str) -> nn.Module:
    model: PreTrainedModel = floats.model
    return model.base_model.get_submodule(path)
