"""The commands that only look."""

import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hfquant.cli import options, terminal
from hfquant.cli.options import working
from hfquant.errors import InputError, suggest
from hfquant.resources import built_in_recipes


def benchmark(
    checkpoint: options.Checkpoint,
    source: options.FloatSource = None,
    revision: options.Revision = None,
    device: Annotated[str, Option(help="cpu or cuda.")] = "cpu",
    update_card: Annotated[bool, Option("--update-card", help="Write the figures into the folder's card.")] = False,
    trust_remote_code: options.Trust = False,
    json: options.Json = False,
    eval_data: options.EvalData = None,
    column: options.Column = None,
    label_column: options.LabelColumn = None,
) -> None:
    """Measure a converted model against its source, on this machine."""
    with working(), tempfile.TemporaryDirectory() as scratch:
        from hfquant.hub.source import locate
        from hfquant.remeasuring import remeasure
        from hfquant.subject import Data

        found, data = locate(checkpoint, revision), Data(None, eval_data, column, label_column)
        report = remeasure(found, Path(scratch), source, data, device, update_card, trust_remote_code)
    if json:
        return terminal.print_json(terminal.report_json(report))
    terminal.print_report(report)


def inspect(checkpoint: options.Checkpoint, revision: options.Revision = None, json: options.Json = False) -> None:
    """Show what was done to each layer, and what was measured."""
    with working():
        from hfquant import remeasuring
        from hfquant.hub.source import locate

        report = remeasuring.inspect(locate(checkpoint, revision))
    if json:
        return terminal.print_json(terminal.report_json(report, layers=True))
    source = report.source
    terminal.say(f"From {source.id}, commit {source.commit}" if source.id else "From a local model")
    terminal.print_layers(report)
    terminal.print_report(report)


def recipes(
    name: Annotated[str | None, Argument(help="Print this recipe's file.")] = None, json: options.Json = False
) -> None:
    """List the built-in recipes."""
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
        rows = [(key, recipe["description"]) for key, recipe in found.items()]
        terminal.print_table(("Recipe", "What it does"), rows)
