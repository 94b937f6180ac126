"""Gradients with respect to layers' outputs, whose covariance is the Fisher information of the model's predictions."""

from collections.abc import Callable

import torch
from torch import Tensor

from hfquant.methods.calibration.batches import Calibration
from hfquant.methods.calibration.offloading import activations_on_disk
from hfquant.tasks import Batch
from hfquant.tasks.outputs import Outputs


class OutputGradients:
    """Delivers the gradient of a random score with respect to chosen layers' outputs.

    The caller's forward hooks pass those outputs through `watch`, and `run` then takes a batch forwards and backwards.
    """

    def __init__(self, calibration: Calibration) -> None:
        self.calibration, self.generator = calibration, torch.Generator().manual_seed(calibration.ranks.index)
        # This zero is added to every watched output. Asking for its gradient runs the backward pass through all of
        # them, whether or not the weights require gradients, and computes none for the weights.
        self.anchor = torch.zeros((), requires_grad=True)

    def watch(self, output: Tensor, on_gradient: Callable[[Tensor], None]) -> Tensor:
        """Returns a tensor to use in place of `output`. The backward pass calls `on_gradient` with its gradient."""
        (watched := output + self.anchor).register_hook(on_gradient)
        return watched

    @torch.enable_grad()
    def run(self, batch: Batch) -> int:
        """Runs one batch forwards and backwards, and returns how many predictions its gradients are summed over."""
        with activations_on_disk(self.calibration.saved_in()):
            score, predictions = _random_score(self.calibration.run(batch), self.generator)
            if score.requires_grad:
                torch.autograd.grad(score, self.anchor, allow_unused=True)
        return predictions


def _random_score(outputs: Outputs, generator: torch.Generator) -> tuple[Tensor, int]:
    """Returns a scalar whose gradient has the Fisher information as its covariance, and the number of predictions.

    The scalar is a sum with a term for each prediction. For logits, the term is the log probability of a class drawn
    from the model's own prediction. For vectors and scores, whose divergence is a squared distance, the term is their
    projection on a Gaussian direction.
    """
    if outputs.logits is not None:
        log_probabilities = outputs.logits.log_softmax(-1)
        # Inverse transform sampling takes one random number for each prediction. torch.multinomial would draw one for
        # every class, on one thread.
        cumulative = log_probabilities.detach().float().exp().cumsum_(1)
        draws = torch.rand(len(cumulative), 1, generator=generator).to(cumulative.device) * cumulative[:, -1:]
        drawn = torch.searchsorted(cumulative, draws, right=True).clamp_(max=cumulative.shape[1] - 1)
        return log_probabilities.gather(1, drawn).sum(), len(log_probabilities)
    if outputs.vectors is not None:
        values = torch.nn.functional.normalize(outputs.vectors)
    else:
        assert outputs.scores is not None
        values = outputs.scores / outputs.scores.detach().square().mean().sqrt()
    return (values * torch.randn(values.shape, generator=generator).to(values)).sum(), len(values)
