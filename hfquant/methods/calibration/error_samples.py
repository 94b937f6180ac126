"""Samples of the errors that quantization leaves in a weight, and the squared gradients along them.

sensitivity.py has the derivation, and runs the model.
"""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from hfquant.formats.rotated import rotate
from hfquant.layers.convolution import patches
from hfquant.layers.experts import first_weight
from hfquant.methods.base import Job, Method
from hfquant.methods.basis import Basis
from hfquant.methods.calibration.batches import with_batch_axis
from hfquant.methods.calibration.experts import RoutedCall, hidden_of
from hfquant.methods.calibration.tables import is_plain_lookup
from hfquant.methods.gptq import Gptq

# The estimate's relative standard deviation from these is at most sqrt(2 / 64) = 18%. One more bit divides a
# divergence by four, so that is an eighth of a bit.
ERROR_SAMPLES = 64


@dataclass(frozen=True)
class Sensitivity:
    """A weight's divergence per unit of relative squared error. Times a format's error, it forecasts the divergence."""

    rounded: float = 0.0  # for weights that are rounded to nearest
    with_gptq: float = 0.0  # for weights whose rounding errors GPTQ compensates
    rounded_inputs: float = 0.0  # for the layer's activations, whose errors differ from token to token

    def to(self, method: Method) -> float:
        """The sensitivity to the errors of this method."""
        return self.with_gptq if method.observes else self.rounded

    def __add__(self, other: "Sensitivity") -> "Sensitivity":
        return Sensitivity(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, factor: float) -> "Sensitivity":
        return Sensitivity(*(value * factor for value in astuple(self)))


@dataclass(frozen=True, eq=False)
class MatrixErrors:
    """Samples of the errors that quantization leaves in the weight of a linear layer, a convolution or experts."""

    samples: Tensor  # [2 * ERROR_SAMPLES, columns]: errors of a row of unit variance, by rounding and then by GPTQ
    row_variance: Tensor  # [rows], in the rotated basis. Each row has its own scale, so its error is in proportion.
    input_energy: float  # the mean squared length of an input in that basis, which is the Hessian's trace

    @classmethod
    def fit(cls, job: Job, hessian: Tensor, damping: float) -> "MatrixErrors":
        basis = Basis.fit(job.sample(), hessian, job.chunks())
        hessian = basis.hessian(hessian)
        gptq = Gptq.prepare(hessian, 1, damping)
        rounded = torch.randn(ERROR_SAMPLES, len(hessian), generator=torch.Generator().manual_seed(0))
        # GPTQ leaves each column a plain rounding error from its target. Those errors are (w - q) @ feedback.
        compensated, feedback = torch.empty_like(rounded), gptq.feedback.float().cpu()
        compensated[:, gptq.order.cpu()] = torch.linalg.solve_triangular(feedback, rounded, upper=True, left=False)
        samples = rotate(torch.cat([rounded, compensated])) * basis.column_scale  # back in the layer's own basis
        row_variance = torch.cat([basis.weights(rows).square().mean(1) for rows in job.chunks()]).double()
        return cls(samples.float(), row_variance, float(hessian.trace()))

    def summarize_input(self, module: nn.Module, x: Tensor, output: Tensor) -> Tensor:
        """Returns x times each sample error, as [all tokens, samples], which is smaller to keep than x itself."""
        if isinstance(module, nn.Conv1d | nn.Conv2d):
            x = patches(module, with_batch_axis(module, x))
        return x.reshape(-1, x.shape[-1]).float() @ self.samples.to(x.device).T

    def squared_gradients(self, gradient: Tensor, output_errors: Tensor) -> Sensitivity:
        """Returns the squared gradients along the errors. Both arguments are [sequences, tokens, ...]."""
        along_errors = gradient.new_zeros(gradient.shape[-1], len(self.samples))  # [rows, samples]
        for dy, errors in zip(gradient, output_errors, strict=True):
            along_errors += (dy.T @ errors).square_()
        rounded, with_gptq = (self.row_variance @ along_errors.cpu().double()).view(2, -1).mean(1).tolist()
        token_by_token = float(self.row_variance @ gradient.square().sum((0, 1)).cpu().double())
        return Sensitivity(rounded, with_gptq, token_by_token * self.input_energy)


