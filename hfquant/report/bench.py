"""Measures quantized models against their float source."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property

import torch
import transformers
from torch import nn

from hfquant import __version__, kernels
from hfquant.codec import EmbeddingCodec
from hfquant.common.progress import log, track
from hfquant.data import built_in_text
from hfquant.data.samples import Samples, counted
from hfquant.engine.explanation import explain
from hfquant.errors import HfquantError
from hfquant.recipes.figures import FIDELITY, PART_FIDELITY, metric_figures
from hfquant.report import timing
from hfquant.report.chance import unfit_metrics
from hfquant.report.coverage import Coverage
from hfquant.report.intervals import paired_intervals, paired_metrics
from hfquant.report.machine_load import BusyError, LoadWatch
from hfquant.report.precisions import precisions
from hfquant.report.results import Measurements, Speed
from hfquant.tasks import Batch, Task
from hfquant.tasks.metrics.scores import Score
from hfquant.tasks.outputs import Fidelity, Outputs
from hfquant.tasks.retrieval.embedding import Embedding

KEPT_OUTPUT_BYTES = 1 << 30  # the cache for the source's outputs; those beyond it are recomputed for each model


class OtherRuntime(nn.Module):
    """A model that another runtime runs on the CPU, behind the calls that a task makes. It holds no torch tensors."""

    runtime: str
    package: str
    version: str
    kernel: str


class Bench:
    """Measures any number of quantized models against one source, whose outputs and metrics are computed once."""

    def __init__(self, task: Task, samples: Samples | None, load_float: Callable[[str], nn.Module], dtype: str) -> None:
        """`load_float(name)` loads the source in the dtype of that name. `dtype` is the one that it is stored in."""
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

    @cached_property
    def _all_batches(self) -> list[Batch]:
        return [*self.batches, *self.task.probe_batches(self.samples)] if self.samples else []

    @cached_property
    def coverage(self) -> Coverage:
        return Coverage(self.reference)

    @cached_property
    def metric_names(self) -> tuple[str, ...]:
        return self.task.measurable(self.samples) if self.samples and not self.samples.built_in else ()

    @torch.no_grad()
    def measure(
        self, model: nn.Module, speed: bool = True, codec: EmbeddingCodec | None = None, no_speed: str | None = None
    ) -> Measurements:
        """`no_speed` is the reason for a `speed` of False, if that is not the user's wish."""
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
            found.fidelity, found.parts, vectors = self.fidelity(model)
            found.data = self.task.describe(self.samples, self.batches)
            found.unreached, found.unused = self.coverage.unreached(self.task.used_module(self.reference))
            found.idle_experts = self.coverage.idle_experts()
            scores = self._scores(model, codec)
            found.metrics = paired_metrics(self._float_scores, scores)
            found.intervals = paired_intervals(self._float_scores, scores)
            found.notes += [*self.task.notes, *self.data_notes()]
            found.distrust(self._unfit_metrics)
            outputs = self.task.examples(model, self.shown)
            pairs = zip(self._examples, outputs, strict=False)
            found.examples = [(prompt, was, now) for (prompt, was), (_, now) in pairs]
            found.precisions = precisions(codec, torch.cat(vectors), scores) if codec and vectors else []
        if speed and not self.no_speed:
            try:
                found.speeds = [timed] if (timed := self.speed(model)).timings else []
            except BusyError as busy:
                log.warning("Speed was not measured, because %s.", busy)
                found.give_no_speed(str(busy))
                return found
        if not found.speeds:
            otherwise = "this kind of model has no standard input" if speed else "of --no-benchmark"
            cause = no_speed or self.no_speed or otherwise
            found.notes.append(f"Speed was not measured, because {cause}.")
        return found

    @torch.no_grad()
    def fidelity(
        self, model: nn.Module, probes: bool = True
    ) -> tuple[dict[str, float], dict[str, float], list[torch.Tensor]]:
        """The fidelity figures, those of each part such as `code_kl`, and each batch's embeddings if there are any."""
        whole, parts, vectors = Fidelity(), defaultdict[str, Fidelity](Fidelity), []
        for number, batch in enumerate(track(self._all_batches if probes else self.batches, "Measuring fidelity")):
            now, own = self.task.outputs(model, batch), Fidelity()
            own.add(self._float_outputs(number), now)
            parts[batch.part].include(own)
            if number < len(self.batches):
                whole.include(own)
                vectors += [] if now.vectors is None else [now.vectors.cpu()]
        figures, by_part = whole.figures(), {part: found.figures() for part, found in parts.items() if part}
        if self.task.is_as_good_as_its_worst_part:
            for name in figures:
                values = [own[name] for own in by_part.values() if name in own] or [figures[name]]
                figures[name] = min(values) if FIDELITY[name].higher_is_better else max(values)
        named = {f"{part}_{name}": value for part, own in by_part.items() for name, value in own.items()}
        divergences = [value for name, value in (figures | named).items() if name.endswith(("cosine", "kl"))]
        if not all(map(math.isfinite, divergences)):
            raise HfquantError("The outputs of the quantized model or of its source are not finite, so it is broken.")
        figures = {name: value for name, value in figures.items() if math.isfinite(value)}
        return figures, {name: value for name, value in named.items() if name in PART_FIDELITY}, vectors

    @torch.no_grad()
    def quality(self, model: nn.Module, probes: bool = True) -> dict[str, float]:
        """Fidelity, and the task's own metrics. Without `probes`, no built-in data is run beside the user's."""
        figures, parts, _ = self.fidelity(model, probes)
        return figures | parts | metric_figures(paired_metrics(self._float_scores, self._scores(model)))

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
        if (outputs := self._outputs.get(number)) is None:
            with self.coverage.watching():
                outputs = self.task.outputs(self.reference, self._all_batches[number])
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

    def _scores(self, model: nn.Module, codec: EmbeddingCodec | None = None) -> dict[str, Score]:
        if not (self.samples and self.metric_names):
            return {}
        options = {"codec": codec} if isinstance(self.task, Embedding) else {}
        return self.task.scores(model, self.samples, **options)

    @cached_property
    def _float_scores(self) -> dict[str, Score]:
        return self._scores(self.reference)

    @cached_property
    def _unfit_metrics(self) -> dict[str, str]:
        return unfit_metrics(self._float_scores, self.task.config)

    def data_notes(self) -> list[str]:
        """Returns sentences for the card on the samples and labels of the user's data that no figure uses."""
        assert self.samples is not None
        notes = [f"In the evaluation data: {'; '.join(self.samples.notes)}."] if self.samples.notes else []
        labelled, uses_labels = len(self.samples.labelled()), bool(set(self.metric_names) - {"perplexity"})
        if labelled and not uses_labels:
            notes.append("The evaluation data has labels that no figure uses.")
            reason = "" if self.metric_names else self.task.why_unmeasurable(self.samples)
            log.warning("%s %s", notes[-1], reason)  # the reason may quote a label, and a card is public
        elif uses_labels and 0 < labelled < len(self.samples):
            notes.append(
                f"The task's metric leaves out {counted(len(self.samples) - labelled, 'sample')} with no label."
            )
        return notes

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
        timings, watch = [], LoadWatch(torch.get_num_threads() if device.type == "cpu" else 1)
        for workload in self.task.workloads(self.samples):
            log.info("Timing %s", workload.description)
            if workload.name not in self._baselines:
                self._baselines[workload.name] = timing.fastest(workload, self._floats, watch)
            baseline = self._baselines[workload.name]
            timings.append(timing.time_against(workload, baseline, self._floats[baseline], model, watch))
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
