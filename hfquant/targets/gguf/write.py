"""Encodes a model's weights into GGUF files, a tensor at a time, and checks each file with the gguf package."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import gguf
import torch
from torch import Tensor

from hfquant.common.progress import track
from hfquant.errors import HfquantError, InputError, some
from hfquant.formats import Parts
from hfquant.formats.base import relative_distance, row_chunks
from hfquant.formats.blocks import SUPER_BLOCK
from hfquant.formats.ggml import GGML_FORMATS
from hfquant.layers.find import Weight, find_weights
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.base import Job, require_finite
from hfquant.methods.calibration.batches import Calibration, observable
from hfquant.methods.calibration.channel_sizes import input_squares
from hfquant.methods.calibration.needs import Work, choose_effort
from hfquant.methods.calibration.output_hessian import FormHessian, gains_from_output_hessian, output_hessians
from hfquant.methods.calibration.sequential import encode_jobs
from hfquant.methods.ggml import RoundGgml, round_matrix
from hfquant.report.results import Layer
from hfquant.source.quantized import Mxfp4Experts
from hfquant.targets.gguf.activations import rounding_noise
from hfquant.targets.gguf.file.blocks import pack, repack_mxfp4
from hfquant.targets.gguf.file.contents import Contents, FileTensor
from hfquant.targets.gguf.file.mixes import is_quantizable
from hfquant.targets.gguf.file.reader import FLOAT_TYPES, read_gguf
from hfquant.targets.gguf.file.shards import shard_names
from hfquant.targets.gguf.file.writer import GgufWriter
from hfquant.targets.gguf.plan import FilePlan

if TYPE_CHECKING:
    from hfquant.targets.gguf.target import GgufFiles

# Where 256 of a head's inputs cannot share a step, it takes this type: the widest in blocks of 32 that is no larger
# than Q6_K. Its weights add about 0.001 more to the relative squared error, so the inputs must save well over that.
HEAD_FOR_OUTLIERS, OUTLIER_NOISE = "Q5_1", 0.01
WORST_ERROR = 1.5  # a larger |decoded - float| / |float| means that the tensor is broken


def rounded_weights(floats: FloatWeights, layout: Contents) -> list[Weight]:
    """The model's matrices whose type a mix chooses."""
    sources = {leaf.source for tensor in filter(is_quantizable, layout.tensors) for leaf in tensor.leaves}
    return [weight for weight in find_weights(floats.model, floats.groups)[0] if weight.name in sources]


@dataclass
class Encoder:
    """Chooses the codes of any number of a model's files, which share its calibration and its output Hessians."""

    target: "GgufFiles"
    scratch: Path
    # By the number of tokens, of which a coarse file may take more.
    _output_hessians: dict[int, dict[str, FormHessian]] = field(default_factory=dict)

    @property
    def layout(self) -> Contents:
        return self.target.layout

    @cached_property
    def weights(self) -> dict[str, Weight]:
        floats = self.target.source.float_weights
        return {weight.name: weight for weight in rounded_weights(floats, self.layout)}

    def shares_rows(self, tensor: FileTensor) -> bool:
        """Whether the tensor's rows are rows of one of the model's matrices, so that calibration can serve it."""
        if (weight := self.weights.get(str(tensor.source))) is None or tensor.offset or tensor.compute:
            return False
        is_whole_width = tensor.shape[-1] == weight.geometry.columns
        return is_whole_width and weight.geometry.axes == ("in_out" if tensor.transposed else "out_in")

    def work(self, bits: float) -> Work:
        """The calibration of a file whose layers have `bits` a weight."""
        weights, recipe = list(self.weights.values()), self.target.recipe
        return Work(weights, choose_effort(recipe.effort, weights, bits, recipe.calibration_tokens))

    def calibration(self, work: Work) -> Calibration:
        return self.target.calibration(work.tokens, self.target.recipe.sampled_text)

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

    def output_hessians(self, work: Work, calibration: Calibration) -> dict[str, FormHessian]:
        if work.effort.gradient_batches and work.tokens not in self._output_hessians:
            sources = dict.fromkeys(str(leaf.source) for leaf in self.layout.leaves if self.shares_rows(leaf))
            weights = [self.weights[name] for name in sources if gains_from_output_hessian(self.weights[name])]
            brief = calibration.thinned(work.effort.gradient_batches)
            self._output_hessians[work.tokens] = output_hessians(weights, brief, self.scratch / f"{work.tokens}-tokens")
        return self._output_hessians.get(work.tokens, {})

    def job(self, name: str, type: str, calibrates: bool, columns: Tensor | None = None) -> Job:
        weight, order = self.weights[name], None if columns is None else tuple(columns.tolist())
        method = RoundGgml(type=type, feedback=calibrates, column_order=order).for_weight(weight)
        return Job(weight, method, self.target.weights.tensors[name])

    def write(self, plan: FilePlan, path: Path) -> list[Layer]:
        """Writes one type's file, or its shards, and returns its matrices' sizes and errors."""
        if not plan.needs_data:
            return write_file(plan, path, self.target.source.float_weights)
        if stale := [t.name for t in self.layout.leaves if t.compute and t.source in self.target.rescaled]:
            raise InputError(f"rescale_weights would change {some(stale)}, which is copied from the --gguf-base file.")
        served = self.served(plan)
        packed = _packed(self.rounded(plan), served)
        return write_file(plan, path, self.target.weights, {tensor.name for tensor in served}, packed)

    def served(self, plan: FilePlan) -> list[FileTensor]:
        """The quantized tensors whose codes calibration chooses."""
        quantized = (t for t in filter(is_quantizable, self.layout.tensors) if plan.types[t.name] in GGML_FORMATS)
        return [tensor for tensor in quantized if all(map(self.shares_rows, tensor.leaves))]

    def rounded(self, plan: FilePlan) -> Iterator[tuple[Job, Parts]]:
        by_source = {str(leaf.source): (plan.types[t.name], leaf) for t in self.served(plan) for leaf in t.leaves}
        jobs = [self.job(name, type, plan.uses_gptq, leaf.columns) for name, (type, leaf) in by_source.items()]
        if not plan.uses_gptq:
            return ((job, job.method.encode(job, self.input_squares.get(job.weight.name))) for job in jobs)
        calibration = self.calibration(work := self.work(plan.layer_bits))
        hessians = self.output_hessians(work, calibration)
        jobs = [replace(job, output_hessian=hessians.get(job.weight.name)) for job in jobs]
        return encode_jobs(jobs, lambda: calibration, work.effort)


