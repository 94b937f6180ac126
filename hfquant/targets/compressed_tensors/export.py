"""`export --to compressed-tensors`: a finished checkpoint's codes, copied where a scheme holds them."""

from pathlib import Path

import torch
from transformers import PreTrainedModel

from hfquant.checkpoint.verify import check_values, stored_matrix
from hfquant.common.atomic import require_space
from hfquant.formats import Matrix
from hfquant.formats.base import row_chunks
from hfquant.formats.rowwise import Fp8, RowInt8
from hfquant.hub.model_files import ModelFiles
from hfquant.methods.rowwise import RoundFp8, RoundRowInt8, RoundRowwise
from hfquant.report.card import HERE
from hfquant.report.results import FloatLayer, Packaging, Report
from hfquant.targets.compressed_tensors import vllm_rules
from hfquant.targets.compressed_tensors.choice import choose, scheme_for
from hfquant.targets.compressed_tensors.layout import compressed_layout, loads_in_transformers
from hfquant.targets.decoded.target import OpenedCheckpoint, transformers_snippet
from hfquant.targets.repacked import Repacking
from hfquant.tasks import Task


def export_checkpoint(checkpoint: ModelFiles, report: Report, folder: Path, trust_remote_code: bool) -> None:
    opened = OpenedCheckpoint.of(checkpoint, folder, trust_remote_code)
    asked, floats, skeleton = opened.manifest.weights, opened.floats, opened.skeleton
    choice = choose(asked, floats, skeleton, opened.task)
    repacking = compressed_layout(opened.config, floats, choice.encodings, skeleton, opened.task, {})

    def matrix(name: str) -> Matrix:
        encoding = choice.encodings[name]
        check_values(name, own := stored_matrix(name, asked[name], opened.stored))
        if encoding == asked[name]:
            return own
        chunks = [
            rounding_to(encoding.format).round(own.take(rows).decode()) for rows in row_chunks(own.rows, own.columns)
        ]
        parts = {part: torch.cat([chunk[part] for chunk in chunks]) for part in chunks[0]}
        return Matrix(encoding.format, own.rows, own.columns, parts)

    require_space(folder, repacking.nbytes, "the export")
    repacking.write(folder, ((name, matrix(name)) for name in choice.encodings), "Exporting")
    report.layers = repacking.layers()
    report.float_layers += [
        FloatLayer(name=name, bytes=floats[name].nbytes, reason=why) for name, why in choice.kept_float.items()
    ]
    report.caveats += [*choice.caveats, *repacking.caveats]
    if count := sum(encoding != asked[name] for name, encoding in choice.encodings.items()):
        report.caveats.append(
            f"{count} layers were rounded a second time, to 8 bits with a scale for each row. Converting the source "
            "with --to compressed-tensors would round them once."
        )
    report.count_weight_bytes(folder)
    present(report, repacking, skeleton, opened.task, trust_remote_code)


def rounding_to(format: object) -> RoundRowwise:
    """Returns the method for a format that `choose` has put in the place of another."""
    assert isinstance(format, RowInt8 | Fp8)
    return RoundFp8() if isinstance(format, Fp8) else RoundRowInt8(weight_only=format.weight_only)


def present(report: Report, files: Repacking, skeleton: PreTrainedModel, task: Task, trust_remote_code: bool) -> None:
    """Gives `report` the card's text on the runtimes that load the files."""
    sentences, commands = ["It is in the compressed-tensors layout, which loads without hfquant."], ""
    if vllm_rules.may_serve(skeleton):
        sentences.append(max(map(scheme_for, files.encodings.values()), key=lambda scheme: scheme.capability).gpus)
        commands = f"vllm serve {HERE}{' --trust-remote-code' if trust_remote_code else ''}"
    report.install, report.usage = None, ""
    if in_transformers := loads_in_transformers(skeleton, files.encodings):
        report.install = "pip install transformers compressed-tensors"
        report.usage = transformers_snippet(skeleton, task, trust_remote_code)
    else:
        sentences.append("Load it in vLLM. transformers cannot read experts like these, and may leave them random.")
    report.packaging = Packaging(
        summary=" ".join(sentences),
        commands=commands,
        library=None if in_transformers else "vllm",
        tags=["vllm"] if commands else [],
        dropped_tags=[] if in_transformers else ["transformers"],
    )
