"""Compares what a fleet asks for with what a destination repo records."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic import ValidationError

from hfquant.checkpoint.manifest import FORMAT_VERSION, Provenance
from hfquant.hub.publish import Destination
from hfquant.pipeline.convert import UNDIGESTED
from hfquant.recipes.requirements import Requirement
from hfquant.recipes.schema import BaseRecipe
from hfquant.report.results import REPORT_FILE, Report
from hfquant.report.variants import conversions
from hfquant.targets.recipes import load_for_target

INPUT_NAMES = {
    "base_model": "the adapter's base model",
    "calibration": "the calibration data",
    "eval_data": "the evaluation data",
    "gguf_base": "the base GGUF file",
    "column": "the column",
    "label_column": "the label column",
    "encoding": "the encoding",
    "trust_remote_code": "trust_remote_code",
    "install_line": "the install line",
}


def staleness(destination: Destination, source: Provenance, recipe: BaseRecipe, inputs: dict[str, str]) -> str | None:
    """Why the repo needs a new conversion, or None if it is current. A current, open pull request also counts."""
    states = destination.states()
    if not states:
        return "it is new"
    if destination.private is None:
        published = destination.remote_json(REPORT_FILE, states[0]).get("source") or {}
        was_open = bool(published) and not (published.get("private") or published.get("gated"))
        if was_open and (source.private or source.gated) and not (states[0].private or states[0].gated):
            return "the source's privacy changed"
    elif destination.private != destination.is_private():
        return "the privacy changed"
    reasons = [_difference(partial(destination.remote_json, state=state), source, recipe, inputs) for state in states]
    return None if None in reasons else reasons[0]


def _difference(
    read: Callable[[str], dict[str, Any]], source: Provenance, recipe: BaseRecipe, inputs: dict[str, str]
) -> str | None:
    record = _record(read)
    if record is None:
        return "it is new"
    if record.get("exported") != recipe.to:
        return "the target changed"
    converted = record.get("source", {})
    same_repo = str(converted.get("id")).casefold() == str(source.id).casefold()
    if source.commit is None or converted.get("commit") != source.commit or not same_repo:
        return "the source changed"
    try:
        report = Report.model_validate(read(REPORT_FILE))
    except ValidationError:
        return "its report is missing or damaged"
    if (own := _fleets_part(report, recipe)) is None:
        return "the recipe changed"
    report = own
    if _with_defaults(report.asked or (report.recipe if recipe.to else record.get("recipe"))) != recipe.resolved():
        return "the recipe changed"
    if not recipe.to and record.get("format_version") != FORMAT_VERSION:
        return "the format changed"
    if _requirements_differ(report, recipe):
        return "the requirements changed"
    if not report.inputs:
        return "its data and settings were not recorded"
    for key, name in INPUT_NAMES.items():
        if (recorded := report.inputs.get(key)) != inputs.get(key):
            return f"{name} was not recorded" if recorded == UNDIGESTED and key in inputs else f"{name} changed"
    return None


def _with_defaults(recorded: Any) -> dict[str, Any] | None:
    """A recorded recipe with today's defaults filled in, so that a new option does not make it another recipe."""
    try:
        return load_for_target(dict(recorded)).resolved()
    except (TypeError, ValueError):
        return None


def _record(read: Callable[[str], dict[str, Any]]) -> dict[str, Any] | None:
    """Returns the JSON that names the repo's source and recipe: its manifest, or for another runtime its report."""
    manifest = read("config.json").get("quantization_config")
    if isinstance(manifest, dict) and manifest.get("quant_method") == "hfquant":
        return manifest
    report = read(REPORT_FILE)
    return report if report.get("exported") and isinstance(report.get("source"), dict) else None


def _fleets_part(report: Report, recipe: BaseRecipe) -> Report | None:
    """The report of the conversion that made the fleet's types, beside which people may have added others."""
    if not (types := recipe.variant_files(report.name).keys()):
        return report
    found = (part for part in conversions(report) if {variant.name for variant in part.variants} == types)
    return next(found, None)


def _requirements_differ(report: Report, recipe: BaseRecipe) -> bool:
    """Whether `require` changed, or the model misses a changed `expect`, which any release may revise."""
    recorded = {str(Requirement.parse(text)) for text in report.asked.get("require", report.require)}
    if recorded != set(recipe.require):
        return True
    return report.expect != recipe.expect and bool(report.model_copy(update={"expect": recipe.expect}).misses)
