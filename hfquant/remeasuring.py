"""Looks at a finished checkpoint, here or on the Hub: what it holds, and how it does on this machine."""

from pathlib import Path
from typing import Any

import torch

from hfquant.checkpoint.verify import check_headers
from hfquant.codec import EmbeddingCodec
from hfquant.conversion import open_subject
from hfquant.errors import InputError
from hfquant.hub.companions import companion_names
from hfquant.hub.source import Source, locate
from hfquant.report.card import write_card
from hfquant.report.inspection import describe_folder, describe_manifest, read_manifest
from hfquant.report.results import REPORT_FILE, Report, weight_bytes
from hfquant.subject import Data


def inspect(checkpoint: Source) -> Report:
    """Fetches no weights."""
    if checkpoint.origin.id is None:
        return describe_folder(checkpoint.folder)
    checkpoint.fetch(name for name in ("config.json", REPORT_FILE) if name in checkpoint.files)
    if (report := Report.read(checkpoint.folder)) is not None:
        return report
    manifest, tensors = read_manifest(checkpoint.folder), checkpoint.headers() or {}
    check_headers(manifest, tensors)
    return describe_manifest(checkpoint.name, manifest, tensors, sum(tensor.nbytes for tensor in tensors.values()))


def remeasure(
    checkpoint: Source,
    scratch: Path,
    source: str | None,
    data: Data,
    device: str,
    update: bool,
    trust_remote_code: bool,
) -> Report:
    """With `update`, the card is rewritten. A GPU's timings join the CPU's, and replace nothing else."""
    if update and checkpoint.origin.id:
        raise InputError("--update-card works on a folder. Download the repo with `hf download`, then push it again.")
    if device not in ("cpu", "cuda") or (device == "cuda" and not torch.cuda.is_available()):
        raise InputError(f"--device must be cpu, or cuda where torch sees a GPU. Here {device!r} is neither.")
    report = inspect(checkpoint)
    manifest = None if report.exported else read_manifest(checkpoint.folder)
    if not (source or report.source.id):
        raise InputError("This checkpoint was made from a local model. Name its folder with --source.")
    found = locate(source) if source else locate(str(report.source.id), report.source.commit)
    subject = open_subject(found, scratch, data, trust_remote_code)
    if data.evaluation is not None and getattr(subject.evaluation_samples, "name", None) == report.calibration:
        raise InputError(f"This checkpoint was calibrated on {report.calibration}. Measure it on other data.")
    indexes = [name for name in checkpoint.files if name.endswith("safetensors.index.json")]
    checkpoint.fetch([*companion_names(checkpoint, trust_remote_code), *indexes, *checkpoint.weight_names()])

    model: Any = subject.load(checkpoint.folder)
    earlier, bench = report.measurements, subject.bench
    if device == "cuda":
        timed = bench.speed_on_gpu(model)
        if earlier and update:
            measured = earlier.model_copy()
        else:
            measured = bench.measure(subject.load(checkpoint.folder), speed=False)
        measured.speeds = [*(speed for speed in measured.speeds if speed.device != device), timed]
        measured.notes = [note for note in measured.notes if not note.startswith("Speed was not")]
    else:
        ranges = manifest and manifest.embedding_ranges
        measured = bench.measure(model, codec=EmbeddingCodec(ranges) if ranges else None)
        measured.speeds += [speed for speed in earlier.speeds if speed.device != device] if earlier and update else []
    report.measurements, report.unmeasured = measured, ""
    if update:
        report.weight_bytes = weight_bytes(checkpoint.folder)
        write_card(report, checkpoint.folder)
    return report
