"""The result that a repo already holds, and whether a push may replace its weights."""

from collections.abc import Collection

from pydantic import ValidationError

from hfquant.errors import InputError, some
from hfquant.hub.remote import Remote
from hfquant.report.results import Report, Variant
from hfquant.report.succession import is_same_model, kept_variants, objection


def earlier_report(remote: Remote) -> Report | None:
    """Returns the repo's report, less any variant whose file was deleted, or else one made from its manifest."""
    try:
        report = Report.model_validate(remote.report)
    except ValidationError:
        return _from_manifest(remote)
    report.variants = [variant for variant in report.variants if variant.file in remote.files]
    return report


def _from_manifest(remote: Remote) -> Report | None:
    manifest = remote.json("config.json").get("quantization_config")
    known = {key: manifest.get(key) for key in ("source", "recipe")} if isinstance(manifest, dict) else {}
    try:
        return Report.unnamed(**known) if known else None
    except ValidationError:
        return None


def staying(remote: Remote, earlier: Report, new: Report, syncs: bool) -> list[Variant]:
    """Returns the repo's variants that the new card lists too. One whose file a person changed is left off the card."""
    kept = kept_variants(earlier, new, syncs)
    return [variant for variant in kept if remote.sha256(variant.file) == earlier.files.get(variant.file)]


def require_replaceable(remote: Remote, weights: Collection[str], new: Report, syncs: bool, forks: bool) -> None:
    """Raises unless `new` may replace or remove these `weights` of the repo.

    With `forks` the push makes a new branch, which may hold another conversion of the model that stays on main.
    """
    if not weights:
        return
    if (earlier := earlier_report(remote)) is None:
        why: str | None = "with no readable record of where they came from"
    else:
        why = None if forks and is_same_model(earlier, new) else objection(earlier, new, syncs)
    if why:
        raise InputError(
            f"{remote.repo} holds weights {why}, and this push would remove them: {some(sorted(weights))}. "
            "Push to another repo, or pass --overwrite-repo to replace them."
        )
