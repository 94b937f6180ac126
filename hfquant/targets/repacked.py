"""What targets share whose files are safetensors in another runtime's layout: each weight is rounded once, from float,
and goes straight to its place."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hfquant.checkpoint.reader import Stored
from hfquant.checkpoint.writer import ShardWriter, file_bytes, write_json
from hfquant.common.progress import track
from hfquant.errors import HfquantError
from hfquant.formats import Matrix, Slot
from hfquant.formats.base import relative_distance
from hfquant.hub.companions import copy_companions, require_hfquant
from hfquant.layers.geometry import Encoding
from hfquant.methods.base import Job
from hfquant.recipes.plan import Plan
from hfquant.report.results import FloatLayer, Layer, Report
from hfquant.targets import runtime_class
from hfquant.targets.decoded.runtime import DecodedWeights
from hfquant.targets.native.target import Checkpoint
from hfquant.workbench.lineage import convert_command


@dataclass(frozen=True)
class Repacking:
    """A model's config.json and its tensors, as one runtime reads them."""

    config: dict[str, Any]
    plain: dict[str, Stored]  # the tensors that are not quantized, by the file's names
    encodings: dict[str, Encoding]  # of the others, by the model's names
    # From a weight's name and its matrix to the file's tensors. It must also work on the meta device.
    pack: Callable[[str, Matrix], dict[str, Tensor]]
    label: Callable[[Encoding], str]  # a format's name in reports
    library: str = "pt"  # the `format` in the files' metadata
    caveats: list[str] = field(default_factory=list)

    @cached_property
    def _packed_slots(self) -> dict[str, dict[str, Slot]]:
        slots = {}
        for name, encoding in self.encodings.items():
            parts = {part: torch.empty(s.shape, dtype=s.dtype, device="meta") for part, s in encoding.layout.items()}
            packed = self.pack(name, Matrix(encoding.format, encoding.rows, encoding.columns, parts))
            slots[name] = {key: Slot(tuple(tensor.shape), tensor.dtype) for key, tensor in packed.items()}
        return slots

    @property
    def slots(self) -> dict[str, Slot]:
        packed = {key: slot for own in self._packed_slots.values() for key, slot in own.items()}
        return packed | {key: Slot(tensor.shape, tensor.dtype) for key, tensor in self.plain.items()}

    @property
    def nbytes(self) -> int:
        return file_bytes(self.slots, self.library)

    def layers(self) -> list[Layer]:
        sizes = {name: sum(slot.nbytes for slot in own.values()) for name, own in self._packed_slots.items()}
        return [
            Layer(name=name, format=self.label(encoding), weights=encoding.rows * encoding.columns, bytes=sizes[name])
            for name, encoding in self.encodings.items()
        ]

    def write(self, folder: Path, matrices: Iterable[tuple[str, Matrix]], title: str) -> None:
        writer = ShardWriter(folder, self.slots, self.library)
        for name, matrix in track(matrices, title, len(self.encodings)):
            for key, tensor in self.pack(name, matrix).items():
                writer.write(key, tensor)
        for key, stored in self.plain.items():
            writer.write(key, stored)
        writer.finish()
        write_json(folder / "config.json", self.config)


class Repacked(Checkpoint):
    """A subclass narrows `plan` to what its runtime holds. Its runtime is a `DecodedWeights`."""

    @abstractmethod
    def repacking(self, plan: Plan, to_write: bool) -> Repacking:
        """The plan's files. Unless they are `to_write`, no weight is read."""

    @abstractmethod
    def present(self, report: Report, repacking: Repacking) -> None:
        """Gives `report` what its card says of the runtime: the packaging, and how to use the files."""

    def nbytes(self, plan: Plan) -> int:
        return self.repacking(plan, to_write=False).nbytes

    def preview(self, report: Report) -> None:
        plan = self.plan(self.source.outline())
        self._list_layers(report, plan, self.repacking(plan, to_write=False))

    def write(self, report: Report, folder: Path) -> None:
        source, (plan, encoded) = self.source, self.encode()
        repacking = self.repacking(plan, to_write=True)
        copy_companions(source.files, folder, source.trust_remote_code)
        require_hfquant(folder, required=False)
        matrices = ((job.weight.name, job.matrix(parts)) for job, parts in encoded)
        repacking.write(folder, matrices, f"Quantizing {len(plan.jobs)} layers")

        self._list_layers(report, plan, repacking)
        runtime = runtime_class(self.recipe.to)(source, folder.parent)
        assert isinstance(runtime, DecodedWeights)
        decoded = runtime.read(folder)
        for layer, job in zip(report.layers, track(plan.jobs, "Checking the files"), strict=True):
            layer.error = _checked_error(job, decoded[job.weight.name])
        report.calibration = source.calibrated_on if plan.needs_data else None
        effort = plan.effort.name if plan.needs_data else self.recipe.effort
        report.command = convert_command(source, self.options(effort))
        self.present(report, repacking)

    def finishes(self, benchmark: bool) -> bool:
        return False  # these layouts have no place for the embedding codec's ranges

    def _list_layers(self, report: Report, plan: Plan, repacking: Repacking) -> None:
        tensors = plan.float_weights.tensors
        report.layers, report.dropped = repacking.layers(), plan.float_weights.dropped
        report.float_layers = [
            FloatLayer(name=name, bytes=tensors[name].nbytes, reason=why) for name, why in plan.kept_float.items()
        ]
        report.weight_bytes = repacking.nbytes + self.source.module_bytes
        report.caveats += [*plan.caveats, *repacking.caveats]


def _checked_error(job: Job, decoded: Stored) -> float:
    """Returns |decoded - float| / |float|, and raises if that shows the weight to be broken."""
    error = relative_distance(zip(decoded.pieces(), job.stored.to(torch.float32).pieces(), strict=True))
    if not error <= job.method.worst_error:
        raise HfquantError(f"The files came out broken, and were not kept: {job.weight.name} is off by {error:.0%}.")
    return round(error, 6)
