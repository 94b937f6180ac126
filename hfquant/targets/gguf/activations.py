"""How llama.cpp rounds a product's inputs: to 8 bits, with one step for each super-block of the matrix's type."""

from torch import Tensor

from hfquant.formats.base import split_columns
from hfquant.formats.blocks import SUPER_BLOCK


def round_inputs(x: Tensor) -> Tensor:
    blocks = split_columns(x, 32 if x.shape[-1] % SUPER_BLOCK else SUPER_BLOCK)
    step = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / step).round() * step).flatten(-2)[..., : x.shape[-1]]


def rounding_noise(squares: Tensor, width: int) -> float:
    """Returns the mean squared error of rounding `width` inputs with one step, over the median channel's square.

    The largest of them sets the step, and an error is uniform within a step.
    """
    steps_squared = split_columns(squares, width).amax(-1) / 127**2
    return float(steps_squared.mean() / 12 / squares.median().clamp(min=1e-30))
