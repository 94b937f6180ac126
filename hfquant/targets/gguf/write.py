"""Encodes a model's weights into GGUF files, a tensor at a time, and checks each file with the gguf package."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import gguf
import torch
from torch import Tensor

from hfquant.checkpoint.reader import Stored
from hfquant.common.progress import track
from hfquant.errors import HfquantError, InputError
from hfquant.formats import Parts
from hfquant.formats.base import row_chunks
from hfquant.formats.ggml import GGML_FORMATS, SUPER_BLOCK
from hfquant.layers.find import Weight, find_weights
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.base import Job, require_finite
from hfquant.methods.calibration.batches import Calibration, observable
from hfquant.methods.calibration.channel_sizes import input_squares
from hfquant.methods.calibration.effort import Effort
from hfquant.methods.calibration.needs import choose_effort
from hfquant.methods.calibration.output_hessian import gains_from_output_hessian, output_hessians
from hfquant.methods.calibration.sequential import encode_jobs
from hfquant.methods.ggml import RoundGgml, round_matrix
from hfquant.report.results import Layer
from hfquant.targets.gguf.activations import rounding_noise
from hfquant.targets.gguf.file.blocks import pack
from hfquant.targets.gguf.file.contents import Contents, FileTensor
from hfquant.targets.gguf.file.writer import GgufWriter
from hfquant.targets.gguf.plan import FilePlan

if TYPE_CHECKING:
    from hfquant.targets.gguf.target import GgufFiles

# Where 256 of a head's inputs cannot share a step, it takes this type: the widest in blocks of 32 that is no larger
# than Q6_K. Its weights add about 0.001 more to the relative squared error, so the inputs must save well over that.
HEAD_FOR_OUTLIERS, OUTLIER_NOISE = "Q5_1", 0.01
WORST_ERROR = 1.5  # a larger |decoded - float| / |float| means that the tensor is broken


@dataclass
class Encoder:
    """Chooses the codes of any number of a model's files, which share its calibration and its output Hessians."""

    target: "GgufFiles"
    scratch: Path

    @property
    def layout(self) -> Contents:
        return self.target.layout

    @cached_property
    def weights(self) -> dict[str, Weight]:
        floats = self.target.source.float_weights
        return {weight.name: weight for weight in find_weights(floats.model, floats.groups)[0]}

    def shares_rows(self, tensor: FileTensor) -> bool:
        """Whether the tensor's rows are rows of one of the model's matrices, so that calibration can serve it."""
        if (weight := self.weights.get(str(tensor.source))) is None or tensor.offset:
            return False
        rank = len(weight.geometry.shape)  # three for a stack of experts, whose rows are counted end to end
        is_plain = len(tensor.shape) == rank and (rank == 2 or not tensor.transposed)
        return is_plain and weight.geometry.axes == ("in_out" if tensor.transposed else "out_in")

    @cached_property
    def effort(self) -> Effort:
        return choose_effort(self.target.recipe.effort, list(self.weights.values()))

    @property
    def tokens(self) -> int:
        return self.target.recipe.calibration_tokens or self.effort.tokens(list(self.weights.values()))

    @cached_property
    def calibration(self) -> Calibration:
        return self.target.calibration(self.tokens, self.target.recipe.sampled_text)

    @cached_property
    def input_squares(self) -> dict[str, Tensor]:
        """For each matrix whose inputs can be observed, the sum of each input channel's squares."""
        layers = {name: use.layer for name, weight in self.weights.items() for use in weight.uses if observable(use)}
        sums = input_squares(self.target.brief_calibration(self.target.weights), layers.values())
        return {name: sums[layer] for name, layer in layers.items() if layer in sums and sums[layer].isfinite().all()}

    @cached_property
    def head(self) -> str | None:
        """The name of the weight that gives a language model's logits."""
        by_name = {tensor.name: tensor for tensor in self.layout.tensors}
        tensor = by_name.get("output.weight", by_name.get("token_embd.weight"))
        weight = self.weights.get(str(tensor.source)) if tensor else None
        return weight.name if weight and "linear" in weight.kinds else None

    @cached_property
    def head_noise(self) -> float:
        """The error that a type with super-blocks would add to the head's inputs, or zero if it is too small to count.

        Three of gpt2's are over 180 times the median, and leave nothing of the others that share their step.
        """
        if self.head is None or self.weights[self.head].geometry.columns % SUPER_BLOCK:
            return 0.0
        # Outlying channels are so in every token, so one batch shows them.
        layers = [use.layer for use in self.weights[self.head].uses if observable(use)]
        brief = self.target.brief_calibration(self.target.weights).thinned(1)
        squares = next((x for x in input_squares(brief, layers).values() if x.isfinite().all()), None)
        noise = 0.0 if squares is None else rounding_noise(squares, SUPER_BLOCK) - rounding_noise(squares, 32)
        return noise if noise > OUTLIER_NOISE else 0.0

    def with_fitting_head(self, plan: FilePlan) -> FilePlan:
        heads = [t.name for t in self.layout.tensors if t.source == self.head and plan.types[t.name] == "Q6_K"]
        if not (heads and self.head_noise):
            return plan
        return replace(plan, types=plan.types | dict.fromkeys(heads, HEAD_FOR_OUTLIERS))

    @cached_property
    def output_hessians(self) -> dict[str, Stored]:
        if not (batches := self.effort.gradient_batches):
            return {}
        sources = dict.fromkeys(str(tensor.source) for tensor in self.layout.tensors if self.shares_rows(tensor))
        weights = [self.weights[name] for name in sources if gains_from_output_hessian(self.weights[name])]
        return output_hessians(weights, self.calibration.thinned(batches), self.scratch)

    def job(self, name: str, type: str, calibrates: bool) -> Job:
        weight = self.weights[name]
        method = RoundGgml(type=type, feedback=calibrates).for_weight(weight)
        return Job(weight, method, self.target.weights.tensors[name])

    def write(self, plan: FilePlan, path: Path) -> list[Layer]:
        """Writes one file, and returns its matrices' sizes and errors."""
        if not plan.needs_data:
            return write_file(plan, path, self.target.source.float_weights)
        cut_from, rounded = self.cut_from(plan), self.rounded(plan)
        served = {tensor.name for tensors in cut_from.values() for tensor in tensors}
        return write_file(plan, path, self.target.weights, served, _packed(rounded, cut_from))

    def cut_from(self, plan: FilePlan) -> dict[str, list[FileTensor]]:
        """For each of the model's matrices, the quantized tensors that hold its rows."""
        found = defaultdict(list)
        for tensor in self.layout.tensors:
            if plan.types[tensor.name] in GGML_FORMATS and self.shares_rows(tensor):
                found[str(tensor.source)].append(tensor)
        return found

    def rounded(self, plan: FilePlan) -> Iterator[tuple[Job, Parts]]:
        jobs = [self.job(name, plan.types[some[0].name], plan.uses_gptq) for name, some in self.cut_from(plan).items()]
        if not plan.uses_gptq:
            return ((job, job.method.encode(job, self.input_squares.get(job.weight.name))) for job in jobs)
        jobs = [replace(job, output_hessian=self.output_hessians.get(job.weight.name)) for job in jobs]
        return encode_jobs(jobs, lambda: self.calibration, self.effort)


