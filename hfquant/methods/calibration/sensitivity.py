"""Estimates how far a model's output moves for a given quantization error in each weight matrix.

Near the float model, the divergence (KL, or one minus the cosine) that a weight error `e` causes is `e^T F e / 2`,
where `F` is the Fisher information. `F` is never formed. gradients.py makes a scalar whose gradient `g` has `F`
as its covariance, so the divergence is the mean of `(g . e)^2 / 2`, and one backward pass a batch serves all layers.

Different rows of a matrix are rounded independently, so their shares add. With inputs `x` and output gradients `dy`,
row `i`'s share of `g . e` is the sum over tokens of `dy[token, i] * (x[token] . e[i])`. The sum comes before the
square: every token meets the same weight error, and a sequence's tokens have similar inputs and gradients, so their
effects reinforce each other. Squaring token by token would miss that, most of all where the output is pooled. If a
weight is used several times, the tokens of all its calls are in the one sum.

It takes two passes over the data. The first finds each layer's Hessian, and draws sample errors `e[i]` of the kind
that rounding and GPTQ would leave. The second finds the gradients along those errors.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hfquant.common.progress import track
from hfquant.formats import Parts
from hfquant.formats.rotated import rotate
from hfquant.layers.convolution import patches
from hfquant.methods.base import Job, Method
from hfquant.methods.basis import Basis
from hfquant.methods.calibration.batches import Calibration, observable, with_batch_axis
from hfquant.methods.calibration.gradients import OutputGradients
from hfquant.methods.calibration.sequential import encode_jobs
from hfquant.methods.calibration.tables import is_plain_lookup
from hfquant.methods.calibration.torch_state import without_autocast
from hfquant.methods.gptq import Gptq, GptqMethod
from hfquant.methods.int8 import RoundInt8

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
class _MatrixErrors:
    """Samples of the errors that quantization leaves in the weight of a linear layer or a convolution."""

    samples: Tensor  # [2 * ERROR_SAMPLES, columns]: errors of a row of unit variance, by rounding and then by GPTQ
    row_variance: Tensor  # [rows], in the rotated basis. Each row has its own scale, so its error is in proportion.
    input_energy: float  # the mean squared length of an input in that basis, which is the Hessian's trace

    @classmethod
    def fit(cls, job: Job, hessian: Tensor) -> "_MatrixErrors":
        basis = Basis.fit(job.sample(), hessian, job.chunks())
        hessian = basis.hessian(hessian)
        gptq = Gptq.prepare(hessian, 1, GptqMethod.model_fields["damping"].default)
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
class _EmbeddingErrors:
    """The errors of an embedding, whose rows reach the output as they are: there is no GPTQ, and no input to round."""

    variance: float

    @classmethod
    def fit(cls, job: Job) -> "_EmbeddingErrors":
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


_Errors = _MatrixErrors | _EmbeddingErrors


class _Calls:
    """The calls of one weight in one batch. Their gradients are held until the last has arrived, and then squared."""

    def __init__(self, errors: _Errors, sequences: int) -> None:
        self.errors, self.sequences = errors, sequences
        self.count = 0
        self.arrived: list[tuple[Tensor, Tensor]] = []  # each call's output gradient, and its input's summary
        self.total: Sensitivity | None = None  # it stays None if the output does not depend on the weight

    def add(self, module: nn.Module, input_summary: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None and gradient.numel():
            if isinstance(module, nn.Conv1d | nn.Conv2d):
                gradient = gradient.movedim(-1 - len(module.kernel_size), -1)
            self.arrived.append((gradient, input_summary))
        if len(self.arrived) == self.count:
            self.finish()

    @without_autocast()
    def finish(self) -> Sensitivity | None:
        if self.arrived:
            # Sequences (or images) have independent scores, so squaring each alone leaves out only terms that average
            # to zero. Where the layout hides them, the batch counts as one: noisier, but still unbiased.
            is_plain = all(gradient.ndim > 1 and len(gradient) == self.sequences for gradient, _ in self.arrived)
            gradient, input_summary = (
                _join([tensor.reshape(self.sequences if is_plain else 1, -1, tensor.shape[-1]) for tensor in tensors])
                for tensors in zip(*self.arrived, strict=True)
            )
            self.total, self.arrived = self.errors.squared_gradients(gradient.float(), input_summary), []
        return self.total


def _join(calls: list[Tensor]) -> Tensor:
    return calls[0] if len(calls) == 1 else torch.cat(calls, 1)  # a head's gradient is too large to copy for nothing


class _Probe(RoundInt8):
    """A method that passes each Hessian to a callback. It rounds to int8, which disturbs later layers little."""

    on_hessian: Callable[[Job, Tensor], None]

    @property
    def observes(self) -> Literal["hessian"]:
        return "hessian"

    def encode(self, job: Job, observed: Any) -> Parts:
        if observed is not None:
            self.on_hessian(job, observed)
        return super().encode(job, None)


def measure_sensitivity(jobs: list[Job], calibration: Calibration) -> dict[str, Sensitivity]:
    """Returns the sensitivity of each job's weight, by name. A tied weight's is the sum over its layers."""
    errors = _errors_by_layer(jobs, calibration := calibration.alone())
    measured = _measure_layers(errors, calibration)
    found = {}
    for job in jobs:
        own = dict.fromkeys(errors[use.layer] for use in job.weight.uses if use.layer in errors)
        if shares := [measured[one] for one in own if one in measured]:
            found[job.weight.name] = sum(shares, Sensitivity())
    # A weight that could not be observed, such as fused experts or an unused pooler, gets the median sensitivity per
    # byte. Without a Hessian, it gains nothing from GPTQ.
    sizes = {job.weight.name: job.stored.nbytes for job in jobs}
    per_byte = [astuple(sensitivity * (1 / sizes[name])) for name, sensitivity in found.items()]
    rounded, _, rounded_inputs = torch.tensor(per_byte or [(1.0, 1.0, 1.0)]).median(0).values.tolist()
    return {name: Sensitivity(rounded, rounded, rounded_inputs) * size for name, size in sizes.items()} | found


def _errors_by_layer(jobs: list[Job], calibration: Calibration) -> dict[str, _Errors]:
    """Returns each layer's sample errors. Layers that read one weight in the same way share one object."""
    errors: dict[str, _Errors] = {}
    for job in jobs:
        if tables := [use.layer for use in job.weight.uses if use.kind == "embedding" and use.parameter == "weight"]:
            errors.update(dict.fromkeys(tables, _EmbeddingErrors.fit(job)))

    def on_hessian(job: Job, hessian: Tensor) -> None:
        layers = [use.layer for use in job.weight.uses if observable(use)]
        errors.update(dict.fromkeys(layers, _MatrixErrors.fit(job, hessian)))

    probes = [
        replace(job, method=_Probe(on_hessian=on_hessian)) for job in jobs if any(map(observable, job.weight.uses))
    ]
    for _ in track(encode_jobs(probes, lambda: calibration), "Measuring each layer's inputs", len(probes)):
        pass
    return errors


