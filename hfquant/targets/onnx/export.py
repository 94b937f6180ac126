"""`export --to onnx`: a graph from a finished checkpoint, by way of its float export."""

from pathlib import Path

import torch

from hfquant.checkpoint.reader import open_tensors
from hfquant.checkpoint.verify import stored_matrix
from hfquant.errors import InputError
from hfquant.formats.uniform_int4 import UniformInt4
from hfquant.hub.model_files import ModelFiles
from hfquant.layers.find import find_weights
from hfquant.report.inspection import read_manifest
from hfquant.report.results import Report
from hfquant.targets.onnx.calibration import graph_calibration
from hfquant.targets.onnx.graph.write import Choice
from hfquant.targets.onnx.plan import FLOAT_CONVOLUTION, exported_part, head_caveats, is_convolutional, is_unused
from hfquant.targets.onnx.repo import float_layers, require_memory, write_repo
from hfquant.tasks import Batch
from hfquant.workbench.source_model import SourceModel


@torch.inference_mode(False)  # calibration may take gradients
def export_onnx(checkpoint: ModelFiles, decoded: SourceModel, report: Report, folder: Path) -> None:
    """`decoded` is the checkpoint's float export, and `report` that export's, which is made into the graph's."""
    manifest, source = read_manifest(checkpoint.folder), exported_part(decoded)
    require_memory(source)
    weights, kept_float = find_weights(source.skeleton, source.float_weights.groups)
    if is_convolutional(weights):
        raise InputError(
            "A convolutional network's ONNX graph is calibrated as a whole, so it cannot be made from a checkpoint. "
            "Start from the float model: `hfquant convert SOURCE --to onnx --recipe int8-static --calibration IMAGES`."
        )
    # A tied weight is stored under its first name, and an encoder's names lose the prefix that its head gave them.
    prefix = "" if source is decoded else f"{decoded.skeleton.base_model_prefix}."
    stored_as = {name.removeprefix(prefix): names[0] for names in decoded.float_weights.groups for name in names}
    tensors = open_tensors(checkpoint.fetch(checkpoint.weight_names()))
    choices: dict[str, Choice] = {}
    for weight in (weight for weight in weights if not is_unused(weight.name, source.task)):
        name = stored_as.get(weight.name, weight.name)
        if (encoding := manifest.weights.get(name)) is None:
            kept_float[weight.name] = manifest.kept_float.get(name, "it is float in the checkpoint")
        elif "conv" in weight.kinds:
            kept_float[weight.name] = FLOAT_CONVOLUTION
        elif isinstance(encoding.format, UniformInt4) and weight.kinds == {"linear"}:
            choices[weight.name] = stored_matrix(name, encoding, tensors)
        else:
            choices[weight.name] = "dynamic"

    report.float_layers, report.dropped = float_layers(source.float_weights, kept_float), []
    if report.only_ranges:  # a graph has no ranges for the codec
        report.calibration, report.only_ranges = None, False
    batches: list[Batch] = []
    if source.task.inputs.reads_text and any(
        choices.get(w.name) == "dynamic" for w in weights if w.kinds == {"linear"}
    ):
        calibration = graph_calibration(source, source.task.built_in_calibration())
        assert calibration is not None
        batches, name = calibration
        is_new = report.calibration not in (None, name)
        report.calibration = f"{report.calibration} as a checkpoint, and on {name} as a graph" if is_new else name
    write_repo(source, lambda: source.load(source.files.folder), choices, batches, report, folder)
    for layer in report.layers:
        layer.error = None  # it is of the checkpoint's decoded weights, and not of the source's
    caveats = head_caveats(decoded)
    if count := sum(choices[layer.name] == "dynamic" for layer in report.layers):
        caveats.append(
            f"{count} layers were rounded a second time, for the graph. `hfquant convert --to onnx` rounds once."
        )
    report.caveats += caveats
