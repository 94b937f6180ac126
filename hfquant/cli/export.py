"""`hfquant export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from hfquant.cli import options, terminal
from hfquant.cli.options import reserving_stdout
from hfquant.targets import FOLDERS, about

EXPORTS = [name for name in FOLDERS if name and about(name).exports]


def export(
    checkpoint: options.Checkpoint,
    to: Annotated[str, Option(help=f"{', '.join(EXPORTS)} or hpvm-calib.")],
    output: Annotated[Path, Option("--output", "-o", help="A folder, or for hpvm-calib a file.")],
    source: options.FloatSource = None,
    no_benchmark: options.NoBenchmark = False,
    overwrite: options.Overwrite = False,
    trust_remote_code: options.Trust = False,
    json: options.Json = False,
    eval_data: options.EvalData = None,
    column: options.Column = None,
    label_column: options.LabelColumn = None,
    encoding: options.Encoding = None,
) -> None:
    """Write a converted model out for another runtime."""
    with reserving_stdout():
        from hfquant.pipeline.enforce import enforce_requirements
        from hfquant.pipeline.export import Export
        from hfquant.workbench.source_model import DataOptions

        data = DataOptions(None, eval_data, column, label_column, encoding)
        report = Export(to, output, overwrite, not no_benchmark, source, data, trust_remote_code).run(checkpoint)
    if json:
        details = terminal.report_json(report, layers=True) if report else {}
        terminal.print_json({"output": str(output), **details})
    else:
        if report:
            terminal.print_layers(report)
            terminal.print_report(report)
        terminal.say(f"Saved in {output}")
    if report:
        enforce_requirements(report, output)
