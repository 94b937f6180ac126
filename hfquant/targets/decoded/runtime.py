"""Runs a result as a model in PyTorch: files that transformers loads, or another runtime's with its weights decoded."""

from abc import abstractmethod
from pathlib import Path

from transformers import PreTrainedModel

from hfquant.checkpoint.reader import Stored
from hfquant.codec import EmbeddingCodec
from hfquant.common.progress import log
from hfquant.errors import CheckpointError, some
from hfquant.hub.model_files import ModelFiles, locate
from hfquant.recipes.figures import SPEEDS
from hfquant.report.machine_load import BusyError
from hfquant.report.results import Report
from hfquant.targets.base import Runtime

TOO_LARGE = "the model does not fit in the memory of the machine that converted it"


class InTransformers(Runtime):
    has_gpu = True

    @property
    def figures(self) -> tuple[str, ...]:
        return ("memory_megabytes", *super().figures)

    def obstacle(self, report: Report) -> str | None:
        return None if self.source.fits_in_memory(4) else TOO_LARGE  # it is loaded in float32

    def measure(self, report: Report, result: ModelFiles, speed: bool) -> None:
        log.info("Reloading the checkpoint")
        report.measurements = self.source.bench.measure(self.load(result), speed, self.codec(result.folder))

    def codec(self, folder: Path) -> EmbeddingCodec | None:
        """What quantizes the model's output vectors, if it ships with the ranges for that."""
        return None

    def quality(self, report: Report, folder: Path, parts: bool) -> dict[str, float]:
        return self.source.bench.quality(self.load(locate(folder)), parts)

    def time_on_gpu(self, report: Report, result: ModelFiles) -> None:
        """Replaces any earlier timing on a GPU. Requirements on speed are judged by the CPU's, if there is one."""
        measured = report.measurements
        assert measured is not None
        measured.speeds = [speed for speed in measured.speeds if speed.device != "cuda"]
        measured.notes = [note for note in measured.notes if not note.startswith("Speed was not")]
        try:
            measured.speeds.append(self.source.bench.speed_on_gpu(self.load(result)))
            measured.untrusted = {name: why for name, why in measured.untrusted.items() if name not in SPEEDS}
        except BusyError as busy:
            measured.notes.append(f"Speed was not measured on the GPU, because {busy}.")
            measured.untrusted |= {} if measured.speeds else dict.fromkeys(SPEEDS, str(busy))

    def load(self, result: ModelFiles) -> PreTrainedModel:
        result.fetch(result.weight_names())
        return self.source.load(result.folder)


class DecodedWeights(InTransformers):
    """Measures the fidelity of files whose runtime is not at hand. PyTorch's speed and memory would say nothing."""

    has_gpu = False
    name: str  # for the card, of what the files ran in
    no_speed: str  # why they were not timed

    @abstractmethod
    def read(self, folder: Path) -> dict[str, Stored]:
        """Returns the files' tensors under the model's names. The quantized ones are float32, decoded when read."""

    @property
    def figures(self) -> tuple[str, ...]:
        return self.source.task.figures

    def obstacle(self, report: Report) -> str | None:
        return None

    def measure(self, report: Report, result: ModelFiles, speed: bool) -> None:
        log.info("Decoding the files")
        report.measurements = found = self.source.bench.measure(self.load(result), False, no_speed=self.no_speed)
        found.runtime, found.memory = self.name, None

    def load(self, result: ModelFiles) -> PreTrainedModel:
        result.fetch(["config.json", *result.weight_names()])
        tensors, source = self.read(result.folder), self.source
        shapes = {names[0]: source.float_weights.tensors[names[0]].shape for names in source.float_weights.groups}
        if unfit := [name for name, shape in shapes.items() if name not in tensors or tensors[name].shape != shape]:
            raise CheckpointError(f"{result.name} is not made from {source.files.name}: it differs in {some(unfit)}.")
        return source.with_decoded({name: tensors[name] for name in shapes})


RUNTIME = InTransformers
