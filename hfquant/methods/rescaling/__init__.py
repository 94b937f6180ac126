"""`rescale_weights`: changes to a model's weights that keep its probabilities, and make the weights easier to round.

They are not the default, since a LoRA adapter no longer fits the weights, and the logits may be shifted.
"""

from collections.abc import Callable

import torch

from hfquant.architectures import architecture_of
from hfquant.common.progress import log
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.calibration.batches import Calibration
from hfquant.methods.rescaling.channel_scales import scale_channels
from hfquant.methods.rescaling.edits import Edits
from hfquant.methods.rescaling.head import cap_tied_inputs, center_head
from hfquant.tasks.language.causal import CausalLanguage
from hfquant.tasks.outputs import divergence

SAME_FUNCTION = 1e-5  # the KL, or one minus the cosine, that float32's rounding stays well under


def easier_weights(floats: FloatWeights, calibrate: Callable[[FloatWeights], Calibration]) -> FloatWeights:
    """The edited weights, which are read lazily. They are run beside the originals before they are trusted."""
    if (family := architecture_of(floats.model)) is None:
        return floats
    calibration, edits = calibrate(floats), Edits(floats)
    has_head = "final_norm" in family.after and isinstance(calibration.task, CausalLanguage)
    scale_channels(edits, family, calibration)
    if has_head:
        center_head(edits, family)
    with torch.no_grad():
        before, after = (one.run(calibration.batches[0]) for one in (calibration, calibrate(edits.weights)))
    if not divergence(before, after) < SAME_FUNCTION:
        log.info("This model is not wired as its architecture usually is, so its channels are not rescaled")
        return floats
    return cap_tied_inputs(edits.weights, family, calibrate) if has_head else edits.weights
