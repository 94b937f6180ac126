"""Writes the compressed-tensors layout. A conversion makes a checkpoint in scratch space, and exports that."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from hfquant.checkpoint.manifest import Manifest
from hfquant.checkpoint.reader import Stored
from hfquant.checkpoint.writer import file_bytes
from hfquant.hub.model_files import ModelFiles, locate, not_fetched
from hfquant.report.results import FloatLayer, Packaging, Report
from hfquant.targets.base import Ladder
from hfquant.targets.compressed_tensors.layout import compressed_layout, sharing_a_scheme
from hfquant.targets.decoded.file_names import under_file_names
from hfquant.targets.decoded.target import Tensors, slots_of, write_model
from hfquant.targets.ladders import UniformLadder
from hfquant.targets.native.target import Checkpoint
from hfquant.tasks import Task


class CompressedTensors(Checkpoint):
    def check(self) -> int:
        return super().check() + self.planned().weight_bytes

    def preview(self, report: Report) -> None:
        super().preview(report)
        source = self.source
        plan = self.plan(source.outline())
        manifest = plan.manifest(source.files.provenance)
        dtype, floats = getattr(torch, manifest.source.dtype), dict(plan.float_weights.tensors)
        floats |= {name: Stored(floats[name].shape, dtype, not_fetched) for name in manifest.weights}
        tensors, _ = _repack(report, manifest, {}, floats, source.skeleton, source.task)
        tensors = under_file_names(source.skeleton, tensors, report.caveats)
        report.weight_bytes = file_bytes(slots_of(tensors)) + source.module_bytes

    def write(self, report: Report, folder: Path) -> None:
        (checkpoint := folder.parent / "checkpoint").mkdir()
        super().write(report, checkpoint)
        self.export(locate(checkpoint), report, folder, self.source.trust_remote_code)
        shutil.rmtree(checkpoint)

    def finishes(self, benchmark: bool) -> bool:
        return False  # the layout has no place for the embedding codec's ranges

    def ladder(self, scratch: Path) -> Ladder:
        shared = partial(sharing_a_scheme, self.source.skeleton, self.source.task)
        return UniformLadder(self, ("row-int8", {"weight_only": True}), shared)

    @classmethod
    def export(cls, checkpoint: ModelFiles, report: Report, folder: Path, trust_remote_code: bool) -> None:
        write_model(checkpoint, report, folder, trust_remote_code, partial(_repack, report))
        report.install = "pip install transformers compressed-tensors"
        report.packaging = Packaging(summary="It is in the compressed-tensors layout, which loads without hfquant.")


def _repack(
    report: Report, manifest: Manifest, stored: Tensors, floats: Tensors, skeleton: PreTrainedModel, task: Task
) -> tuple[Tensors, dict[str, Any]]:
    """The export's tensors and `quantization_config`. The report's layers become those of the export."""
    layout = compressed_layout(manifest, stored, floats, skeleton, task)
    report.layers = [layer for layer in report.layers if layer.name in layout.formats]
    for layer in report.layers:
        names = (layer.name + suffix for suffix in ("", "_packed", "_scale"))
        layer.bytes = sum(layout.tensors[name].nbytes for name in names if name in layout.tensors)
        layer.format, layer.error = layout.formats[layer.name], None
    report.float_layers += [
        FloatLayer(name=name, bytes=layout.tensors[name].nbytes, reason=why) for name, why in layout.left_float.items()
    ]
    report.caveats += layout.caveats
    if count := layout.rounded_again:
        report.caveats.append(f"{count} layers were rounded a second time, to plain int8 with a scale per row.")
    return layout.tensors, layout.config


TARGET = CompressedTensors
