"""Writes a checkpoint out for another runtime, with a card that is measured on the export itself."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from torch import nn

from hfquant.checkpoint.single_file import manifest_of
from hfquant.common.atomic import replacing
from hfquant.common.progress import log
from hfquant.errors import InputError, suggest
from hfquant.hub.model_files import ModelFiles, locate
from hfquant.pipeline.benchmark import source_of
from hfquant.pipeline.enforce import enforce_requirements
from hfquant.pipeline.hpvm import hpvm_table
from hfquant.pipeline.inspect import inspect
from hfquant.pipeline.output_folder import result_folder
from hfquant.report.card import write_card
from hfquant.report.inspection import read_manifest
from hfquant.report.results import Report
from hfquant.targets import FOLDERS, about, runtime_class, target_class
from hfquant.workbench.source_model import DataOptions

HPVM = "hpvm-calib"  # a table of activation scales, which is no model and so no target


def export(
    checkpoint: str | PathLike[str] | nn.Module, to: str, output: str | PathLike[str], *, overwrite: bool = False
) -> None:
    """Writes a checkpoint out for another runtime. This is `hfquant export`.

    An exported folder gets a card of its own, which is measured on the export if the float source is on the Hub.

    Args:
        checkpoint: The folder or Hub id of an hfquant checkpoint. For `hpvm-calib`, also a quantized model in memory.
        to: `"compressed-tensors"` for that library's layout, `"onnx"` for an encoder's graph, `"float"` for an
            ordinary checkpoint of the decoded weights, or `"hpvm-calib"` for HPVM's table of activation scales.
        output: The folder to write, or for `hpvm-calib` the file.
        overwrite: Whether to replace an earlier hfquant result at `output`. Other files are never replaced.

    Raises:
        InputError: `to` is unknown or does not suit this checkpoint, or `output` cannot be replaced.
        CheckpointError: The checkpoint is damaged, or too new for this version.
        RequirementError: The export may be ruined: it misses a default requirement of its recipe. The folder is kept.
    """
    if report := Export(to, Path(output), overwrite).run(checkpoint):
        enforce_requirements(report, Path(output))


@dataclass(frozen=True)
class Export:
    """An export's settings. The command line and `hfquant.export` both go through `run`."""

    to: str
    output: Path
    overwrite: bool = False
    benchmark: bool = True
    source: str | None = None
    data: DataOptions = DataOptions()
    trust_remote_code: bool = False

    def run(self, checkpoint: str | PathLike[str] | nn.Module) -> Report | None:
        known = [*(name for name in FOLDERS if name and about(name).exports), HPVM]
        if (name := str(self.to).lower()) in FOLDERS and name not in known:
            raise InputError(
                f"A checkpoint's weights are already rounded, and {about(name).title}'s types would round them again. "
                f"Start from the float model: `hfquant convert SOURCE --to {name}`."
            )
        if self.to not in known:
            raise InputError(f"hfquant cannot export to {self.to!r}. {suggest(self.to, known)}")
        if isinstance(checkpoint, nn.Module):
            if self.to != HPVM:
                raise InputError(f"An export to {self.to} starts from a folder. Call save_pretrained first.")
            self.write_hpvm_table(hpvm_table(manifest_of(checkpoint).activations))
            return None
        files = locate(checkpoint)
        files.require_model()
        files.fetch(["config.json"])
        if self.to == HPVM:
            table = hpvm_table(read_manifest(files.folder).activations)
            inspect(files, verify=True)
            self.write_hpvm_table(table)
            return None
        place = self.output.expanduser().resolve()
        with result_folder(place, self.overwrite, files.folder) as folder:
            report = self.write(files, folder)
            self.measure(report, folder)
            write_card(report, folder)
        return report

    def write_hpvm_table(self, table: str) -> None:
        path = self.output.expanduser()
        is_table = path.is_file() and path.read_bytes().startswith(b"input:\t")
        if path.exists() and not (self.overwrite and is_table):
            raise InputError(f"{self.output} exists. Choose another file; --overwrite replaces only an earlier table.")
        with replacing(path) as partial:
            partial.write_bytes(table.encode())

    def write(self, checkpoint: ModelFiles, folder: Path) -> Report:
        """The export's report is the checkpoint's, without the figures and the requirements that were its own."""
        read_manifest(checkpoint.folder)  # raises for what is not a checkpoint
        target = target_class(self.to)
        target.check_export(checkpoint, self.trust_remote_code)
        report = inspect(checkpoint, verify=True)
        report.exported, report.measurements, report.install = self.to, None, None
        report.files, report.require, report.inputs = {}, [], {}
        report.command = ["hfquant", "export", "CHECKPOINT", "--to", self.to, "-o", "OUT"]
        inherited = len(report.caveats)
        target.export(checkpoint, report, folder, self.trust_remote_code)
        for caveat in report.caveats[inherited:]:
            log.warning("%s", caveat)
        return report

    def measure(self, report: Report, folder: Path) -> None:
        if not self.benchmark:
            report.unmeasured = "the export ran with --no-benchmark"
        elif not (self.source or report.source.id):
            report.unmeasured = "the source is a local model, which --source did not name"
        else:
            source = source_of(report, self.source, folder.parent, self.data, self.trust_remote_code)
            runtime = runtime_class(self.to)(source, folder.parent)
            report.unmeasured = runtime.obstacle(report) or ""
            if not report.unmeasured:
                runtime.measure(report, locate(folder), speed=True)
