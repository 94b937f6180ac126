"""The sizes of a matrix's input channels."""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from hfquant.common.progress import track
from hfquant.methods.calibration.batches import Calibration, without_padding


@torch.no_grad()
def input_squares(calibration: Calibration, modules: dict[str, nn.Module]) -> dict[str, Tensor]:
    """Returns the sum of each input channel's squares, for each named module that the batches reach."""
    sums: dict[str, Tensor] = {}

    def add(name: str, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        sums[name] = without_padding(inputs[0], batch).float().square().sum(0).cpu() + sums.get(name, 0)

    with ExitStack() as cleanup:
        for name, module in modules.items():
            cleanup.enter_context(module.register_forward_pre_hook(partial(add, name)))
        for batch in track(calibration.batches, "Measuring each channel's size"):
            calibration.run(batch)
    return sums
