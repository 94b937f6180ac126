"""The base class of methods, and the job that pairs one with a weight."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, ClassVar, Generic, Literal, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from hfquant.checkpoint.reader import Stored
from hfquant.common.ranks import Ranks
from hfquant.common.yaml_file import Settings
from hfquant.errors import InputError
from hfquant.formats import AnyFormat, Format, Matrix, Parts
from hfquant.formats.base import ceil_div, row_chunks
from hfquant.layers.find import Weight
from hfquant.layers.geometry import Encoding, Geometry

if TYPE_CHECKING:
    from hfquant.methods.calibration.statistics import Observation
    from hfquant.methods.two_sided import OutputHessian

SAMPLE_WEIGHTS = 1 << 20  # roughly how many weights the shared parts are fitted on

Observed = TypeVar("Observed")  # what calibration gives a method: a Hessian, an Observation, or None


class Method(Settings, Generic[Observed]):
    """Turns a float matrix into a format's parts. Its fields are the `options` of a recipe."""

    worst_error: ClassVar[float] = 5.0  # a larger |decoded - float| / |float| means that the result is broken
    only_for: ClassVar[str | None] = None  # the one target whose files can hold its format

    @property
    def corrects_drift(self) -> bool:
        """Whether the weights are first adjusted to cancel the quantization error of earlier layers."""
        return False

    @property
    def rounds_two_sided(self) -> bool:
        """Whether the method also feeds errors from row to row, through the job's `output_hessian`."""
        return False

    @property
    def observes(self) -> Literal["hessian", "ranges"] | None:
        """What the method needs from calibration: the Hessian of the layer's inputs, their ranges, or nothing."""
        return None

    @abstractmethod
    def format(self) -> Format:
        """Returns the format that the method writes. It needs no weights, so a plan can be sized before any is read."""

    @abstractmethod
    def encode(self, job: "Job", observed: Observed) -> Parts:
        """Quantizes the job's weight, and returns the format's parts.

        `observed` follows `observes`: a Hessian of [columns, columns], or an Observation of the inputs. It is None if
        the method needs neither, or if no calibration batch reached the layer.
        """

    def for_weight(self, weight: Weight) -> "Method":
        """Returns the method to use for this weight: itself, a copy fitted to the shape, or a fallback."""
        return self

    def for_sample(self, columns_per_token: float) -> "Method":
        """Returns the method to use with a Hessian whose columns are that many for each token that it came from."""
        return self

    def with_data(self, weight: Weight) -> "Method":
        """Returns the method to use if the user gave calibration data. Only methods with optional data change."""
        return self


class CalibratedExpert(NamedTuple):
    """One of a stack's experts, ready to round."""

    rows: Tensor  # corrected for drift
    hessian: Tensor | None
    excess: Tensor | None = None  # as in `Job`
    output_hessian: "OutputHessian | None" = None


@dataclass(frozen=True)
class Job:
    """One weight, the method that it gets, and its float values."""

    weight: Weight
    method: Method
    stored: Stored
    observed: "Observation | None" = None  # its inputs' statistics, for a method that observes ranges
    output_hessian: "Callable[[], OutputHessian] | None" = None  # forms it, for a two-sided method
    excess: Tensor | None = None  # [columns]: what capping the heaviest tokens took off its Hessian's diagonal
    sink: Tensor | None = None  # [columns]: an input whose square the Hessian lacks. See MEAN_SINK_SHARE in hessian.py
    calibrate_expert: Callable[[int, Tensor], CalibratedExpert] | None = None  # given an expert's index and its rows
    refines: bool = False  # as in `Effort`
    ranks: Ranks = Ranks()  # that all encode this job at once, and share its rows

    @property
    def encoding(self) -> Encoding:
        format = cast(AnyFormat, self.method.format())  # or a ggml one, which never reaches a manifest
        return Encoding(self.weight.geometry.shape, self.weight.geometry.axes, format)

    def matrix(self, parts: Parts) -> Matrix:
        return Matrix(self.encoding.format, self.encoding.rows, self.encoding.columns, parts)

    def chunks(self) -> Iterator[Tensor]:
        """Yields the weight as a float32 matrix, a few rows at a time."""
        geometry = self.weight.geometry
        rows_lead = geometry.axes != "in_out" or len(geometry.shape) > 2
        for piece in self.stored.pieces() if rows_lead else [self.stored.load()]:
            matrix = Geometry(tuple(piece.shape), geometry.axes).to_matrix(piece)
            for rows in row_chunks(*matrix.shape):
                chunk = matrix[rows].to("cpu", torch.float32).contiguous()
                require_finite(self.weight.name, chunk)
                yield chunk

    def rows(self) -> Tensor:
        """Returns the whole weight as a float32 matrix."""
        return torch.cat(list(self.chunks()))

    def sample(self) -> Tensor:
        """Returns evenly spaced rows, on which to fit what all rows share, such as a codebook or column scales."""
        geometry = self.weight.geometry
        step = max(1, min(ceil_div(prod(geometry.shape), SAMPLE_WEIGHTS), geometry.rows // 512))
        return torch.cat([chunk[::step].clone() for chunk in self.chunks()])

    def gather(self, shared: Parts, chunks: Iterable[Parts]) -> Parts:
        """Assembles the matrix's parts from the shared ones and the per-row parts of each chunk, cast to the layout."""
        layout, start = self.encoding.layout, 0
        parts = {name: torch.empty(slot.shape, dtype=slot.dtype) for name, slot in layout.items()}
        for name, tensor in shared.items():
            parts[name].copy_(tensor)
        for chunk in chunks:
            end = start + len(chunk["codes"])
            for name, tensor in chunk.items():
                parts[name][start:end] = tensor
            start = end
        return self.encoding.format.arrange(parts)


def bits_per_weight(jobs: list[Job]) -> float:
    weights = sum(job.encoding.rows * job.encoding.columns for job in jobs)
    return 8 * sum(job.encoding.nbytes for job in jobs) / max(weights, 1)


def require_finite(name: str, tensor: Tensor) -> None:
    if not all(bound.isfinite() for bound in tensor.aminmax()):
        raise InputError(f"{name} holds NaN or infinity, so the source model is broken. Check how it was saved.")


def snap(x: Tensor) -> Tensor:
    """Rounds to bfloat16 and keeps the dtype.

    Scales and offsets are cast with the model, so they are kept to values that `model.bfloat16()` leaves unchanged.
    """
    return x.bfloat16().to(x.dtype)


def snap_up(x: Tensor) -> Tensor:
    """Rounds a scale up to a positive bfloat16 value, so that values divided by it stay within the codes' range."""
    return snap(x.clamp(min=1e-30) * (1 + 2**-8))
