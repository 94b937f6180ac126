"""The sizes of a matrix's input channels."""

from collections.abc import Iterable

import torch
from torch import Tensor

from hfquant.common.progress import track
from hfquant.methods.calibration.batches import Calibration, without_padding
from hfquant.methods.calibration.runner import each_input


@torch.no_grad()
def input_squares(calibration: Calibration, layers: Iterable[str], of_peaks: bool = False) -> dict[str, Tensor]:
    """Returns the sum of each input channel's squares, or the largest, for each of these layers that is reached."""
    names = {calibration.model.get_submodule(layer): layer for layer in layers}
    sums: dict[str, Tensor] = {}
    for given in each_input(names, calibration.run, track(calibration.batches, "Measuring each channel's size")):
        name, squares = names[given.module], without_padding(given.x, given.batch).float().square()
        earlier = sums.get(name, torch.zeros(squares.shape[1]))
        sums[name] = earlier.maximum(squares.amax(0).cpu()) if of_peaks else earlier + squares.sum(0).cpu()
    return sums
