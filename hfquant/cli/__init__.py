"""The command line, with one file per command. A command only parses, calls the pipeline and prints.

Each command imports the pipeline when it runs, so that --help is instant.
"""

import errno
import io
import os
import signal
import sys
import traceback
from typing import Annotated

import typer

from hfquant import __version__
from hfquant.cli import benchmark, compare, convert, export, inspect, push, recipes, sync, terminal
from hfquant.cli.options import exit_code
from hfquant.common.text import printable
from hfquant.errors import HfquantError, InputError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(convert.convert)
app.command()(compare.compare)
app.command()(export.export)
app.command()(push.push)
app.command()(sync.sync)
app.command()(benchmark.benchmark)
app.command()(inspect.inspect)
app.command()(recipes.recipes)


@app.callback(invoke_without_command=True)
def root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Quantize Hugging Face models: smaller, faster and faithful at once, with the proof on the card."""
    if version:
        print(f"hfquant {__version__}")
        raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a cancelled job cleans up too
    # torch then asks Linux for huge pages. Calibration makes many large tensors, and faults in every page.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        app(arguments, prog_name="hfquant")
    except Exception as caught:
        error = _in_plain_words(caught)
        message = f"Error: {error}" if isinstance(error, HfquantError) else traceback.format_exc()
        print(printable(message), file=sys.stderr)
        sys.exit(exit_code(error))
    finally:
        terminal.end_progress()


def _in_plain_words(error: Exception) -> Exception:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return InputError(
            "The disk is full, or a file hit its size limit. Any earlier result is intact. Free some space."
        )
    if isinstance(error, PermissionError | NotADirectoryError | FileExistsError) and error.filename:
        return InputError(f"Cannot use {error.filename}: {error.strerror}. Choose another path.")
    return error
