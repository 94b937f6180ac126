"""The random score whose gradient has the Fisher information as its covariance."""

import math
from types import SimpleNamespace

import torch

from hfquant.methods.calibration.batches import Calibration
from hfquant.methods.calibration.gradients import OutputGradients
from hfquant.tasks.outputs import Outputs


def test_the_gradients_of_logits_have_the_softmaxs_fisher_information():
    count, probabilities, found = 100_000, torch.tensor([0, 0.5, 0.3, 0, 0.15, 0.05, 0]), []
    logits = (probabilities.log() + 7).expand(count, -1)
    gradients = OutputGradients(
        Calibration(None, SimpleNamespace(outputs=lambda *_: Outputs(logits=gradients.watch(logits, found.append))), [])
    )
    assert gradients.run(None) == count

    (gradient,) = found  # each row is the drawn class's one-hot vector, less the probabilities
    assert not gradient[:, probabilities == 0].any()
    fisher = probabilities.diag() - probabilities.outer(probabilities)
    # By Hoeffding's inequality, a mean of terms in [-1, 1] is this far from its expectation once in 10^9 draws.
    assert (gradient.T @ gradient / count - fisher).abs().max() < math.sqrt(2 * math.log(2e9) / count)