def _packed(
    rounded: Iterable[tuple[Job, Parts]], cut_from: dict[str, list[FileTensor]]
) -> Iterator[tuple[str, Tensor]]:
    for job, parts in rounded:
        packed = pack(job.matrix(parts))
        for tensor in cut_from[job.weight.name]:
            yield tensor.name, packed if tensor.rows is None else packed[tensor.rows]


def write_file(
    plan: FilePlan,
    path: Path,
    floats: FloatWeights,
    served: Container[str] = (),
    calibrated: Iterable[tuple[str, Tensor]] = (),
) -> list[Layer]:
    """`calibrated` gives the name and the bytes of each tensor in `served`. The others are rounded to nearest."""
    writer, others = (
        GgufWriter(path, plan.metadata, plan.slots),
        (t for t in plan.layout.tensors if t.name not in served),
    )
    plain = ((t.name, _without_calibration(t, t.read(floats.tensors), plan.types[t.name])) for t in others)
    for name, data in track(chain(plain, calibrated), f"Writing {plan.name}", len(plan.layout.tensors)):
        writer.write(name, data)
    writer.finish()
    return _checked(path, plan, floats)


def _without_calibration(tensor: FileTensor, values: Tensor, type: str) -> Tensor:
    require_finite(tensor.source or tensor.name, values)
    if type == "F16" and values.abs().max() > torch.finfo(torch.float16).max:
        raise InputError(f"{tensor.source} has values too large for F16. Choose a quantized type, such as Q8_0.")
    if type not in GGML_FORMATS:
        return values.half() if type == "F16" else values
    return pack(round_matrix(type, values.flatten(0, -2)))


def _checked(path: Path, plan: FilePlan, floats: FloatWeights) -> list[Layer]:
    """Decodes the file with the gguf package, and compares each tensor with its float values."""
    written, errors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}, {}
    for tensor in track(plan.layout.tensors, f"Checking {plan.name}"):
        expected, found = tensor.read(floats.tensors).reshape(-1, tensor.shape[-1]), written[tensor.name]
        data, squared_error = found.data.reshape(len(expected), -1), 0.0
        for rows in row_chunks(*expected.shape):
            decoded = torch.tensor(gguf.dequantize(data[rows], found.tensor_type))
            squared_error += float(torch.linalg.vector_norm(decoded - expected[rows], dtype=torch.float64)) ** 2
        error = errors[tensor.name] = squared_error**0.5 / max(float(expected.norm()), 1e-20)
        if not error <= (0 if plan.types[tensor.name] == "F32" else WORST_ERROR):
            raise HfquantError(f"{path.name} came out broken, and was not kept: {tensor.name} is off by {error:.0%}.")
    return [layer.model_copy(update={"error": round(errors[layer.name], 6)}) for layer in plan.layers()]
