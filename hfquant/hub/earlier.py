"""Which of the weights that a repo already holds stay, and whether a push may replace the others."""

from collections.abc import Collection

from hfquant.errors import InputError, some
from hfquant.hub.remote import Remote
from hfquant.report.results import Report, Variant
from hfquant.report.succession import is_same_model, kept_variants, objection


def staying(remote: Remote, earlier: Report, new: Report, syncs: bool) -> list[Variant]:
    """Returns the repo's variants that the new card lists too. One whose file a person changed is left off the card."""
    kept = kept_variants(earlier, new, syncs)
    return [
        variant for variant in kept if all(remote.sha256(name) == earlier.files.get(name) for name in variant.files)
    ]


def require_replaceable(remote: Remote, weights: Collection[str], new: Report, syncs: bool, forks: bool) -> None:
    """Raises unless `new` may replace or remove these `weights` of the repo.

    With `forks` the push makes a new branch, which may hold another conversion of the model that stays on main.
    """
    if not weights:
        return
    if (earlier := remote.earlier) is None:
        why: str | None = "with no readable record of where they came from"
    else:
        why = None if forks and is_same_model(earlier, new) else objection(earlier, new, syncs)
    if why:
        raise InputError(
            f"{remote.repo} holds weights {why}, and this push would remove them: {some(sorted(weights))}. "
            "Push to another repo, or pass --overwrite-repo to replace them."
        )
