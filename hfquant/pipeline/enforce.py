"""Turns a finished model's missed requirements into an error. The model's folder is kept."""

from pathlib import Path

from hfquant.common.progress import log
from hfquant.errors import RequirementError, some
from hfquant.report.results import Report


def enforce_requirements(report: Report, folder: Path) -> None:
    """Raises if the model in `folder` misses one of the user's requirements, or one of its recipe's defaults."""
    for check in report.checks:
        if check.met and check.explicit:
            (log.warning if check.interval else log.info)("The model meets %s.", check)
    if not (missed := report.misses):
        return
    asked, defaults = ([miss for miss in missed if miss.explicit is explicit] for explicit in (True, False))
    sentences = [f"The model misses {some(asked)}."] if asked else []
    if defaults:
        verdict = "is unproven" if all(miss.untrusted for miss in defaults) else "may be ruined"
        sentences.append(f"The model {verdict}: it misses the recipe's default requirement {some(defaults)}.")
    sentences += [f"It is kept in {folder}.", *dict.fromkeys(miss.advice for miss in missed)]
    sentences += ["Your own --require on the same figure replaces a default."] if defaults else []
    failing = [variant.file for variant in report.variants if report.of(variant).misses]
    sentences += [f"To push the other files, delete {some(failing)}."] if report.variants[len(failing) :] else []
    raise RequirementError(" ".join(sentences))
