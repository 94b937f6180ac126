"""Measures quantized models against their float source."""

import math
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import psutil
import torch
import transformers
from torch import nn

from hfquant import __version__, kernels
from hfquant.codec import PRECISIONS, EmbeddingCodec
from hfquant.common.progress import log, track
from hfquant.data import built_in_text
from hfquant.data.samples import Samples, counted
from hfquant.engine.explanation import explain
from hfquant.errors import HfquantError
from hfquant.report import timing
from hfquant.report.results import Measurements, Precision, Speed
from hfquant.tasks import Batch, Task
from hfquant.tasks.outputs import Fidelity, Outputs

KEPT_OUTPUT_BYTES = 1 << 30  # of the source's outputs are cached; the rest are recomputed for each model
NEIGHBOURS = 10


class OtherRuntime(nn.Module):
    """A model that another runtime runs on the CPU, behind the calls that a task makes. It holds no torch tensors."""

    runtime: str
    package: str
    version: str
    kernel: str


class Bench:
    """Measures any number of quantized models against one source, whose outputs and metrics are computed once."""

    def __init__(self, task: Task, samples: Samples | None, load_float: Callable[[str], nn.Module], dtype: str) -> None:
        """`load_float("float32")` loads the source in that dtype. `dtype` is the one that its files are stored in."""
        self.task, self.samples, self.load_float, self.dtype = task, samples, load_float, dtype
        self.no_speed: str | None = None  # why the source cannot be timed
        self._outputs: dict[int, Outputs] = {}
        self._cache_left = KEPT_OUTPUT_BYTES
        self._baselines: dict[str, str] = {}

    @cached_property
    def reference(self) -> nn.Module:
        return self.load_float("float32")

    @cached_property
    def batches(self) -> list[Batch]:
        return self.task.batches(self.samples, self.reference) if self.samples else []

    @torch.no_grad()
    def measure(self, model: nn.Module, speed: bool = True, codec: EmbeddingCodec | None = None) -> Measurements:
        versions = {"hfquant": __version__, "torch": torch.__version__, "transformers": transformers.__version__}
        before = held_bytes(self.reference, getattr(torch, self.dtype).itemsize)
        found = Measurements(versions=versions, memory=(before, held_bytes(model)))
        if isinstance(model, OtherRuntime):
            found.runtime, found.memory, found.versions[model.package] = model.runtime, None, model.version
        if self.samples is None:
            inputs = self.task.inputs
            cause = inputs.missing if inputs.processor is None else f"no {inputs.modality} data was given (--eval-data)"
            found.notes.append(f"Fidelity was not measured, because {cause}. Speed is on made-up inputs.")
        else:
            found.fidelity, vectors = self.fidelity(model)
            found.data = self.describe_data()
            after = {} if self.samples.built_in else self.task.metric(model, self.samples)
            found.metrics = {name: (self._metrics[name], now) for name, now in after.items() if math.isfinite(now)}
            found.notes += [*self.task.notes, *self.data_notes(bool(found.metrics))]
            outputs = self.task.examples(model, self.shown)
            pairs = zip(self._examples, outputs, strict=False)
            found.examples = [(prompt, was, now) for (prompt, was), (_, now) in pairs]
            found.precisions = neighbours_kept(codec, torch.cat(vectors)) if codec and vectors else []
        if speed and not self.no_speed:
            found.speeds = [timed] if (timed := self.speed(model)).timings else []
        if not found.speeds:
            cause = self.no_speed or ("this kind of model has no standard input" if speed else "of --no-benchmark")
            found.notes.append(f"Speed was not measured, because {cause}.")
        return found

    @torch.no_grad()
    def fidelity(self, model: nn.Module) -> tuple[dict[str, float], list[torch.Tensor]]:
        """The fidelity figures, and each batch's embeddings if the model outputs any."""
        fidelity, vectors = Fidelity(), []
        for number, batch in enumerate(track(self.batches, "Measuring fidelity")):
            now = self.task.outputs(model, batch)
            fidelity.add(self._float_outputs(number), now)
            vectors += [] if now.vectors is None else [now.vectors.cpu()]
        figures = fidelity.figures()
        if not all(math.isfinite(value) for name, value in figures.items() if name in ("cosine", "kl")):
            raise HfquantError("The outputs of the quantized model or of its source are not finite, so it is broken.")
        return {name: value for name, value in figures.items() if math.isfinite(value)}, vectors

    @torch.no_grad()
    def quality(self, model: nn.Module) -> dict[str, float]:
        """Fidelity, and the task's own metric."""
        assert self.samples is not None
        return self.fidelity(model)[0] | ({} if self.samples.built_in else self.task.metric(model, self.samples))

    @torch.no_grad()
    def source_failure(self) -> str | None:
        """The name of the exception that the float model raises on the same inputs as `measure`, if it raises one.

        That tells a model which hfquant cannot feed from one which quantization broke.
        """
        try:
            if self.samples is not None:
                self.quality(self.reference)
                self.task.examples(self.reference, self.shown)
            for workload in self.task.workloads(self.samples):
                workload.run(self.reference)
        except Exception as error:
            return type(error).__name__
        return None

    def _float_outputs(self, number: int) -> Outputs:
        outputs = self._outputs.get(number) or self.task.outputs(self.reference, self.batches[number])
        size = sum(tensor.nbytes for tensor in vars(outputs).values() if tensor is not None)
        if number not in self._outputs and size <= self._cache_left:
            self._outputs[number], self._cache_left = outputs, self._cache_left - size
        return outputs

    @property
    def shown(self) -> Samples:
        """The samples for the card's examples. A card is public, so it never shows the user's texts."""
        assert self.samples is not None
        return built_in_text("probe") if self.task.inputs.reads_text else self.samples

    @cached_property
    def _examples(self) -> list[tuple[str, str]]:
        return self.task.examples(self.reference, self.shown)

    @cached_property
    def _metrics(self) -> dict[str, float]:
        assert self.samples is not None
        return self.task.metric(self.reference, self.samples)

    def data_notes(self, has_metric: bool) -> list[str]:
        """What the figures leave out of the user's data."""
        assert self.samples is not None
        notes = [f"In the evaluation data: {'; '.join(self.samples.notes)}."] if self.samples.notes else []
        unlabelled = len(self.samples) - len(self.samples.labelled())
        if has_metric and self.task.name != "text generation" and 0 < unlabelled < len(self.samples):
            notes.append(f"The task's metric leaves out {counted(unlabelled, 'sample')} with no label.")
        return notes

    def describe_data(self) -> str:
        assert self.samples is not None
        if self.task.name == "text generation":
            tokens = sum(batch.arguments["input_ids"].numel() for batch in self.batches)
            return f"{tokens:,} tokens of {self.samples.name}"
        return f"{sum(batch.size for batch in self.batches):,} {self.task.inputs.unit} from {self.samples.name}"

    @cached_property
    def _floats(self) -> dict[str, nn.Module]:
        """The candidates for the speed baseline: the source in float32, and in the dtype that it is stored in."""
        stored = {} if self.dtype == "float32" else {self.dtype: self.load_float(self.dtype)}
        return {"float32": self.reference, **stored}

    @torch.no_grad()
    def speed(self, model: nn.Module) -> Speed:
        if isinstance(model, OtherRuntime):
            return self._speed(model, torch.device("cpu"), model.kernel)
        speed = self._speed(model, next(model.parameters()).device, "")
        return speed.model_copy(update={"kernel": kernels.describe(model), "path": explain(model)})

    def _speed(self, model: nn.Module, device: torch.device, kernel: str) -> Speed:
        timings = []
        for workload in self.task.workloads(self.samples):
            log.info("Timing %s", workload.description)
            if workload.name not in self._baselines:
                self._baselines[workload.name] = timing.fastest(workload, self._floats)
            baseline = self._baselines[workload.name]
            timings.append(timing.time_against(workload, baseline, self._floats[baseline], model))
        return Speed(
            device=device.type,
            hardware=timing.hardware(device),
            threads=torch.get_num_threads(),
            kernel=kernel,
            timings=timings,
        )

    @torch.no_grad()
    def speed_on_gpu(self, model: nn.Module) -> Speed:
        """Times the source and `model` on the GPU, both in half precision, as they would be served."""
        dtype = "bfloat16" if self.dtype == "float32" else self.dtype
        reference, model = self.load_float(dtype).cuda(), model.to("cuda", getattr(torch, dtype))
        on_gpu = Bench(self.task, self.samples, self.load_float, dtype)
        on_gpu._floats = {dtype: reference}
        return on_gpu.speed(model)


