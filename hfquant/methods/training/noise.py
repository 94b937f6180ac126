"""Quant-Noise (Fan et al., "Training with Quantization Noise for Extreme Model Compression").

Each forward pass quantizes only a random share of the weights. The model learns to tolerate quantization, while the
rest of the weights still get unbiased gradients.
"""

from functools import partial

import torch
from pydantic import ValidationError
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from hfquant.errors import InputError, describe_invalid
from hfquant.formats.base import ceil_div
from hfquant.layers.find import Use, Weight, distinct, find_weights, tied_groups
from hfquant.layers.geometry import Geometry
from hfquant.methods.clipping import Distribution, least_error
from hfquant.methods.training.hooks import transform_weight
from hfquant.methods.training.settings import Noise

BINS = 512
SHORTEST_INTERVAL = 8  # forward passes between two fits of a range, unless `update_step` is less


class QuantNoise:
    """Adds Quant-Noise (Fan et al.) to a float model's linear layers, embeddings and convolutions.

    Train the model as usual, and quantize it afterwards. The noise lasts until `remove`, or the end of a `with` block.
    It is applied by hooks, so the model's parameters and their names do not change.

    Args:
        model: The float model.
        kind: `"scalar"` prepares for integer formats. It rounds a share `p` of the weights in training mode, with a
            straight-through estimator for the gradient, and all of them in evaluation mode. `"block"` prepares for
            product quantization. It zeroes a share `p` of the blocks of weights in training mode, as dropout does,
            and none in evaluation mode. In a language model's head, a block falls to the mean row instead of zero.
        p: The probability that a value, or a block, gets noise in a forward pass. From 0 to 1; below 1 for blocks.
        bits: For scalar noise, the width of the integers to round to, from 2 to 8.
        update_step: For scalar noise, the most forward passes in training mode that a layer makes before its
            clipping ranges are fitted again. Early in training they are fitted more often.
        activations: For scalar noise, whether each layer's output is rounded as well as its weight.
        block: For block noise, the number of consecutive weights of a row in a block, from 1 to 64.

    Raises:
        InputError: If an argument is out of range, or the model has no float layer of those kinds.
    """

    def __init__(
        self,
        model: nn.Module,
        kind: str = "scalar",
        *,
        p: float = 0.2,
        bits: int = 8,
        update_step: int = 1000,
        activations: bool = True,
        block: int = 4,
    ) -> None:
        given = {
            "kind": kind,
            "p": p,
            "bits": bits,
            "update_step": update_step,
            "activations": activations,
            "block": block,
        }
        try:
            self._noise = Noise.model_validate(given)
        except ValidationError as error:
            raise InputError(f"QuantNoise: {describe_invalid(error)}") from None
        weights, _ = find_weights(model, distinct(tied_groups(model)))
        # By module, so that one with two names gets its noise once.
        uses = {use.module: (weight, use) for weight in weights for use in weight.uses if use.parameter == "weight"}
        if not uses:
            raise InputError("This model has no float Linear, Embedding or convolution to put noise on.")
        self._ranges: dict[str, tuple[int, float, float]] = {}  # for each tensor: (training passes, low, high)
        self._training: bool | None = None  # overrides each layer's own mode, unless None
        self._head = getattr(model, "get_output_embeddings", lambda: None)()
        self._handles = [handle for weight, use in uses.values() for handle in self._attach(weight, use)]

    def remove(self) -> None:
        """Takes the noise off the model. Calling it again does nothing."""
        while self._handles:
            self._handles.pop().remove()

    def __enter__(self) -> "QuantNoise":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def _attach(self, weight: Weight, use: Use) -> list[RemovableHandle]:
        if self._noise.kind == "block":
            is_head = use.module is self._head or (use.kind == "linear" and "embedding" in weight.kinds)
            return transform_weight(use.module, partial(self._drop_blocks, use.module, weight.geometry, is_head))
        handles = transform_weight(use.module, partial(self._round, use.module, use.name))
        if self._noise.activations:
            handles.append(
                use.module.register_forward_hook(lambda layer, _, y: self._round(layer, f"{use.name} output", y))
            )
        return handles

    def _trains(self, module: nn.Module) -> bool:
        return module.training if self._training is None else self._training

    def _drop_blocks(self, module: nn.Module, geometry: Geometry, is_head: bool, weight: Tensor) -> Tensor:
        if not self._trains(module):
            return weight
        block, p = self._noise.block, self._noise.p
        kept = torch.rand(geometry.rows, ceil_div(geometry.columns, block), device=weight.device) >= p
        matrix = geometry.to_matrix(weight)
        # A head's mean row adds the same to every logit, so softmax ignores it and training leaves it free to grow.
        # Dropping it from some rows and not others would drown the logits' differences.
        centre = matrix.mean(0) if is_head else 0
        dropped = (matrix - centre) * kept.repeat_interleave(block, 1)[:, : geometry.columns] / (1 - p)
        return geometry.from_matrix(centre + dropped)

    def _round(self, module: nn.Module, name: str, x: Tensor) -> Tensor:
        """Fake-quantizes x with a straight-through estimator: the rounding error is added as a constant."""
        training, top = self._trains(module), 2**self._noise.bits - 1
        passes = self._ranges[name][0] if name in self._ranges else 0
        if name not in self._ranges or (training and passes % self._refit_interval(passes) == 0):
            low, high = _histogram_range(x.detach().float(), top)
        else:
            _, low, high = self._ranges[name]
        self._ranges[name] = (passes + training, low, high)
        step = (high - low) / top or 1.0
        zero = round(-low / step)
        error = (x.detach() / step).round_().clamp_(-zero, top - zero).mul_(step).sub_(x.detach())
        return x + (error.mul_(torch.rand_like(error) < self._noise.p) if training else error)

    def _refit_interval(self, passes: int) -> int:
        """Returns the passes between two fits of a range: a 16th to an 8th of those so far, up to `update_step`.

        A new model's values grow severalfold in its first few hundred steps. A range that lags behind clips most of
        them, and the straight-through gradient then pushes them further out.
        """
        return min(max(2 ** passes.bit_length() // 16, SHORTEST_INTERVAL), self._noise.update_step)


def _histogram_range(x: Tensor, steps: int) -> tuple[float, float]:
    """Returns the clipping range that gives `x` the least squared error with `steps` equal steps."""
    low, high = map(float, x.aminmax())
    counts = x.histc(BINS, low, high).long().tolist()
    return least_error(Distribution(low, high, 0, 0, 0, 0, 0, counts), steps)
