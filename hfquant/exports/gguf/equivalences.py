"""`rescale_weights`: changes to a model's weights that keep its probabilities, and make the weights easier to round.

They are not the default, since a LoRA adapter no longer fits the weights, and the logits may be shifted.
"""

from collections.abc import Callable

import torch

from hfquant.common.progress import log
from hfquant.exports.gguf.channel_scales import PRE_NORM, scale_channels
from hfquant.exports.gguf.edits import Edits
from hfquant.exports.gguf.head import cap_tied_inputs, center_head
from hfquant.exports.gguf.layout import Layout
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.calibration.batches import Calibration
from hfquant.tasks.causal import CausalLanguage
from hfquant.tasks.outputs import divergence

SAME_FUNCTION = 1e-5  # the KL, or one minus the cosine, that float32's rounding stays well under


def easier_weights(
    floats: FloatWeights, layout: Layout, calibrate: Callable[[FloatWeights], Calibration]
) -> FloatWeights:
    """The edited weights, which are read lazily. They are run beside the originals before they are trusted."""
    if layout.architecture not in (*PRE_NORM, "bert"):
        return floats
    calibration, edits = calibrate(floats), Edits(floats)
    has_head = layout.architecture in PRE_NORM and isinstance(calibration.task, CausalLanguage)
    scale_channels(edits, layout, calibration)
    if has_head:
        center_head(edits, layout)
    with torch.no_grad():
        before, after = (one.run(calibration.batches[0]) for one in (calibration, calibrate(edits.weights)))
    if not divergence(before, after) < SAME_FUNCTION:
        log.info("This model is not wired as its architecture usually is, so its channels are not rescaled")
        return floats
    return cap_tied_inputs(edits.weights, layout, calibrate) if has_head else edits.weights