def _packed(rounded: Iterable[tuple[Job, Parts]], served: list[FileTensor]) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor's name and bytes, as soon as all the weights that it is cut from are rounded."""
    cut_from, pieces = defaultdict(list), dict[FileTensor, Tensor]()
    for tensor in served:
        for leaf in tensor.leaves:
            cut_from[leaf.source].append((tensor, leaf))
    for job, parts in rounded:
        packed = pack(job.matrix(parts))
        for tensor, leaf in cut_from[job.weight.name]:
            pieces[leaf] = packed if leaf.rows is None else packed[leaf.rows]
            if all(map(pieces.__contains__, tensor.leaves)):
                yield tensor.name, torch.cat([pieces.pop(one) for one in tensor.leaves])


def write_file(
    plan: FilePlan,
    path: Path,
    floats: FloatWeights,
    served: Collection[str] = (),
    calibrated: Iterable[tuple[str, Tensor]] = (),
) -> list[Layer]:
    """`calibrated` gives the name and the bytes of each tensor in `served`. The others are rounded to nearest.

    A model that needs several shards gets them beside `path`, under names made from its own.
    """
    paths = [path.with_name(name) for name in shard_names(path.name, len(plan.shards))]
    writer = GgufWriter(paths[0], *plan.shards[0])
    for later, shard in zip(paths[1:], plan.shards[1:], strict=True):
        writer.add_file(later, *shard)
    others = (tensor for tensor in plan.layout.tensors if tensor.name not in served)
    plain = ((t.name, _without_calibration(t, floats, plan.types[t.name])) for t in others)
    # Each kind has a progress of its own, since a tensor takes far longer to calibrate than to copy.
    for tensors, title, count in (
        (plain, f"Writing {path.name}", len(plan.layout.tensors) - len(served)),
        (calibrated, f"Quantizing {len(served)} tensors", len(served)),
    ):
        for name, data in track(tensors, title, count) if count else ():
            writer.write(name, data)
    writer.finish()
    return _checked(paths, plan, floats)


def _without_calibration(tensor: FileTensor, floats: FloatWeights, type: str) -> Tensor:
    if type == "MXFP4" and isinstance(source := floats.tensors.get(str(tensor.source)), Mxfp4Experts):
        packed = repack_mxfp4(source.blocks.load().flatten(0, 1), source.scales.load().flatten(0, 1))
        return packed if tensor.rows is None else packed[tensor.rows]
    require_finite(tensor.source or tensor.name, values := tensor.read(floats.tensors))
    if type == "F16" and values.abs().max() > torch.finfo(torch.float16).max:
        raise InputError(f"{tensor.source} has values too large for F16. Choose BF16, or a quantized type.")
    if type not in GGML_FORMATS:
        return values.to(FLOAT_TYPES[gguf.GGMLQuantizationType[type]])
    return pack(round_matrix(type, values.flatten(0, -2)))


def _checked(paths: list[Path], plan: FilePlan, floats: FloatWeights) -> list[Layer]:
    """Decodes the files with the gguf package, and compares each tensor with its float values."""
    written, errors = {name: found for path in paths for name, found in read_gguf(path).tensors.items()}, {}
    for tensor in track(plan.layout.tensors, f"Checking {paths[0].name}"):
        expected, found = tensor.read(floats.tensors).reshape(-1, tensor.shape[-1]), written[tensor.name]
        pieces = ((found.rows(rows.start, rows.stop), expected[rows]) for rows in row_chunks(*expected.shape))
        error = errors[tensor.name] = relative_distance(pieces)
        if not error <= (0 if plan.types[tensor.name] == "F32" else WORST_ERROR):
            raise HfquantError(
                f"{paths[0].name} came out broken, and was not kept: {tensor.name} is off by {error:.0%}."
            )
    return [layer.model_copy(update={"error": round(errors[layer.name], 6)}) for layer in plan.layers()]
