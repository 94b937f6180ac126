"""Writes the compressed-tensors layout. A conversion makes a checkpoint in scratch space, and exports that."""

import shutil
from functools import partial
from pathlib import Path

import torch

from hfquant.checkpoint.reader import Stored
from hfquant.checkpoint.writer import file_bytes
from hfquant.hub.model_files import ModelFiles, locate, not_fetched
from hfquant.report.results import Packaging, Report
from hfquant.targets.base import Ladder
from hfquant.targets.compressed_tensors.layout import compressed_layout, sharing_a_scheme
from hfquant.targets.decoded.file_names import under_file_names
from hfquant.targets.decoded.target import slots_of, write_model
from hfquant.targets.ladders import UniformLadder
from hfquant.targets.native.target import Checkpoint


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
        tensors, _ = compressed_layout(report, manifest, {}, floats, source.skeleton, source.task)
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
        write_model(checkpoint, report, folder, trust_remote_code, partial(compressed_layout, report))
        report.install = "pip install transformers compressed-tensors"
        report.packaging = Packaging(summary="It is in the compressed-tensors layout, which loads without hfquant.")


TARGET = CompressedTensors
