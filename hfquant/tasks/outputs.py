"""A model's outputs in the few forms that can be compared, and the fidelity figures that compare them.

Throughout, `was` is the float source's output and `now` is the quantized model's.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, kl_div, mse_loss


@dataclass(frozen=True)
class Outputs:
    vectors: Tensor | None = None  # [samples, width]
    logits: Tensor | None = None  # [predictions, classes]
    scores: Tensor | None = None  # [values]
    targets: Tensor | None = None  # [predictions], the true next tokens, for perplexity
    states: Tensor | None = None  # [tokens, width], hidden states before pooling, for distillation


def kl_divergence(was: Tensor, now: Tensor) -> Tensor:
    """Returns KL(source ‖ quantized) in nats for each row of logits. A source logit of -inf adds nothing."""
    was, now = (logits.clamp(min=-1e30).log_softmax(-1) for logits in (was, now))
    return kl_div(now, was, log_target=True, reduction="none").sum(-1)


def divergence(was: Outputs, now: Outputs) -> Tensor:
    """Returns a differentiable loss: the sum of cosine distance, KL and relative squared error, where each applies."""
    terms = []
    if was.vectors is not None and now.vectors is not None:
        terms.append(1 - cosine_similarity(was.vectors, now.vectors).mean())
    if was.logits is not None and now.logits is not None:
        terms.append(kl_divergence(was.logits, now.logits).mean())
    if was.scores is not None and now.scores is not None:
        terms.append(mse_loss(now.scores, was.scores) / was.scores.square().mean().clamp(min=1e-12))
    return torch.stack(terms).sum()


class Fidelity:
    """Accumulates fidelity figures over batches. It keeps one number for each sample or prediction, not the outputs."""

    def __init__(self) -> None:
        self.values: dict[str, list[Tensor]] = defaultdict(list)
        self.scores: list[Tensor] = []

    def add(self, was: Outputs, now: Outputs) -> None:
        if was.vectors is not None and now.vectors is not None:
            both_zero = ~(was.vectors.any(1) | now.vectors.any(1))
            cosines = cosine_similarity(was.vectors.double(), now.vectors.double(), eps=1e-100)
            self.values["cosine"].append(cosines + both_zero)
        if was.logits is not None and now.logits is not None:
            # Small tensors kept between the large ones would pin the heap, so each piece's result becomes floats.
            pieces = zip(was.logits.split(8), now.logits.split(8), strict=True)
            found = [kl for before, after in pieces for kl in kl_divergence(before.double(), after.double()).tolist()]
            self.values["kl"].append(torch.tensor(found, dtype=torch.float64))
            self.values["agreement"].append(was.logits.argmax(-1) == now.logits.argmax(-1))
            if was.targets is not None:
                before, after = (token_losses(logits, was.targets) for logits in (was.logits, now.logits))
                self.values["perplexity_ratio"].append(after - before)
        if was.scores is not None and now.scores is not None:
            self.scores.append(torch.stack([was.scores, now.scores]))

    def include(self, other: "Fidelity") -> None:
        for name, parts in other.values.items():
            self.values[name] += parts
        self.scores += other.scores

    def figures(self) -> dict[str, float]:
        means = {name: torch.cat(parts).double().mean() for name, parts in self.values.items()}
        if "perplexity_ratio" in means:
            means["perplexity_ratio"] = means["perplexity_ratio"].exp()
        if self.scores and (scores := torch.cat(self.scores, 1).double())[0].std().nan_to_num() > 0:
            means["correlation"] = scores.corrcoef()[0, 1]
        return {name: float(value) for name, value in means.items()}


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits, targets.to(logits.device), reduction="none")
