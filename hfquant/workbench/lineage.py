"""What a card says of where its model came from, for any target: the source's metadata, and the command to repeat."""

from typing import Any

from hfquant.hub.licences import cards_of
from hfquant.report.inherit import source_metadata
from hfquant.workbench.source_model import SourceModel


def inherited_metadata(source: SourceModel) -> dict[str, Any]:
    files = source.files
    metadata: dict[str, Any] = {"pipeline_tag": source.task.pipeline_tag} if source.task.pipeline_tag else {}
    metadata |= source_metadata(*cards_of(files))
    if files.base and files.base.id:  # a card names an adapter itself instead, if that is on the Hub
        metadata |= {"base_model": files.base.id, "base_model_relation": "finetune"}
    return metadata


def convert_command(source: SourceModel, recipe_options: list[str]) -> list[str]:
    """The command line that converts this source again, with the same data."""
    provenance = source.files.provenance
    words = [
        "hfquant",
        "convert",
        *([provenance.id, "--revision", str(provenance.commit)] if provenance.id else ["SOURCE"]),
        *recipe_options,
    ]
    for flag, given, samples in (
        ("--calibration", source.data.calibration, source.calibration_samples),
        ("--eval-data", source.data.evaluation, source.evaluation_samples),
    ):
        words += [flag, samples.name] if given is not None and samples else []
    for flag, value in (
        ("--column", source.data.column),
        ("--label-column", source.data.label_column),
        ("--encoding", source.data.encoding),
    ):
        words += [flag, value] if value else []
    return [*words, *(["--trust-remote-code"] if source.trust_remote_code else [])]
