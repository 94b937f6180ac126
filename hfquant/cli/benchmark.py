"""`hfquant benchmark`."""

import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option

from hfquant.cli import options, terminal
from hfquant.cli.options import reserving_stdout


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
    encoding: options.Encoding = None,
) -> None:
    """Measure a converted model against its source, on this machine."""
    with reserving_stdout(), tempfile.TemporaryDirectory() as scratch:
        from hfquant.hub.model_files import locate
        from hfquant.pipeline.benchmark import remeasure
        from hfquant.workbench.source_model import DataOptions

        files, data = locate(checkpoint, revision), DataOptions(None, eval_data, column, label_column, encoding)
        report = remeasure(files, Path(scratch), source, data, device, update_card, trust_remote_code)
    if json:
        return terminal.print_json(terminal.report_json(report))
    terminal.print_report(report)
    for miss in report.misses:
        terminal.say(f"The model misses {miss}.")
