"""Several recipes on one model, which share its download, its calibration and its float measurements."""

import tempfile
from pathlib import Path

from hfquant.common.atomic import replacing
from hfquant.common.progress import log
from hfquant.errors import InputError
from hfquant.hub.model_files import ModelFiles
from hfquant.pipeline.build import Build
from hfquant.pipeline.output_folder import check_output, result_folder
from hfquant.recipes.schema import Recipe
from hfquant.report.plots import plot_comparison
from hfquant.report.results import Report
from hfquant.report.table import FIDELITY_PHRASES
from hfquant.targets.recipes import load_recipe
from hfquant.workbench.source_model import DataOptions, open_source

USUAL_RECIPES = ("int8-dynamic", "int8-static", "int4", "pq-4bit", "pq-2bit")
WITHOUT_DATA = ("int8-dynamic", "int4-rounded")
PLOT = "comparison.svg"


def compare(
    files: ModelFiles,
    recipes: list[Recipe],
    output: Path,
    data: DataOptions,
    overwrite: bool,
    trust_remote_code: bool,
    sampled_text: bool = True,
    effort: str | None = None,
) -> list[Report]:
    """Writes each recipe's checkpoint to `output / recipe.name`, and one plot of them all beside those."""
    output = output.expanduser().resolve()
    with tempfile.TemporaryDirectory() as scratch:
        source = open_source(files, Path(scratch), data, trust_remote_code)
        usual = USUAL_RECIPES if source.calibration_samples else WITHOUT_DATA
        recipes = recipes or list(map(load_recipe, usual))
        recipes = [recipe.sampling_text(sampled_text).with_effort(effort) for recipe in recipes]
        builds = {output / recipe.name: Build(source, recipe) for recipe in recipes}
        if len(builds) < len(recipes):
            raise InputError("Two of the recipes have the same name. Give one a `name:` of its own.")
        if (output / PLOT).exists() and not overwrite:
            raise InputError(f"{output} holds an earlier comparison. Pass --overwrite, or choose another folder.")
        for target, build in builds.items():
            check_output(target, overwrite, files.folder)
            build.check()
        reports = []
        for target, build in builds.items():
            log.info("Recipe %s", target.name)
            with result_folder(target, overwrite, files.folder) as folder:
                reports.append(build.run(folder))
    with replacing(output / PLOT) as partial:
        plot_comparison(reports, main_figure(reports[0]), partial)
    return reports


def main_figure(report: Report) -> str:
    """The fidelity figure to plot, or compression if none was measured."""
    return next((name for name in FIDELITY_PHRASES if name in report.figures), "compression")
