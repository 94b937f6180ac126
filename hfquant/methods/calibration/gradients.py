"""Gradients with respect to layers' outputs, whose covariance is the Fisher information of the model's predictions."""

from collections.abc import Callable

import torch
from torch import Tensor

from hfquant.methods.calibration.batches import Calibration
from hfquant.tasks import Batch
from hfquant.tasks.outputs import Outputs


class OutputGradients:
    """A forward hook passes its output through `watch`, and `run` then takes a batch forwards and backwards."""

    def __init__(self, calibration: Calibration) -> None:
        self.calibration, self.generator = calibration, torch.Generator().manual_seed(0)
        # This zero is added to every watched output. Asking for its gradient runs the backward pass through all of
        # them, whether or not the weights require gradients, and computes none for the weights.
        self.anchor = torch.zeros((), requires_grad=True)

    def watch(self, output: Tensor, on_gradient: Callable[[Tensor], None]) -> Tensor:
        (watched := output + self.anchor).register_hook(on_gradient)
        return watched

    @torch.enable_grad()
    def run(self, batch: Batch) -> int:
        """Returns how many predictions the gradients are summed over."""
        score, predictions = _random_score(self.calibration.run(batch), self.generator)
        if score.requires_grad:
            torch.autograd.grad(score, self.anchor, allow_unused=True)
        return predictions


def _random_score(outputs: Outputs, generator: torch.Generator) -> tuple[Tensor, int]:
    """A sum over predictions whose gradient has the Fisher information as its covariance, and their number.

    For logits, it is the log probability of a class drawn from the model's own prediction. For vectors and scores,
    whose divergence is a squared distance, it is their projection on a Gaussian direction.
    """
    if outputs.logits is not None:
        log_probabilities = outputs.logits.log_softmax(-1)
        drawn = torch.multinomial(log_probabilities.detach().exp().cpu(), 1, generator=generator)
        return log_probabilities.gather(1, drawn.to(log_probabilities.device)).sum(), len(log_probabilities)
    if outputs.vectors is not None:
        values = torch.nn.functional.normalize(outputs.vectors)
    else:
        assert outputs.scores is not None
        values = outputs.scores / outputs.scores.detach().square().mean().sqrt()
    return (values * torch.randn(values.shape, generator=generator).to(values)).sum(), len(values)
