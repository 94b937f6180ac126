"""`hfquant compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hfquant.cli import options, terminal
from hfquant.cli.options import reserving_stdout
from hfquant.errors import RequirementError, some


def compare(
    source: Annotated[str, Argument(help="A Hub id or a folder.")],
    recipe: Annotated[
        list[str] | None, Option(metavar="NAME|FILE", help="Repeat it. By default, the CPU recipes.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="By default, MODEL-comparison here.")] = None,
    revision: options.Revision = None,
    require: options.Require = None,
    max_size: options.MaxSize = None,
    overwrite: options.Overwrite = False,
    trust_remote_code: options.Trust = False,
    json: options.Json = False,
    calibration: options.Calibration = None,
    no_sampled_text: options.NoSampledText = False,
    effort: options.Effort = None,
    eval_data: options.EvalData = None,
    column: options.Column = None,
    label_column: options.LabelColumn = None,
    encoding: options.Encoding = None,
) -> None:
    """Run several recipes on one model, for one table and one plot."""
    with reserving_stdout():
        from hfquant.hub.model_files import locate
        from hfquant.pipeline.compare import PLOT, compare
        from hfquant.targets.recipes import load_recipe
        from hfquant.workbench.source_model import DataOptions

        names = [part for name in recipe or () for part in ([name] if Path(name).exists() else name.split(","))]
        recipes = [load_recipe(name).requiring(require or (), max_size) for name in names]
        files, data = locate(source, revision), DataOptions(calibration, eval_data, column, label_column, encoding)
        output = output or Path(f"{files.name}-comparison")
        reports = compare(files, recipes, output, data, overwrite, trust_remote_code, not no_sampled_text, effort)
    if json:
        terminal.print_json({"plot": str(output / PLOT), "results": [terminal.report_json(r) for r in reports]})
    else:
        terminal.print_comparison(reports)
        terminal.say(f"The models and {PLOT} are in {output}")
    if missed := [f"{report.recipe['name']} misses {some(report.misses)}." for report in reports if report.misses]:
        raise RequirementError(f"{' '.join(missed)} Every model is kept in {output}.")
