"""Arguments and exit codes. Each command imports what it needs, so that --help is instant."""

import errno
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from hfquant import __version__, terminal
from hfquant.errors import HfquantError, InputError, RequirementError
from hfquant.text import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _data(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Data")


def _pushing(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Pushing", show_default=False)


Checkpoint = Annotated[str, Argument(metavar="DIR|REPO", help="A converted model's folder or Hub id.")]
Json = Annotated[bool, Option("--json", help="Print only JSON to stdout.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier hfquant result in the output folder.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run the Python code in the model's repo.")]
Install = Annotated[str | None, Option("--install-line", help="How the card says to install hfquant.")]
Calibration = Annotated[str | None, _data(help="To calibrate on: a file, folder, https URL or Hub dataset.")]
EvalData = Annotated[str | None, _data(help="To measure on, in the same forms. Labels add the task's own metric.")]
Column = Annotated[str | None, _data(help="The data's input column, or two with a comma.")]
LabelColumn = Annotated[str | None, _data(help="The data's label column.")]
Private = Annotated[bool | None, _pushing("--private/--public", help="A new repo is otherwise as open as the source.")]
Branch = Annotated[str | None, _pushing(help="Push to this branch, making it if need be.")]
Tag = Annotated[str | None, _pushing(help="Tag the commit.")]
CreatePr = Annotated[bool, _pushing("--create-pr", help="Open a pull request.")]
Force = Annotated[bool, _pushing("--force", help="Push a model that misses a requirement.")]
OverwriteRepo = Annotated[bool, _pushing("--overwrite-repo", help="Push onto content that hfquant did not make.")]


@app.callback(invoke_without_command=True)
def root(version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    """Quantize Hugging Face models: smaller, faster and faithful at once, with the proof on the card."""
    if version:
        print(f"hfquant {__version__}")
        raise typer.Exit


@contextmanager
def working() -> Iterator[None]:
    """Whatever libraries or a model's own code print goes to stderr, and their routine notices go nowhere."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    terminal.show_progress()
    with redirect_stdout(sys.stderr):
        from transformers.utils import logging

        if not sys.stderr.isatty():
            logging.disable_progress_bar()
        yield


@app.command()
def convert(
    source: Annotated[str | None, Argument(help="A Hub id or a folder. A recipe may name it instead.")] = None,
    recipe: Annotated[str, Option(metavar="NAME|FILE", help="See `hfquant recipes`.")] = "int8-dynamic",
    output: Annotated[Path | None, Option("--output", "-o", help="By default, MODEL-RECIPE here.")] = None,
    revision: Revision = None,
    require: Annotated[list[str] | None, Option(help="Such as 'cosine>=0.99'. May be repeated.")] = None,
    no_benchmark: Annotated[bool, Option("--no-benchmark", help="Measure only what a requirement names.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan and the size, fetching no weights.")] = False,
    overwrite: Overwrite = False,
    trust_remote_code: Trust = False,
    install: Install = None,
    json: Json = False,
    calibration: Calibration = None,
    eval_data: EvalData = None,
    column: Column = None,
    label_column: LabelColumn = None,
    push: Annotated[str | None, _pushing(help="The repo to push the result to.")] = None,
    private: Private = None,
    branch: Branch = None,
    tag: Tag = None,
    create_pr: CreatePr = False,
    force: Force = False,
    overwrite_repo: OverwriteRepo = False,
) -> None:
    """Quantize a model, measure it, write its card, and push it if asked."""
    with working():
        from hfquant.conversion import Conversion, enforce, with_requirements
        from hfquant.hub.publish import Destination
        from hfquant.recipe import load_recipe
        from hfquant.subject import Data

        chosen, data = (
            with_requirements(load_recipe(recipe), require or ()),
            Data(calibration, eval_data, column, label_column),
        )
        conversion = Conversion(chosen, data, not no_benchmark, overwrite, trust_remote_code, install)
        if not (repo := push or chosen.destination) and (branch or tag or create_pr or private is not None):
            raise InputError("--private, --branch, --tag and --create-pr need a repo. Name it with --push.")
        found = conversion.locate(source, revision)
        preview = conversion.preview(found) if dry_run else None
    if preview:
        return terminal.print_preview(preview, json)

    with working():
        destination = Destination(repo, private, branch, tag, create_pr, force, overwrite_repo) if repo else None
        if destination:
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
            result |= _publish(destination, folder, json)
    finally:
        if json:
            terminal.print_json(result)


def _publish(destination: Any, folder: Path, json: bool) -> dict[str, Any]:
    with working():
        pushed = destination.publish(folder)
    if not json:
        where = pushed.pull_request or f"{destination.api.endpoint}/{pushed.repo}"
        terminal.say(f"{'Pushed to' if pushed.changed else 'Nothing changed at'} {where} (commit {pushed.commit[:8]})")
    return asdict(pushed)


@app.command()
def push(
    folder: Annotated[Path, Argument(metavar="DIR", help="A converted model's folder.")],
    repo: Annotated[str, Argument(help="owner/name")],
    private: Private = None,
    branch: Branch = None,
    tag: Tag = None,
    create_pr: CreatePr = False,
    force: Force = False,
    overwrite_repo: OverwriteRepo = False,
    json: Json = False,
) -> None:
    """Push a converted model to the Hub, as one commit."""
    with working():
        from hfquant.hub.publish import Destination

    result = _publish(Destination(repo, private, branch, tag, create_pr, force, overwrite_repo), folder, json)
    if json:
        terminal.print_json(result)


@app.command()
def benchmark(
    checkpoint: Checkpoint,
    source: Annotated[str | None, Option(help="The float model, if not the one on the Hub that is recorded.")] = None,
    revision: Revision = None,
    device: Annotated[str, Option(help="cpu or cuda.")] = "cpu",
    update_card: Annotated[bool, Option("--update-card", help="Write the figures into the folder's card.")] = False,
    trust_remote_code: Trust = False,
    json: Json = False,
    eval_data: EvalData = None,
    column: Column = None,
    label_column: LabelColumn = None,
) -> None:
    """Measure a converted model against its source, on this machine."""
    with working(), tempfile.TemporaryDirectory() as scratch:
        from hfquant.hub.source import locate
        from hfquant.remeasuring import remeasure
        from hfquant.subject import Data

        data = Data(None, eval_data, column, label_column)
        report = remeasure(
            locate(checkpoint, revision), Path(scratch), source, data, device, update_card, trust_remote_code
        )
    terminal.print_json(terminal.report_json(report)) if json else terminal.print_report(report)


@app.command()
def inspect(checkpoint: Checkpoint, revision: Revision = None, json: Json = False) -> None:
    """Show what was done to each layer, and what was measured."""
    with working():
        from hfquant import remeasuring
        from hfquant.hub.source import locate

        report = remeasuring.inspect(locate(checkpoint, revision))
    if json:
        details = report.model_dump(mode="json", include={"layers", "float_layers", "dropped", "measurements"})
        return terminal.print_json(terminal.report_json(report) | details)
    terminal.say(
        f"From {report.source.id}, commit {report.source.commit}" if report.source.id else "From a local model"
    )
    terminal.print_layers(report.layers, report.float_layers, report.dropped)
    terminal.print_report(report)


@app.command()
def recipes(name: Annotated[str | None, Argument(help="Print this recipe's file.")] = None, json: Json = False) -> None:
    """List the built-in recipes."""
    from hfquant.errors import suggest
    from hfquant.resources import built_in_recipes
    from hfquant.yaml_file import read_yaml

    paths = built_in_recipes()
    if name and name not in paths:
        raise InputError(f"{name} is not a built-in recipe. {suggest(name, paths)}")
    found = {key: read_yaml(path) for key, path in paths.items()}
    if json:
        terminal.print_json(found[name] if name else found)
    elif name:
        print(paths[name].read_text(encoding="utf-8"), end="")
    else:
        terminal.print_table(
            ("Recipe", "What it does"), ((key, recipe["description"]) for key, recipe in found.items())
        )


def exit_code(error: BaseException) -> int:
    return 3 if isinstance(error, RequirementError) else 2 if isinstance(error, InputError) else 1


def main(arguments: list[str] | None = None) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a cancelled job cleans up too
    try:
        app(arguments, prog_name="hfquant")
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error = InputError(
                "The disk is full, or a file hit its size limit. Any earlier result is intact. Free some space."
            )
        expected = isinstance(error, HfquantError)
        print(printable(f"Error: {error}" if expected else traceback.format_exc()), file=sys.stderr)
        sys.exit(exit_code(error))