def held_bytes(model: nn.Module, float_size: int | None = None) -> int:
    """The bytes of a model's parameters and buffers, counting tied ones once.

    With `float_size`, each floating-point parameter counts as that many bytes an element, whatever it is loaded as.
    """

    def width(parameter: torch.Tensor) -> int:
        return float_size if float_size and parameter.is_floating_point() else parameter.itemsize

    return sum(p.numel() * width(p) for p in model.parameters()) + sum(buffer.nbytes for buffer in model.buffers())


def neighbours_kept(codec: EmbeddingCodec, vectors: torch.Tensor) -> list[Precision]:
    """For each embedding precision, the recall of the true nearest neighbours.

    Each vector is a float query, and the documents are the other vectors, encoded and decoded again.
    """
    count = min(NEIGHBOURS, (len(vectors) - 1) // 2)

    def nearest(documents: torch.Tensor) -> torch.Tensor:
        return (vectors @ torch.nn.functional.normalize(documents).T).fill_diagonal_(-torch.inf).topk(count).indices

    found = []
    for name in PRECISIONS if count > 0 else ():
        codes = codec.encode(vectors, name)
        kept = (nearest(vectors)[:, :, None] == nearest(codec.decode(codes, name))[:, None]).any(2).float().mean()
        found.append(Precision(name=name, bytes_per_vector=codes[0].nbytes, neighbours_kept=float(kept)))
    return found


def free_memory() -> int:
    """The bytes of memory available, within the container's cgroup limit if there is one."""
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    free = psutil.virtual_memory().available
    return min(free, int(text) - psutil.Process().memory_info().rss) if text.isdecimal() else free
