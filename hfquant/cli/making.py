"""The commands that write models."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hfquant.cli import github as actions
from hfquant.cli import options, terminal
from hfquant.cli.options import working
from hfquant.cli.publishing import publish
from hfquant.errors import InputError


def convert(
    source: Annotated[str | None, Argument(help="A Hub id or a folder. A recipe may name it instead.")] = None,
    recipe: Annotated[str, Option(metavar="NAME|FILE", help="See `hfquant recipes`.")] = "int8-dynamic",
    output: Annotated[Path | None, Option("--output", "-o", help="By default, MODEL-RECIPE here.")] = None,
    revision: options.Revision = None,
    require: options.Require = None,
    max_size: options.MaxSize = None,
    no_benchmark: options.NoBenchmark = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan and the size, fetching no weights.")] = False,
    overwrite: options.Overwrite = False,
    trust_remote_code: options.Trust = False,
    install_line: Annotated[str | None, Option(help="How the card says to install hfquant.")] = None,
    json: options.Json = False,
    github: options.Github = False,
    calibration: options.Calibration = None,
    eval_data: options.EvalData = None,
    column: options.Column = None,
    label_column: options.LabelColumn = None,
    push: Annotated[str | None, options.pushing(help="The repo to push the result to.")] = None,
    no_push: Annotated[bool, options.pushing("--no-push", help="Push nowhere, whatever the recipe names.")] = False,
    private: options.Private = None,
    branch: options.Branch = None,
    tag: options.Tag = None,
    create_pr: options.CreatePr = False,
    force: options.Force = False,
    overwrite_repo: options.OverwriteRepo = False,
) -> None:
    """Quantize a model, measure it, write its card, and push it if asked."""
    with working():
        from hfquant.conversion import Conversion, enforce, is_helper_rank, with_requirements
        from hfquant.hub.publish import Destination
        from hfquant.recipe import load_recipe
        from hfquant.subject import Data

        chosen = with_requirements(load_recipe(recipe), require or (), max_size)
        data = Data(calibration, eval_data, column, label_column)
        repo = None if no_push else push or chosen.destination
        conversion = Conversion(chosen, data, not no_benchmark, overwrite, trust_remote_code, install_line)
        if not (repo or no_push) and (branch or tag or create_pr or private is not None):
            raise InputError("--private, --branch, --tag and --create-pr need a repo. Name it with --push.")
        found = conversion.locate(source, revision)
        if is_helper_rank():
            terminal.show_progress(quiet=True)
            return conversion.assist(found)
        preview = conversion.preview(found) if dry_run else None
    if preview:
        return terminal.print_preview(preview, json)

    with working():
        destination = None
        if repo:
            destination = Destination(repo, private, branch, tag, create_pr, force, overwrite_repo, github)
            destination.check(found.origin)
        folder, report = conversion.run(found, output)
    result = {"output": str(folder), **terminal.report_json(report)}
    if not json:
        terminal.print_report(report)
        terminal.say(f"Saved in {folder}")
    try:
        if not (force and destination):
            enforce(report, folder)
        if destination:
            result |= publish(destination, folder, json)
    finally:  # a missed gate or a failed push still has its figures
        if json:
            terminal.print_json(result)
        if github:
            actions.summarize(report)
            actions.set_outputs(folder=folder, figures=report.figures)
            actions.set_outputs(repo=result.get("repo"), commit=result.get("commit"))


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
    eval_data: options.EvalData = None,
    column: options.Column = None,
    label_column: options.LabelColumn = None,
) -> None:
    """Run several recipes on one model, for one table and one plot."""
    with working():
        from hfquant.comparing import PLOT, compare
        from hfquant.conversion import with_requirements
        from hfquant.hub.source import locate
        from hfquant.recipe import load_recipe
        from hfquant.subject import Data

        names = [part for name in recipe or () for part in ([name] if Path(name).exists() else name.split(","))]
        recipes = [with_requirements(load_recipe(name), require or (), max_size) for name in names]
        found, data = locate(source, revision), Data(calibration, eval_data, column, label_column)
        output = output or Path(f"{found.name}-comparison")
        reports = compare(found, recipes, output, data, overwrite, trust_remote_code)
    if json:
        return terminal.print_json({"plot": str(output / PLOT), "results": [terminal.report_json(r) for r in reports]})
    terminal.print_comparison(reports)
    terminal.say(f"The models and {PLOT} are in {output}")


def export(
    checkpoint: options.Checkpoint,
    to: Annotated[str, Option(help="compressed-tensors, float or hpvm-calib.")],
    output: Annotated[Path, Option("--output", "-o", help="A folder, or for hpvm-calib a file.")],
    source: options.FloatSource = None,
    no_benchmark: options.NoBenchmark = False,
    overwrite: options.Overwrite = False,
    trust_remote_code: options.Trust = False,
    json: options.Json = False,
    eval_data: options.EvalData = None,
    column: options.Column = None,
    label_column: options.LabelColumn = None,
) -> None:
    """Write a converted model out for another runtime."""
    with working():
        from hfquant.exporting import Export
        from hfquant.subject import Data

        data = Data(None, eval_data, column, label_column)
        report = Export(to, output, overwrite, not no_benchmark, source, data, trust_remote_code).run(checkpoint)
    if json:
        details = terminal.report_json(report, layers=True) if report else {}
        return terminal.print_json({"output": str(output), **details})
    if report:
        terminal.print_layers(report)
        terminal.print_report(report)
    terminal.say(f"Saved in {output}")
