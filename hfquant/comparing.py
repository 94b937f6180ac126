"""Several recipes on one model, which share its download, its calibration and its float measurements."""

import tempfile
from pathlib import Path

from hfquant.checkpoint.staging import replacing, staged
from hfquant.conversion import builder, open_subject
from hfquant.errors import InputError
from hfquant.hub.source import Source
from hfquant.output import check_output
from hfquant.progress import log
from hfquant.recipe import Recipe, load_recipe
from hfquant.report.plots import plot_comparison
from hfquant.report.results import Report
from hfquant.subject import Data

USUAL_RECIPES = ("int8-dynamic", "int8-static", "int4", "pq-4bit", "pq-2bit")
WITHOUT_DATA = ("int8-dynamic", "int4-rounded")
PLOT = "comparison.svg"


def compare(
    source: Source, recipes: list[Recipe], output: Path, data: Data, overwrite: bool, trust_remote_code: bool
) -> list[Report]:
    """Each result is an ordinary folder inside `output`, under its recipe's name."""
    output = output.expanduser().resolve()
    with tempfile.TemporaryDirectory() as scratch:
        subject = open_subject(source, Path(scratch), data, trust_remote_code)
        usual = USUAL_RECIPES if subject.calibration_samples else WITHOUT_DATA
        recipes = recipes or list(map(load_recipe, usual))
        builds = {output / recipe.name: builder(subject, recipe) for recipe in recipes}
        if len(builds) < len(recipes):
            raise InputError("Two of the recipes have the same name. Give one a `name:` of its own.")
        if (output / PLOT).exists() and not overwrite:
            raise InputError(f"{output} holds an earlier comparison. Pass --overwrite, or choose another folder.")
        for place, build in builds.items():
            check_output(place, overwrite, source.folder)
            build.check()
        reports = []
        for place, build in builds.items():
            log.info("Recipe %s", place.name)
            with staged(place, lambda: check_output(place, overwrite, source.folder)) as folder:  # noqa: B023
                reports.append(build.run(folder))
    with replacing(output / PLOT) as partial:
        plot_comparison(reports, main_figure(reports[0]), partial)
    return reports


def main_figure(report: Report) -> str:
    return next((name for name in ("cosine", "kl", "correlation") if name in report.figures), "compression")
