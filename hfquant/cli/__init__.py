"""The command line. Each command imports what it needs as it runs, so that --help is instant."""

import errno
import io
import signal
import sys
import traceback
from typing import Annotated

import typer

from hfquant import __version__
from hfquant.cli import looking, making, publishing
from hfquant.cli.options import exit_code
from hfquant.errors import HfquantError, InputError
from hfquant.text import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(making.convert)
app.command()(making.compare)
app.command()(making.export)
app.command()(publishing.push)
app.command()(publishing.sync)
app.command()(looking.benchmark)
app.command()(looking.inspect)
app.command()(looking.recipes)


@app.callback(invoke_without_command=True)
def root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Quantize Hugging Face models: smaller, faster and faithful at once, with the proof on the card."""
    if version:
        print(f"hfquant {__version__}")
        raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a cancelled job cleans up too
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        app(arguments, prog_name="hfquant")
    except Exception as caught:
        error = _in_plain_words(caught)
        message = f"Error: {error}" if isinstance(error, HfquantError) else traceback.format_exc()
        print(printable(message), file=sys.stderr)
        sys.exit(exit_code(error))


def _in_plain_words(error: Exception) -> Exception:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return InputError(
            "The disk is full, or a file hit its size limit. Any earlier result is intact. Free some space."
        )
    if isinstance(error, PermissionError | NotADirectoryError | FileExistsError) and error.filename:
        return InputError(f"Cannot use {error.filename}: {error.strerror}. Choose another path.")
    return error
