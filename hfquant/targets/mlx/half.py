"""Whether a bfloat16 model can run in float16. MLX computes in the dtype of a model's scales and norms.

float16 has three more bits. Those matter most where a massive activation is added to the hidden state, and taken off
again. But it ends at 65,504, so it is chosen only if all that the model computes has been seen to fit.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from hfquant.common.progress import track
from hfquant.methods.calibration.batches import Calibration

# The largest values are massive activations, which depend on a text's first token. Over 6,000 of those, SmolLM2's are
# at most a quarter above their median. A tensor whose peak is below the range would be mostly subnormal.
FIRST_TOKENS = 256  # from all over the vocabulary, since the calibration texts may all start alike
PEAK_RANGE = (2.0**-12, torch.finfo(torch.float16).max / 2)


@torch.no_grad()
def fits_float16(calibration: Calibration, trunk: PreTrainedModel) -> bool:
    """Runs the batches, and checks every module's inputs and outputs in `trunk`, and attention's scores."""
    peaks: list[float] = []

    def watch(module: nn.Module, args: object, output: object) -> None:
        if not any(module.children()):  # the others are also given masks, which hold the lowest float
            peaks.extend(_peaks((args, output)))
        elif module is not trunk:
            peaks.extend(_peaks(output))

    with ExitStack() as cleanup, _Scores() as scores:
        for module in trunk.modules():
            cleanup.enter_context(module.register_forward_hook(watch))
        for batch in track(calibration.batches, "Checking whether the activations fit float16"):
            calibration.run(batch)
        firsts = torch.linspace(0, trunk.config.vocab_size - 1, FIRST_TOKENS, device=trunk.device).long()
        trunk(input_ids=firsts[:, None], use_cache=False)
    peaks.extend(_peaks([parameter for parameter in trunk.parameters() if parameter.ndim == 1]))
    least, most = PEAK_RANGE
    are_scores_known = bool(scores.bounds) and all(bound <= most for bound in scores.bounds)
    return are_scores_known and all(peak == 0 or least <= peak <= most for peak in peaks)


def _peaks(values: object) -> Iterator[float]:
    for leaf in tree_leaves(values):
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel():
            yield float(leaf.abs().max())


class _Scores(TorchFunctionMode):
    """Bounds the scores of each call of attention, which no module returns, by its longest query and key."""

    def __init__(self) -> None:
        super().__init__()
        self.bounds: list[float] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.scaled_dot_product_attention:
            query, key = (float(x.norm(dim=-1).max()) for x in args[:2])
            self.bounds.append(query * key * (kwargs.get("scale") or args[0].shape[-1] ** -0.5))
        return func(*args, **kwargs)
