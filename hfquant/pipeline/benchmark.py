"""`hfquant benchmark`: measures a finished result against its source, on this machine."""

from pathlib import Path

import torch

from hfquant.errors import InputError
from hfquant.hub.companions import companion_names, module_weights
from hfquant.hub.model_files import ModelFiles, locate
from hfquant.pipeline.inspect import inspect
from hfquant.report.card import check_edits, write_card
from hfquant.report.results import Report
from hfquant.targets import about, runtime_class
from hfquant.workbench.source_model import DataOptions, SourceModel, open_source


def remeasure(
    result: ModelFiles,
    scratch: Path,
    source_name: str | None,
    data: DataOptions,
    device: str,
    update: bool,
    trust_remote_code: bool,
) -> Report:
    """Measures `result` against its float source: `source_name`, or else the Hub repo that it records.

    With `update`, the card is rewritten and keeps the timings from other devices. A run on a GPU then adds only its
    timings, and leaves the earlier fidelity figures as they are.
    """
    if update and result.provenance.id:
        raise InputError("--update-card works on a folder. Download the repo with `hf download`, then push it again.")
    if device not in ("cpu", "cuda") or (device == "cuda" and not torch.cuda.is_available()):
        raise InputError(f"--device must be cpu, or cuda where torch sees a GPU. Here {device!r} is neither.")
    report = inspect(result)
    if device != "cpu" and not runtime_class(report.exported).has_gpu:
        raise InputError(f"{about(report.exported).title} files are measured only on the CPU. Leave --device out.")
    if update:
        check_edits(result.folder)
    runtime = runtime_class(report.exported)(source_of(report, source_name, scratch, data, trust_remote_code), scratch)

    indexes = [name for name in result.listing if name.endswith("safetensors.index.json")]
    weights = [*indexes, *result.weight_names()]
    others = [*companion_names(result, trust_remote_code), *(n for own in module_weights(result).values() for n in own)]
    result.fetch([*weights, *others])
    earlier = report.measurements if update and not report.changed_weights(result.folder) else None
    if device == "cuda":
        if not earlier:
            runtime.measure(report, result, speed=False)
        runtime.time_on_gpu(report, result)
    else:
        runtime.measure(report, result, speed=True)
        assert report.measurements is not None
        report.measurements.speeds += [speed for speed in earlier.speeds if speed.device != device] if earlier else []
    report.unmeasured = ""
    if update:
        report.count_weight_bytes(result.folder)
        written = {*report.files, *weights} - set(report.added) if report.files else ["config.json", *weights, *others]
        write_card(report, result.folder, written)
    return report


def source_of(
    report: Report, name: str | None, scratch: Path, data: DataOptions, trust_remote_code: bool
) -> SourceModel:
    """The float model to measure a result against, with evaluation data that the result was not calibrated on."""
    if not (name or report.source.id):
        raise InputError("This checkpoint was made from a local model. Name its folder with --source.")
    files = locate(name) if name else locate(str(report.source.id), report.source.commit)
    source = open_source(files, scratch, data, trust_remote_code)
    given = getattr(source.evaluation_samples, "name", None)
    calibrations = (f"{part.calibration} and " for part in report.parts)  # the user's data is named first
    if data.evaluation is not None and any(names.startswith(f"{given} and ") for names in calibrations):
        raise InputError(f"This checkpoint was calibrated on {given}. Measure it on other data.")
    return source
