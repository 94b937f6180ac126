"""`hfquant benchmark`: measures a finished checkpoint against its source, on this machine."""

from pathlib import Path

import torch

from hfquant.codec import EmbeddingCodec
from hfquant.errors import InputError, optional_package
from hfquant.hub.companions import companion_names, module_weights
from hfquant.hub.model_files import ModelFiles, locate
from hfquant.pipeline.inspect import inspect
from hfquant.pipeline.source_model import DataOptions, open_source
from hfquant.recipes.figures import SPEEDS
from hfquant.report.bench import Bench
from hfquant.report.card import check_edits, write_card
from hfquant.report.inspection import read_manifest
from hfquant.report.machine_load import BusyError
from hfquant.report.results import Measurements, Report, weight_bytes


def remeasure(
    checkpoint: ModelFiles,
    scratch: Path,
    source_name: str | None,
    data: DataOptions,
    device: str,
    update: bool,
    trust_remote_code: bool,
) -> Report:
    """Measures `checkpoint` against its float source: `source_name`, or else the Hub repo that it records.

    With `update`, the card is rewritten and keeps the timings from other devices. A run on a GPU then adds only its
    timings, and leaves the earlier fidelity figures as they are.
    """
    if update and checkpoint.provenance.id:
        raise InputError("--update-card works on a folder. Download the repo with `hf download`, then push it again.")
    if device not in ("cpu", "cuda") or (device == "cuda" and not torch.cuda.is_available()):
        raise InputError(f"--device must be cpu, or cuda where torch sees a GPU. Here {device!r} is neither.")
    report = inspect(checkpoint)
    if report.variants and device != "cpu":
        raise InputError("GGUF files are timed on the CPU. For a GPU, run llama-bench itself.")
    if report.exported == "onnx" and device != "cpu":
        raise InputError("An ONNX graph is made for the CPU, and is timed only there. Leave --device out.")
    if update:
        check_edits(checkpoint.folder)
    manifest = None if report.exported else read_manifest(checkpoint.folder)
    if not (source_name or report.source.id):
        raise InputError("This checkpoint was made from a local model. Name its folder with --source.")
    files = locate(source_name) if source_name else locate(str(report.source.id), report.source.commit)
    source = open_source(files, scratch, data, trust_remote_code)
    name = getattr(source.evaluation_samples, "name", None)
    calibrations = (f"{part.calibration} and " for part in report.parts)  # the user's data is named first
    if data.evaluation is not None and any(names.startswith(f"{name} and ") for names in calibrations):
        raise InputError(f"This checkpoint was calibrated on {name}. Measure it on other data.")
    if report.variants:
        optional_package("gguf", "gguf")
        from hfquant.pipeline.gguf.benchmark import remeasure_files

        remeasure_files(report, checkpoint, source, scratch)
        if update:
            write_card(report, checkpoint.folder, report.files)
        return report
    if report.exported == "onnx":
        from hfquant.pipeline.onnx.benchmark import measure_graph

        report.measurements, report.unmeasured = measure_graph(checkpoint, source), ""
        if update:
            report.weight_bytes = weight_bytes(checkpoint.folder, report.exported)
            write_card(report, checkpoint.folder, set(report.files) - set(report.added))
        return report
    indexes = [name for name in checkpoint.listing if name.endswith("safetensors.index.json")]
    model_files = [*companion_names(checkpoint, trust_remote_code), *indexes, *checkpoint.weight_names()]
    model_files += [name for names in module_weights(checkpoint).values() for name in names]
    checkpoint.fetch(model_files)

    model = source.load(checkpoint.folder)
    earlier, bench = report.measurements, source.bench
    if update and report.changed_weights(checkpoint.folder):
        earlier = None  # its figures are of other weights
    if device == "cuda":
        if earlier and update:
            measured = earlier.model_copy()
        else:
            measured = bench.measure(source.load(checkpoint.folder), speed=False)
        _add_gpu_speed(measured, bench, model)
    else:
        ranges = manifest and manifest.embedding_ranges
        measured = bench.measure(model, codec=EmbeddingCodec(ranges) if ranges else None)
        measured.speeds += [speed for speed in earlier.speeds if speed.device != device] if earlier and update else []
    report.measurements, report.unmeasured = measured, ""
    if update:
        report.weight_bytes = weight_bytes(checkpoint.folder)
        written = {*report.files, *checkpoint.weight_names(), *indexes} - set(report.added)
        write_card(report, checkpoint.folder, written if report.files else ["config.json", *model_files])
    return report


def _add_gpu_speed(measured: Measurements, bench: Bench, model: torch.nn.Module) -> None:
    """Replaces any earlier timing on a GPU. Requirements on speed are judged by the CPU's, if there is one."""
    measured.speeds = [speed for speed in measured.speeds if speed.device != "cuda"]
    measured.notes = [note for note in measured.notes if not note.startswith("Speed was not")]
    try:
        measured.speeds.append(bench.speed_on_gpu(model))
        measured.untrusted = {name: why for name, why in measured.untrusted.items() if name not in SPEEDS}
    except BusyError as busy:
        measured.notes.append(f"Speed was not measured on the GPU, because {busy}.")
        measured.untrusted |= {} if measured.speeds else dict.fromkeys(SPEEDS, str(busy))
