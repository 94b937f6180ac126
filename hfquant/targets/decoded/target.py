"""Writes a checkpoint's weights out as an ordinary model's files, decoded to float."""

from dataclasses import dataclass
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


@dataclass(frozen=True)
class OpenedCheckpoint:
    """A checkpoint as an export sees it."""

    manifest: Manifest
    stored: dict[str, Stored]  # as its files hold them
    floats: dict[str, Stored]  # the model's tensors, each decoded when it is read
    config: dict[str, Any]  # of the float model
    skeleton: PreTrainedModel
    task: Task

    @classmethod
    def of(cls, checkpoint: ModelFiles, folder: Path, trust_remote_code: bool) -> "OpenedCheckpoint":
        """Also gives `folder` all of the float model's files but its weights."""
        manifest, stored = read_manifest(checkpoint.folder), open_tensors(checkpoint.fetch(checkpoint.weight_names()))
        check_headers(manifest, stored)
        copy_companions(checkpoint, folder, trust_remote_code)
        require_hfquant(folder, required=False)
        config = read_json(checkpoint.folder / "config.json") | {"dtype": manifest.source.dtype}
        del config["quantization_config"]
        write_json(folder / "config.json", config)
        skeleton = build_skeleton(read_config(folder, trust_remote_code), trust_remote_code)
        floats = float_tensors(manifest, stored, skeleton, getattr(torch, manifest.source.dtype))
        return cls(manifest, stored, floats, config, skeleton, task_for(skeleton, folder, trust_remote_code))


def write_model(checkpoint: ModelFiles, report: Report, folder: Path, trust_remote_code: bool) -> None:
    """Writes the files of a float model, which transformers loads without hfquant."""
    opened = OpenedCheckpoint.of(checkpoint, folder, trust_remote_code)
    tensors = under_file_names(opened.skeleton, opened.floats, report.caveats)
    slots = {name: Slot(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    require_space(folder, file_bytes(slots), "the export")
    writer = ShardWriter(folder, slots)
    for name, tensor in track(tensors.items(), "Exporting"):
        writer.write(name, tensor)
    report.layers, report.usage = [], transformers_snippet(opened.skeleton, opened.task, trust_remote_code)
    report.count_weight_bytes(folder)


def transformers_snippet(skeleton: PreTrainedModel, task: Task, trust_remote_code: bool) -> str:
    loader = type(skeleton).__name__ if type(skeleton).__module__.startswith("transformers.") else "AutoModel"
    return usage_snippet(task, loader, trust_remote_code)


class Decoded(Target[Any]):
    """The float target. Only `export` writes it, so no instance is made."""

    @classmethod
    def export(cls, checkpoint: ModelFiles, report: Report, folder: Path, trust_remote_code: bool) -> None:
        write_model(checkpoint, report, folder, trust_remote_code)
        report.packaging = Packaging(summary=SUMMARY)


TARGET = Decoded
