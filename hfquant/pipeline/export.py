"""Writes a checkpoint out for another runtime, with a card that is measured on the export itself."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from os import PathLike
from pathlib import Path

import torch
from torch import nn

from hfquant.checkpoint.reader import open_tensors, read_json
from hfquant.checkpoint.single_file import manifest_of
from hfquant.checkpoint.verify import check_headers
from hfquant.checkpoint.writer import ShardWriter, file_bytes, write_json
from hfquant.common.atomic import replacing, require_space
from hfquant.common.progress import log, track
from hfquant.errors import InputError, suggest
from hfquant.exports.compressed_tensors import Layout, compressed_layout
from hfquant.exports.file_names import under_file_names
from hfquant.exports.floats import float_tensors
from hfquant.exports.hpvm import hpvm_table
from hfquant.formats import Slot
from hfquant.hub.companions import copy_companions, require_hfquant
from hfquant.hub.model_files import ModelFiles, locate
from hfquant.loader.skeleton import build_skeleton, read_config
from hfquant.pipeline.benchmark import remeasure
from hfquant.pipeline.enforce import enforce_requirements
from hfquant.pipeline.inspect import inspect
from hfquant.pipeline.output_folder import result_folder
from hfquant.pipeline.source_model import DataOptions, SourceModel
from hfquant.report.card import usage_snippet, write_card
from hfquant.report.inspection import read_manifest
from hfquant.report.results import FloatLayer, Report, weight_bytes
from hfquant.tasks import task_for

TARGETS = ("compressed-tensors", "onnx", "float", "hpvm-calib")
NO_LOADER = "the compressed-tensors package, which loads this layout, was not installed"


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
        if str(self.to).lower() == "gguf":
            raise InputError(
                "A checkpoint's weights are already rounded, and GGUF's types would round them again. "
                "Start from the float model: `hfquant convert SOURCE --to gguf`."
            )
        if self.to not in TARGETS:
            raise InputError(f"hfquant cannot export to {self.to!r}. {suggest(self.to, TARGETS)}")
        if isinstance(checkpoint, nn.Module):
            if self.to != "hpvm-calib":
                raise InputError(f"An export to {self.to} starts from a folder. Call save_pretrained first.")
            self.write_hpvm_table(hpvm_table(manifest_of(checkpoint).activations))
            return None
        files = locate(checkpoint)
        files.require_model()
        files.fetch(["config.json"])
        if self.to == "hpvm-calib":
            table = hpvm_table(read_manifest(files.folder).activations)
            inspect(files, verify=True)
            self.write_hpvm_table(table)
            return None
        place = self.output.expanduser().resolve()
        with result_folder(place, self.overwrite, files.folder) as folder:
            write = self.write_onnx if self.to == "onnx" else self.write
            return self.measure(write(files, folder), folder)

    def write_onnx(self, checkpoint: ModelFiles, folder: Path) -> Report:
        from hfquant.pipeline.onnx.export import export_onnx, require_encoder

        require_encoder(checkpoint, self.trust_remote_code)
        decoded = folder.parent / "decoded"
        decoded.mkdir()
        report = replace(self, to="float").write(checkpoint, decoded)
        return export_onnx(checkpoint, SourceModel(locate(decoded), self.trust_remote_code), report, folder)

    def write_hpvm_table(self, table: str) -> None:
        path = self.output.expanduser()
        is_table = path.is_file() and path.read_bytes().startswith(b"input:\t")
        if path.exists() and not (self.overwrite and is_table):
            raise InputError(f"{self.output} exists. Choose another file; --overwrite replaces only an earlier table.")
        with replacing(path) as partial:
            partial.write_bytes(table.encode())

    def write(self, checkpoint: ModelFiles, folder: Path) -> Report:
        manifest, report = read_manifest(checkpoint.folder), inspect(checkpoint, verify=True)
        stored = open_tensors(checkpoint.fetch(checkpoint.weight_names()))
        check_headers(manifest, stored)
        copy_companions(checkpoint, folder, self.trust_remote_code)
        require_hfquant(folder, required=False)
        config = read_json(checkpoint.folder / "config.json") | {"dtype": manifest.source.dtype}
        del config["quantization_config"]
        write_json(folder / "config.json", config)
        skeleton = build_skeleton(read_config(folder, self.trust_remote_code), self.trust_remote_code)

        task = task_for(skeleton, folder, self.trust_remote_code)
        layout = Layout(float_tensors(manifest, stored, skeleton, getattr(torch, manifest.source.dtype)))
        if self.to == "compressed-tensors":
            layout = compressed_layout(manifest, stored, layout.tensors, skeleton, task)
            write_json(folder / "config.json", config | {"quantization_config": layout.config})
        tensors = under_file_names(skeleton, layout.tensors, layout.caveats)
        slots = {name: Slot(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        require_space(folder, file_bytes(slots), "the export")
        writer = ShardWriter(folder, slots)
        for name, tensor in track(tensors.items(), "Exporting"):
            writer.write(name, tensor)

        loader = type(skeleton).__name__ if type(skeleton).__module__.startswith("transformers.") else "AutoModel"
        report.usage, report.weight_bytes = usage_snippet(task, loader, self.trust_remote_code), weight_bytes(folder)
        return self.describe(report, layout)

    def describe(self, report: Report, layout: Layout) -> Report:
        """Turns the checkpoint's report into the export's, dropping the figures and requirements of the former."""
        report.exported, report.measurements, report.files, report.require = self.to, None, {}, []
        report.inputs = {}
        report.install = "pip install transformers compressed-tensors" if layout.config else None
        report.command = ["hfquant", "export", "CHECKPOINT", "--to", self.to, "-o", "OUT"]
        report.layers = [layer for layer in report.layers if layer.name in layout.formats]
        for layer in report.layers:
            names = (layer.name + suffix for suffix in ("", "_packed", "_scale"))
            layer.bytes = sum(layout.tensors[name].nbytes for name in names if name in layout.tensors)
            layer.format, layer.error = layout.formats[layer.name], None
        report.float_layers += [
            FloatLayer(name=n, bytes=layout.tensors[n].nbytes, reason=why) for n, why in layout.left_float.items()
        ]
        caveats = list(layout.caveats)
        if layout.rounded_again:
            caveats.append(
                f"{layout.rounded_again} layers were rounded a second time, to plain int8 with a scale per row."
            )
        for caveat in caveats:
            log.warning("%s", caveat)
        report.caveats += caveats
        return report

    def measure(self, report: Report, folder: Path) -> Report:
        if not self.benchmark:
            report.unmeasured = "the export ran with --no-benchmark"
        elif not (self.source or report.source.id):
            report.unmeasured = "the source is a local model, which --source did not name"
        elif self.to == "compressed-tensors" and not find_spec("compressed_tensors"):
            report.unmeasured = NO_LOADER
        else:
            report.write(folder)
            report = remeasure(
                locate(folder), folder.parent, self.source, self.data, "cpu", False, self.trust_remote_code
            )
        write_card(report, folder)
        return report