def _measure_layers(errors: dict[str, _Errors], calibration: Calibration) -> dict[_Errors, Sensitivity]:
    """Runs the backward passes. Returns half of each weight's squared gradients, averaged over predictions."""
    totals: dict[_Errors, Sensitivity] = defaultdict(Sensitivity)
    by_module = {calibration.model.get_submodule(layer): own for layer, own in errors.items()}
    calls: dict[_Errors, _Calls] = {}
    gradients, predictions = OutputGradients(calibration), 0

    @without_autocast()
    def watch(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object) -> object:
        if not (isinstance(output, Tensor) and torch.is_grad_enabled()):
            return output
        x: Any = next((value.detach() for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
        own = by_module[module]
        call = calls.setdefault(own, _Calls(own, batch.size))
        call.count += 1
        return gradients.watch(output, partial(call.add, module, own.summarize_input(module, x, output)))

    with ExitStack() as cleanup:
        for module in by_module:
            cleanup.enter_context(module.register_forward_hook(watch, with_kwargs=True))
        for batch in track(calibration.batches if errors else [], "Measuring each layer's effect on the output"):
            predictions += gradients.run(batch)
            for own, call in calls.items():
                if (share := call.finish()) is not None:
                    totals[own] += share
            calls.clear()
    return {own: total * (0.5 / predictions) for own, total in totals.items()}
