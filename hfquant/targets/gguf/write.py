"""Encodes a model's weights into GGUF files, a tensor at a time, and checks each file with the gguf package."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import torch
from torch import Tensor

from hfquant.checkpoint.reader import Stored
from hfquant.common.progress import track
from hfquant.errors import HfquantError, InputError
from hfquant.formats import Matrix
from hfquant.formats.base import row_chunks
from hfquant.formats.ggml import GGML_FORMATS, SUPER_BLOCK
from hfquant.layers.find import Weight, find_weights
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.base import Job, require_finite
from hfquant.methods.calibration.batches import Calibration, observable
from hfquant.methods.calibration.channel_sizes import input_squares, rounding_noise
from hfquant.methods.calibration.effort import Effort, choose_effort
from hfquant.methods.calibration.output_hessian import output_hessians
from hfquant.methods.calibration.sequential import encode_jobs
from hfquant.methods.ggml import RoundGgml, round_matrix
from hfquant.methods.rescaling import easier_weights
from hfquant.report.results import Layer
from hfquant.targets.gguf.file.blocks import pack
from hfquant.targets.gguf.file.contents import Contents, FileTensor
from hfquant.targets.gguf.file.writer import GgufWriter
from hfquant.targets.gguf.plan import FilePlan
from hfquant.targets.gguf.recipe import GgufRecipe
from hfquant.workbench.source_model import SourceModel

CHANNEL_TOKENS = 3072
TWO_SIDED = re.compile(r"attn_(q|k|qkv|output)\.|ffn_down\.")  # the others' outputs are nearly independent
# Where 256 of a head's inputs cannot share a step, it takes this type: the widest in blocks of 32 that is no larger
# than Q6_K. Its weights add about 0.001 more to the relative squared error, so the inputs must save well over that.
HEAD_FOR_OUTLIERS, OUTLIER_NOISE = "Q5_1", 0.01
WORST_ERROR = 1.5  # a larger |decoded - float| / |float| means that the tensor is broken


def write_files(source: SourceModel, recipe: GgufRecipe, plans: dict[Path, FilePlan]) -> dict[Path, list[Layer]]:
    """Writes each file, and returns its matrices' sizes and errors. All have one layout, and share one calibration."""
    first = next(iter(plans))
    with TemporaryDirectory(dir=first.parent, prefix=".") as scratch:
        encoder = Encoder(source, recipe, plans[first].layout, Path(scratch))
        return {path: encoder.write(encoder.with_fitting_head(plan), path) for path, plan in plans.items()}


@dataclass
class Encoder:
    source: SourceModel
    recipe: GgufRecipe
    layout: Contents
    scratch: Path

    @cached_property
    def weights(self) -> dict[str, Weight]:
        floats = self.source.float_weights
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
        return choose_effort(self.recipe.effort, list(self.weights.values()))

    @property
    def tokens(self) -> int:
        return self.recipe.calibration_tokens or self.effort.tokens(list(self.weights.values()))

    def calibration(self, weights: FloatWeights | None = None) -> Calibration:
        return self.source.calibration(self.tokens, self.recipe.sampled_text, weights)

    def short_calibration(self, weights: FloatWeights) -> Calibration:
        """A calibration on little text, which is enough to measure the channels' sizes."""
        tokens = min(CHANNEL_TOKENS, self.recipe.calibration_tokens or CHANNEL_TOKENS)
        return self.source.calibration(tokens, False, weights)

    @cached_property
    def to_round(self) -> FloatWeights:
        """The source's own weights, unless the recipe has them rescaled."""
        self.source.require_calibration(self.recipe.name)
        floats = self.source.float_weights
        return easier_weights(floats, self.short_calibration) if self.recipe.rescale_weights else floats

    @cached_property
    def input_squares(self) -> dict[str, Tensor]:
        """For each matrix whose inputs can be observed, the sum of each input channel's squares."""
        calibration = self.short_calibration(self.to_round)
        layers = {name: use.layer for name, weight in self.weights.items() for use in weight.uses if observable(use)}
        modules = {name: calibration.model.get_submodule(layer) for name, layer in layers.items()}
        return {name: sums for name, sums in input_squares(calibration, modules).items() if sums.isfinite().all()}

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
        squares = self.input_squares.get(self.head)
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
        sources = (str(t.source) for t in self.layout.tensors if TWO_SIDED.search(t.name) and self.shares_rows(t))
        weights = [self.weights[name] for name in dict.fromkeys(sources)]
        return output_hessians(weights, self.calibration(self.to_round).thinned(batches), self.scratch)

    def job(self, name: str, type: str, floats: FloatWeights, calibrates: bool) -> Job:
        weight = self.weights[name]
        return Job(weight, RoundGgml(type=type, feedback=calibrates).for_weight(weight), floats.tensors[name])

    def write(self, plan: FilePlan, path: Path) -> list[Layer]:
        if plan.uses_gptq:
            self.effort.announce(list(self.weights.values()), self.tokens)
        floats = self.to_round if plan.needs_data else self.source.float_weights
        writer = GgufWriter(path, plan.metadata, plan.slots)
        encoded = self._encoded(plan, floats, self.output_hessians if plan.uses_gptq else {})
        for name, data in track(encoded, f"Writing {plan.name}", len(self.layout.tensors)):
            writer.write(name, data)
        writer.finish()
        return _checked(path, plan, floats)

    def _encoded(
        self, plan: FilePlan, floats: FloatWeights, hessians: dict[str, Stored]
    ) -> Iterator[tuple[str, Tensor]]:
        """Each tensor's name and bytes."""
        cut_from: dict[str, list[FileTensor]] = defaultdict(list)
        for tensor in self.layout.tensors:
            if plan.types[tensor.name] in GGML_FORMATS and self.shares_rows(tensor):
                cut_from[str(tensor.source)].append(tensor)
            else:
                yield tensor.name, _without_calibration(tensor, tensor.read(floats.tensors), plan.types[tensor.name])
        jobs = [self.job(name, plan.types[some[0].name], floats, plan.uses_gptq) for name, some in cut_from.items()]
        jobs = [replace(job, output_hessian=hessians.get(job.weight.name)) for job in jobs]
        if plan.uses_gptq:
            rounded = encode_jobs(jobs, lambda: self.calibration(floats), self.effort.corrects_drift)
        else:
            rounded = ((job, job.method.encode(job, self.input_squares.get(job.weight.name))) for job in jobs)
        for job, parts in rounded:
            packed = pack(Matrix(job.encoding.format, job.encoding.rows, job.encoding.columns, parts))
            for tensor in cut_from[job.weight.name]:
                yield tensor.name, packed if tensor.rows is None else packed[tensor.rows]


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
