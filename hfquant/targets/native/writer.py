"""Writes a plan's checkpoint a tensor at a time, then reads it back and compares it with the source."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hfquant.checkpoint.manifest import Manifest
from hfquant.checkpoint.reader import Stored, open_tensors, read_json, weight_files
from hfquant.checkpoint.verify import check_headers, check_values, stored_matrix
from hfquant.checkpoint.writer import GUARD, ShardWriter, write_json
from hfquant.common.progress import track
from hfquant.errors import CheckpointError, HfquantError
from hfquant.formats import Matrix, Parts
from hfquant.formats.base import relative_distance
from hfquant.layers.geometry import part_name
from hfquant.methods.base import Job
from hfquant.recipes.plan import Plan
from hfquant.report.results import Layer

# Config keys that describe the source's own files, and would be wrong for the checkpoint.
LOCAL_KEYS = ("_name_or_path", "transformers_weights", "torch_dtype")


def write_weights(plan: Plan, encoded: Iterable[tuple[Job, Parts]], folder: Path) -> None:
    writer = ShardWriter(folder, plan.slots())
    for job, parts in track(encoded, f"Quantizing {len(plan.jobs)} layers", len(plan.jobs)):
        writer.write(job.weight.name, torch.zeros(GUARD.shape, dtype=GUARD.dtype))
        for part, tensor in parts.items():
            writer.write(part_name(job.weight.name, part), tensor.to(job.encoding.layout[part].in_file.dtype))
    for name, stored in plan.plain_tensors().items():
        writer.write(name, stored)
    writer.finish()


def write_config(source_config: dict[str, Any], manifest: Manifest, folder: Path) -> None:
    """Writes the checkpoint's config.json.

    Edits the source's JSON directly. Saving it through transformers would tie it to the installed version.
    """
    own = {"dtype": "float32", "quantization_config": manifest.dump()}
    write_json(folder / "config.json", portable(source_config) | own)


def portable(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: portable(value) for key, value in config.items() if key not in LOCAL_KEYS}


def check_written(plan: Plan, folder: Path) -> list[Layer]:
    """Verifies the files on disk, and returns each quantized weight's size and relative error."""
    try:
        manifest = Manifest.parse(read_json(folder / "config.json").get("quantization_config"))
        tensors = open_tensors(weight_files(folder))
        check_headers(manifest, tensors)
        for name, stored in plan.plain_tensors().items():
            if not all(map(torch.equal, stored.pieces(), tensors[name].pieces())):
                raise CheckpointError(f"{name} differs from the source's.")
        return [_check_weight(job, tensors) for job in track(plan.jobs, "Checking the checkpoint")]
    except CheckpointError as error:
        raise HfquantError(f"The checkpoint came out broken, and was not kept. {error}") from None


def _beside_the_float_rows(matrix: Matrix, job: Job) -> Iterator[tuple[Tensor, Tensor]]:
    start = 0
    for rows in job.chunks():
        yield matrix.take(slice(start, start := start + len(rows))).decode(), rows


def _check_weight(job: Job, tensors: dict[str, Stored]) -> Layer:
    name, encoding = job.weight.name, job.encoding
    matrix = stored_matrix(name, encoding, tensors)
    check_values(name, matrix)
    error = relative_distance(_beside_the_float_rows(matrix, job))
    if not error <= job.method.worst_error:
        raise CheckpointError(f"{name} is off by {error:.0%} of its norm.")
    weights = encoding.rows * encoding.columns
    return Layer(name=name, format=encoding.format.label, weights=weights, bytes=encoding.nbytes, error=round(error, 6))
