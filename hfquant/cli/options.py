"""What the commands share: their options, their use of stdout, and their exit codes."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

from typer import Argument, Option

from hfquant.cli import terminal
from hfquant.errors import InputError, RequirementError


def _data(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Data")


def pushing(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Pushing", show_default=False)


Checkpoint = Annotated[str, Argument(metavar="DIR|REPO", help="A converted model's folder or Hub id.")]
FloatSource = Annotated[str | None, Option(help="The float model, if not the one on the Hub that is recorded.")]
Json = Annotated[bool, Option("--json", help="Print only JSON to stdout.")]
Github = Annotated[bool, Option("--github", help="As a GitHub Actions step: set outputs, and push nothing unmeasured.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier hfquant result in the output folder.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run the Python code in the model's repo.")]
Require = Annotated[list[str] | None, Option(help="Such as 'cosine>=0.99'. May be repeated.")]
MaxSize = Annotated[str | None, Option(help="For the weight files, such as 90MB. The goal of --recipe auto.")]
NoBenchmark = Annotated[bool, Option("--no-benchmark", help="Measure only what a requirement names.")]
NoSampledText = Annotated[
    bool, _data("--no-sampled-text", help="Do not calibrate a language model on text that it writes itself.")
]
Device = Annotated[
    str | None, _data(help="Where to calibrate: cpu, cuda or cuda:N. By default, a GPU if there is one.")
]
Effort = Annotated[
    str | None, _data(help="How much to calibrate: low, medium or high. By default it suits the model and the machine.")
]
Calibration = Annotated[str | None, _data(help="To calibrate on: a file, folder, https URL or Hub dataset.")]
EvalData = Annotated[str | None, _data(help="To measure on, in the same forms. Labels add the task's own metric.")]
Column = Annotated[str | None, _data(help="The data's input column, or two with a comma.")]
LabelColumn = Annotated[str | None, _data(help="The data's label column.")]
Encoding = Annotated[
    str | None, _data(help="The text encoding of the data files, such as cp1252 or gbk. By default, UTF-8.")
]
Private = Annotated[bool | None, pushing("--private/--public", help="A new repo is otherwise as open as the source.")]
Branch = Annotated[str | None, pushing(help="Push to this branch, making it if need be.")]
Tag = Annotated[str | None, pushing(help="Tag the commit.")]
CreatePr = Annotated[bool, pushing("--create-pr", help="Open a pull request.")]
Force = Annotated[bool, pushing("--force", help="Push a model that misses a requirement.")]
OverwriteRepo = Annotated[
    bool, pushing("--overwrite-repo", help="Replace other weights, and content that hfquant did not make.")
]


@contextmanager
def reserving_stdout() -> Iterator[None]:
    """Keeps stdout for results: what libraries or a model's own code print goes to stderr.

    Also turns on hfquant's progress messages, and silences transformers' routine notices.
    """
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    terminal.show_progress()
    with redirect_stdout(sys.stderr):
        from transformers.utils import logging

        if not sys.stderr.isatty():
            logging.disable_progress_bar()
        yield


def exit_code(error: BaseException) -> int:
    return 3 if isinstance(error, RequirementError) else 2 if isinstance(error, InputError) else 1