@dataclass(frozen=True, eq=False)
class EmbeddingErrors:
    """The errors of an embedding, whose rows reach the output as they are: there is no GPTQ, and no input to round."""

    variance: float

    @classmethod
    def fit(cls, job: Job) -> "EmbeddingErrors":
        sample = job.sample()
        return cls(float((sample - sample.mean(0)).square().mean()))

    def summarize_input(self, module: nn.Module, ids: Tensor | None, output: Tensor) -> Tensor:
        """Returns [all tokens, 2]: the row that each token reads, or -1 if unknown, and the embedding's scale."""
        scale = float(getattr(module, "embed_scale", 1.0))  # BART and Gemma multiply what they look up
        takes_ids, tokens = is_plain_lookup(module), output.shape[:-1].numel()
        rows = ids.flatten().cpu() if takes_ids and ids is not None and ids.numel() == tokens else -torch.ones(tokens)
        return torch.stack([rows.double(), torch.full((tokens,), scale, dtype=torch.float64)], 1)

    def squared_gradients(self, gradient: Tensor, lookups: Tensor) -> Sensitivity:
        sequences, tokens, width = gradient.shape
        rows, scales = lookups[..., 0].long(), lookups[..., 1:].to(gradient)
        # A sequence's tokens with the same id share one row's error, so their gradients add before the square.
        keys = torch.where(rows < 0, -1 - torch.arange(tokens), rows) * sequences + torch.arange(sequences)[:, None]
        distinct, row = keys.flatten().to(gradient.device).unique(return_inverse=True)
        by_row = gradient.new_zeros(len(distinct), width).index_add_(0, row, (gradient * scales).flatten(0, 1))
        total = float(by_row.square().sum()) * self.variance
        return Sensitivity(total, total)


Errors = MatrixErrors | EmbeddingErrors


def squared_gradients_of_experts(
    experts: Any, errors: dict[str, MatrixErrors], call: RoutedCall, gradient: Tensor
) -> Iterator[tuple[MatrixErrors, Sensitivity]]:
    """Yields each expert's share for each weight in `errors`, given the gradient of one call's output, [tokens, width].

    No hook reaches inside fused experts, so each one is run again on its own tokens.
    """

    def project(name: str, expert: int, rows: Tensor) -> Tensor:
        weight = getattr(experts, name)[expert].detach()
        return rows @ (weight if experts.is_transposed else weight.T).to(rows.dtype)

    first, device = first_weight(experts), gradient.device
    for expert in call.chosen.unique().tolist():
        tokens, places = torch.where(call.chosen == expert)
        x, share = call.tokens[tokens].to(device), call.router_weights[tokens, places, None].to(device)
        with torch.enable_grad():
            projected = project(first, expert, x).requires_grad_()
            hidden = hidden_of(experts, expert, projected)
            y = down = project("down_proj", expert, hidden)
            if experts.has_bias:
                y = y + experts.down_proj_bias[expert].to(y)
            if experts.has_post_expert_norm:
                y = experts._apply_post_expert_norm(y, torch.full((len(y),), expert, device=device))
            gradients = torch.autograd.grad(y, (projected, down), share * gradient[tokens.to(device)])
        for name, inputs, dy in zip((first, "down_proj"), (x, hidden.detach()), gradients, strict=True):
            if own := errors.get(name):
                rows = replace(own, row_variance=own.row_variance.view(experts.num_experts, -1)[expert])
                yield own, rows.squared_gradients(dy[None], own.summarize_input(experts, inputs, y)[None])
