"""Which output folders may be written, so that nothing of the user's is ever replaced."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from hfquant.common.atomic import staged
from hfquant.common.progress import log
from hfquant.errors import InputError, some
from hfquant.report.card import CARD_FILE, carry_edits, check_edits
from hfquant.report.results import REPORT_FILE, Report

LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


@contextmanager
def result_folder(output: Path, overwrite: bool, source: Path) -> Iterator[Path]:
    """Yields a folder to build a result in. It then replaces `output`, keeping what a person added to the card."""
    with staged(output, partial(check_output, output, overwrite, source), partial(carry_edits, output)) as folder:
        if earlier := Report.read(output):
            small = [name for name in earlier.files if name != CARD_FILE and not earlier.is_weights(name)]
            if edited := earlier.changed(output, small):
                log.warning("%s changed since hfquant wrote it, and will be replaced.", some(edited))
        yield folder


def check_output(output: Path, overwrite: bool, source: Path) -> None:
    """Raises unless `output` is absent, is empty, or with `overwrite` holds nothing but an earlier result."""
    if source.resolve().is_relative_to(output.resolve()):
        raise InputError(f"{output} holds the source, which is never overwritten. Choose another folder with -o.")
    if not output.exists():
        return
    if not output.is_dir():
        raise InputError(f"{output} is a file. Choose a folder with -o.")
    present = sorted(name.as_posix() for name in _files_in(output) if not _is_litter(name))
    if not present:
        return
    if (report := Report.read(output)) is None:
        raise InputError(f"{output} is not empty, and holds no hfquant result. Choose another folder with -o.")
    if not overwrite:
        raise InputError(f"{output} holds an earlier result. Pass --overwrite to replace it, or choose another folder.")
    own = {*report.files, REPORT_FILE} - set(report.added)
    if others := [name for name in present if name not in own]:
        raise InputError(f"{output} also holds {some(others)}, which hfquant did not write. Move that away first.")
    check_edits(output)


def _files_in(folder: Path) -> Iterator[Path]:
    """Relative paths, with symlinks as files. Unlike `rglob`, this raises for a subfolder that it cannot read."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from (entry.name / name for name in _files_in(Path(entry.path)))
            else:
                yield Path(entry.name)


def _is_litter(name: Path) -> bool:
    return name.name in LITTER or (name.parent.name == "__pycache__" and name.suffix == ".pyc")
