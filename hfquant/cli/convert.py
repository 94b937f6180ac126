"""`hfquant convert`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from hfquant.cli import github as actions
from hfquant.cli import options, terminal
from hfquant.cli.options import reserving_stdout
from hfquant.errors import InputError
from hfquant.targets import about, conversion_targets

if TYPE_CHECKING:
    from hfquant.pipeline.convert import Converted

RECIPE_HELP = f"See `hfquant recipes`. By default, {about(None).default_recipe}." + "".join(
    f" For {target.title}, a type or several with commas, and by default {target.default_recipe}."
    for target in map(about, conversion_targets())
    if target.types
)


def convert(
    source: Annotated[str | None, Argument(help="A Hub id or a folder. A recipe may name it instead.")] = None,
    to: Annotated[str | None, Option(help=f"Write for another runtime: {', '.join(conversion_targets())}.")] = None,
    recipe: Annotated[str | None, Option(metavar="NAME|FILE", help=RECIPE_HELP)] = None,
    gguf_base: Annotated[Path | None, Option(help="A float GGUF of the model, for other architectures.")] = None,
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
    no_sampled_text: options.NoSampledText = False,
    effort: options.Effort = None,
    device: options.Device = None,
    eval_data: options.EvalData = None,
    column: options.Column = None,
    label_column: options.LabelColumn = None,
    encoding: options.Encoding = None,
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
    with reserving_stdout():
        from hfquant.hub.publish import Destination
        from hfquant.pipeline.convert import Conversion
        from hfquant.targets.recipes import load_for_target
        from hfquant.workbench.source_model import DataOptions

        chosen = load_for_target(recipe, to, gguf_base=gguf_base).sampling_text(not no_sampled_text)
        chosen = chosen.with_effort(effort).requiring(require or (), max_size)
        data = DataOptions(calibration, eval_data, column, label_column, encoding)
        conversion = Conversion(
            chosen, data, not no_benchmark, overwrite, trust_remote_code, install_line, device=device, joins_launch=True
        )
        destination = None
        if repo := None if no_push else push or chosen.destination:
            destination = Destination(repo, private, branch, tag, create_pr, force, overwrite_repo, github)
        elif not no_push and (branch or tag or create_pr or private is not None):
            raise InputError("--private, --branch, --tag and --create-pr need a repo. Name it with --push.")
        terminal.show_progress(quiet=conversion.only_helps)
        files = conversion.locate(source, revision)
        preview = conversion.preview(files) if dry_run else None
        converted = None if dry_run else conversion.run(files, output, destination)
    if preview:
        terminal.print_preview(preview, json)
    elif converted:
        _print_and_push(converted, json, github)


def _print_and_push(converted: "Converted", json: bool, github: bool) -> None:
    folder, report = converted.folder, converted.report
    result = {"output": str(folder), **terminal.report_json(report)}
    if not json:
        terminal.print_report(report)
        terminal.say(f"Saved in {folder}")
    try:
        with reserving_stdout():
            pushed = converted.gate_and_push()
        result |= asdict(pushed) if pushed else {}
        if pushed and not json:
            terminal.print_pushed(pushed)
    finally:  # a missed gate or a failed push still has its figures
        if json:
            terminal.print_json(result)
        if github:
            actions.summarize(report)
            actions.set_outputs(folder=folder, figures=report.figures)
            actions.set_outputs(repo=result.get("repo"), commit=result.get("commit"))
