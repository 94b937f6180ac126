"""The sizes of a matrix's input channels."""

from collections.abc import Iterable

import torch
from torch import Tensor

from hfquant.common.progress import track
from hfquant.methods.calibration.batches import Calibration, without_padding
from hfquant.methods.calibration.runner import each_input


@torch.no_grad()
def input_squares(calibration: Calibration, layers: Iterable[str]) -> dict[str, Tensor]:
    """Returns the sum of each input channel's squares, for each of these layers that the batches reach."""
    names = {calibration.model.get_submodule(layer): layer for layer in layers}
    sums: dict[str, Tensor] = {}
    for given in each_input(names, calibration.run, track(calibration.batches, "Measuring each channel's size")):
        name = names[given.module]
        sums[name] = without_padding(given.x, given.batch).float().square().sum(0).cpu() + sums.get(name, 0)
    return sums
