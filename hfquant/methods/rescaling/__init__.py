"""`rescale_weights`: changes to a model's weights that keep its probabilities, and make the weights easier to round.

They are not the default, since a LoRA adapter no longer fits the weights, and the logits may be shifted.
"""

from collections.abc import Callable

import torch

from hfquant.architectures import architecture_of, language_model_of
from hfquant.checkpoint.reader import Stored
from hfquant.common.progress import log
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.calibration.batches import Calibration
from hfquant.methods.rescaling.channel_scales import scale_channels
from hfquant.methods.rescaling.edits import Edits
from hfquant.methods.rescaling.head import RoundInputs, cap_tied_inputs, center_head
from hfquant.tasks.language.causal import CausalLanguage
from hfquant.tasks.outputs import divergence

CAVEAT = (
    "Scales were moved between the tensors of the quantized files (rescale_weights), so a LoRA adapter made for the "
    "source does not fit them. Their logits may be shifted, which changes the effect of a repetition penalty. A "
    "language model's last hidden state may be scaled."
)
SMOOTHING_CAVEAT = "SmoothQuant's scales are folded into the weights, so a LoRA adapter for the source does not fit."
SAME_FUNCTION = 1e-5  # the KL, or one minus the cosine, that float32's rounding stays well under


def rescale(
    floats: FloatWeights,
    calibrate: Callable[[FloatWeights], Calibration],
    round_inputs: RoundInputs | None,
    smoothing: float = 0.0,
) -> dict[str, Stored]:
    """The tensors that change, in float32 and read lazily. They are run beside the originals before they are trusted.

    `round_inputs` is what the runtime does to a head's inputs, if it rounds them. With `smoothing`, the scales are
    SmoothQuant's with that alpha, and the head is left alone.
    """
    if (family := architecture_of(language_model_of(floats.model))) is None:
        log.warning("hfquant has no description of this architecture, so its weights are not rescaled.")
        return {}
    calibration, edits = calibrate(floats), Edits(floats)
    has_head = "final_norm" in family.after and isinstance(calibration.task, CausalLanguage) and not smoothing
    scale_channels(edits, family, calibration, smoothing)
    if has_head:
        center_head(edits, family)
    easier = edits.weights
    with torch.no_grad():
        before, after = (one.run(calibration.batches[0]) for one in (calibration, calibrate(easier)))
    if not divergence(before, after) < SAME_FUNCTION:
        log.warning("This model is not wired as its architecture usually is, so its weights are not rescaled.")
        return {}
    if has_head and round_inputs:
        easier = cap_tied_inputs(easier, family, calibrate, round_inputs)
    return {name: stored for name, stored in easier.tensors.items() if stored is not floats.tensors[name]}
