"""Writes a checkpoint's weights out as an ordinary model's files: decoded to float, or in another library's layout."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from hfquant.checkpoint.manifest import Manifest
from hfquant.checkpoint.reader import Stored, open_tensors, read_json
from hfquant.checkpoint.verify import check_headers
from hfquant.checkpoint.writer import ShardWriter, file_bytes, write_json
from hfquant.common.atomic import require_space
from hfquant.common.progress import track
from hfquant.formats import Slot
from hfquant.hub.companions import copy_companions, require_hfquant
from hfquant.hub.model_files import ModelFiles
from hfquant.loader.skeleton import build_skeleton, read_config
from hfquant.report.card import usage_snippet
from hfquant.report.inspection import read_manifest
from hfquant.report.results import Packaging, Report
from hfquant.targets.base import Target
from hfquant.targets.decoded.file_names import under_file_names
from hfquant.targets.decoded.floats import float_tensors
from hfquant.tasks import Task, task_for

SUMMARY = "The quantized weights are written out in float, so it has their error and none of their savings."

Tensors = dict[str, Stored]
# From the manifest, the stored tensors and the decoded ones: the tensors to write, and any `quantization_config`.
Repack = Callable[[Manifest, Tensors, Tensors, PreTrainedModel, Task], tuple[Tensors, dict[str, Any]]]


def write_model(
    checkpoint: ModelFiles, report: Report, folder: Path, trust_remote_code: bool, repack: Repack | None = None
) -> None:
    """Writes the files of a model that transformers loads without hfquant. With no `repack`, its weights are float."""
    manifest, stored = read_manifest(checkpoint.folder), open_tensors(checkpoint.fetch(checkpoint.weight_names()))
    check_headers(manifest, stored)
    copy_companions(checkpoint, folder, trust_remote_code)
    require_hfquant(folder, required=False)
    config = read_json(checkpoint.folder / "config.json") | {"dtype": manifest.source.dtype}
    del config["quantization_config"]
    write_json(folder / "config.json", config)
    skeleton = build_skeleton(read_config(folder, trust_remote_code), trust_remote_code)

    task = task_for(skeleton, folder, trust_remote_code)
    tensors = float_tensors(manifest, stored, skeleton, getattr(torch, manifest.source.dtype))
    if repack:
        tensors, settings = repack(manifest, stored, tensors, skeleton, task)
        write_json(folder / "config.json", config | {"quantization_config": settings})
    else:
        report.layers = []
    tensors = under_file_names(skeleton, tensors, report.caveats)
    require_space(folder, file_bytes(slots_of(tensors)), "the export")
    writer = ShardWriter(folder, slots_of(tensors))
    for name, tensor in track(tensors.items(), "Exporting"):
        writer.write(name, tensor)

    loader = type(skeleton).__name__ if type(skeleton).__module__.startswith("transformers.") else "AutoModel"
    report.usage = usage_snippet(task, loader, trust_remote_code)
    report.count_weight_bytes(folder)


def slots_of(tensors: Tensors) -> dict[str, Slot]:
    return {name: Slot(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


class Decoded(Target[Any]):
    """The float target. Only `export` writes it, so no instance is made."""

    @classmethod
    def export(cls, checkpoint: ModelFiles, report: Report, folder: Path, trust_remote_code: bool) -> None:
        write_model(checkpoint, report, folder, trust_remote_code)
        report.packaging = Packaging(summary=SUMMARY)


TARGET = Decoded
