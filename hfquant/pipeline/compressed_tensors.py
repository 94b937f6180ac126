"""`convert --to compressed-tensors`: builds a checkpoint in scratch space, exports it, and measures the export."""

import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

from hfquant.checkpoint.reader import Stored
from hfquant.checkpoint.writer import file_bytes
from hfquant.common.progress import log
from hfquant.errors import InputError, some
from hfquant.exports.compressed_tensors import compressed_layout
from hfquant.exports.file_names import under_file_names
from hfquant.formats import Slot
from hfquant.hub.model_files import locate, not_fetched
from hfquant.pipeline.build import Build
from hfquant.pipeline.export import NO_LOADER, Export
from hfquant.pipeline.memory import fits_in_memory
from hfquant.recipes.figures import SIZES, SPEEDS
from hfquant.recipes.plan import make_plan
from hfquant.report.card import write_card
from hfquant.report.results import RECIPE_FILE, Report

TARGET = "compressed-tensors"


@dataclass(frozen=True)
class CompressedTensorsBuild:
    build: Build

    def check(self) -> int:
        recipe = self.build.recipe
        if recipe.search:
            raise InputError(
                f"Recipe {recipe.name} chooses among formats that {TARGET} lacks. Use a cuda- recipe or int4-uniform."
            )
        if (figures := recipe.required_figures - set(SIZES)) and not find_spec("compressed_tensors"):
            raise InputError(f"Measuring {some(sorted(figures))} needs a package: `pip install compressed-tensors`.")
        return self.build.check() + self.preview().weight_bytes

    def preview(self) -> Report:
        source = self.build.source
        plan = make_plan(source.outline(), self.build.recipe, source.data.calibration is not None)
        manifest = plan.manifest(source.files.provenance)
        dtype, floats = getattr(torch, manifest.source.dtype), dict(plan.float_weights.tensors)
        floats |= {name: Stored(floats[name].shape, dtype, not_fetched) for name in manifest.weights}
        layout = compressed_layout(manifest, {}, floats, source.skeleton, source.task)
        tensors = under_file_names(source.skeleton, layout.tensors, layout.caveats)
        report = self._export(Path()).describe(self.build.preview(), layout)
        slots = {name: Slot(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        report.weight_bytes = file_bytes(slots) + source.module_bytes
        return report

    def run(self, folder: Path) -> Report:
        checkpoint = folder.parent / "checkpoint"
        checkpoint.mkdir()
        asked = self.build.write(checkpoint)
        asked.unmeasured = "only its export is"
        write_card(asked, checkpoint)  # the export checks the files against the hashes that this records
        report = self._export(folder).write(locate(checkpoint), folder)
        shutil.move(checkpoint / RECIPE_FILE, folder)
        shutil.rmtree(checkpoint)
        report.require, report.inputs, report.command = asked.require, asked.inputs, asked.command
        if report.only_ranges:  # an export has no ranges for the embedding codec
            report.calibration = None
        self._measure(report, folder)
        write_card(report, folder)
        return report

    def _export(self, folder: Path) -> Export:
        return Export(TARGET, folder, trust_remote_code=self.build.source.trust_remote_code)

    def _measure(self, report: Report, folder: Path) -> None:
        source, figures = self.build.source, self.build.recipe.required_figures
        if not (self.build.benchmark or figures - set(SIZES)):
            report.unmeasured = "the conversion ran with --no-benchmark"
            return
        if not find_spec("compressed_tensors"):
            report.unmeasured = NO_LOADER
        elif not fits_in_memory(source.float_weights, 4):  # transformers expands the export to float32
            report.unmeasured = "the model does not fit in the memory of the machine that converted it"
        else:
            speed = self.build.benchmark or bool(figures & set(SPEEDS))
            report.measurements, report.unmeasured = source.bench.measure(source.load(folder), speed), ""
            return
        log.warning("Nothing is measured, because %s.", report.unmeasured)
