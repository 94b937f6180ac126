"""Decides what a new result may do to an earlier one in the same folder or repo, so that no weights are lost.

GGUF files of one source stand side by side. Otherwise weights are replaced only by a repeat of their own conversion:
the same source, target and recipe. `sync` may also replace what it made itself.
"""

from typing import Any

from hfquant.recipes.load import checkpoint_recipe
from hfquant.report.results import Report, Variant

SYNCED_TO = "destination"  # the key in `Report.inputs` that marks a result as sync's, with the repo that it is for
CALIBRATION_KEYS = ("effort", "sampled_text", "calibration_tokens")  # these choose the codes, and not their format
AUTO = "auto"  # the label of a file that a search has yet to make


def is_same_source(earlier: Report, new: Report) -> bool:
    """Whether two results are known to be of the same float weights."""
    if earlier.source_digest and new.source_digest:
        return earlier.source_digest == new.source_digest
    return new.source.commit is not None and earlier.source.commit == new.source.commit


def is_same_model(earlier: Report, new: Report) -> bool:
    """Whether two results are of one source, at any of its commits."""
    ids = {(report.source.id or "").casefold() for report in (earlier, new)}
    return is_same_source(earlier, new) or (len(ids) == 1 and all(ids))


def kept_variants(earlier: Report, new: Report, syncs: bool = False) -> list[Variant]:
    """The earlier GGUF files that stay beside the new ones."""
    if not (new.variants and is_same_source(earlier, new)):
        return []
    taken = {word for variant in new.variants for word in (variant.name, variant.label)}
    return [
        variant
        for variant in earlier.variants
        if taken.isdisjoint((variant.name, variant.label)) and not (syncs and _made_by_sync(earlier, variant))
    ]


def _made_by_sync(report: Report, variant: Variant | None) -> bool:
    return SYNCED_TO in (report.of(variant) if variant else report).inputs


def objection(earlier: Report, new: Report, syncs: bool = False) -> str | None:
    """Returns why `new` may not replace `earlier`, as words that follow "holds weights", or None if it may."""
    is_searching = any(variant.label == AUTO for variant in new.variants)
    kept = [] if is_searching else kept_variants(earlier, new, syncs)
    variants: list[Variant | None] = [*earlier.variants] or [None]
    for variant in variants:
        if variant in kept or (syncs and _made_by_sync(earlier, variant)):
            continue
        if not (is_same_source(earlier, new) or (syncs and is_same_model(earlier, new))):
            return _other_source(earlier, new)
        if earlier.exported != new.exported:
            return f"made for {earlier.exported or 'hfquant itself'}"
        if variant is None and _format(earlier) != _format(new):
            return f"made with another recipe ({earlier.recipe.get('name', 'custom')})"
        if variant is None or any(_is_repeat(earlier.of(variant), new.of(other)) for other in new.variants):
            continue
        if not is_same_source(earlier, new):
            return f"with a {variant.label} file that the fleet does not list"
        return f"with a {variant.label} file, whose place or name a file from `auto` could take"
    return None


def _other_source(earlier: Report, new: Report) -> str:
    source = earlier.source
    if not source.id:
        return f"made from a local model, {earlier.name}, that is not known to have the same files as this source"
    if not is_same_model(earlier, new):
        return f"made from another model, {source.id}"
    if source.commit == new.source.commit:
        return f"made from {source.id} on another version of its base model"
    return f"made from another commit of {source.id} ({str(source.commit)[:8]})"


def _is_repeat(earlier: Report, new: Report) -> bool:
    """Whether two GGUF files, each as a report of its own, are of one type, or from searches with one goal."""
    name = earlier.recipe["name"]
    return name == new.recipe["name"] and (name != AUTO or set(earlier.require) == set(new.require))


def _format(report: Report) -> dict[str, Any]:
    """Returns the recipe's keys that decide how the weights are stored, with the requirements of a search."""
    try:  # with today's defaults filled in, so that a new option does not make it another recipe
        recipe = checkpoint_recipe(report.asked or report.recipe, "The recipe", report.exported).resolved()
    except (TypeError, ValueError):
        recipe = report.recipe
    goal = {"require": sorted(report.asked.get("require", ()))}
    return {key: value for key, value in recipe.items() if key not in ("name", "to", *CALIBRATION_KEYS)} | goal
