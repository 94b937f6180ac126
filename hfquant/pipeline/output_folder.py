"""Which output folders may be written, so that nothing of the user's is ever replaced."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from hfquant.common.atomic import link_or_copy, staged
from hfquant.errors import InputError, some
from hfquant.report.card import CARD_FILE, carry_edits, check_edits
from hfquant.report.conversions import with_earlier_files, write_summary
from hfquant.report.results import REPORT_FILE, Report, files_of
from hfquant.report.succession import kept_variants, objection

LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


@contextmanager
def result_folder(output: Path, overwrite: bool, source: Path, planned: Report | None = None) -> Iterator[Path]:
    """Yields a folder to build a result in, which then replaces `output`.

    What a person added to the card is kept, and so are variants of other types from the `planned` result's source.
    """
    check = partial(check_output, output, overwrite, source, planned)
    with staged(output, check, partial(_carry_over, output)) as folder:
        yield folder


def _carry_over(output: Path, folder: Path) -> None:
    earlier, new = _earlier_report(output), Report.read(folder)
    if earlier and new and (kept := kept_variants(earlier, new)):
        for name in set(files_of(kept)) - set(files_of(new.variants)):
            link_or_copy((output / name).resolve(), folder / name)
        write_summary(with_earlier_files(new, earlier, kept), folder)
    carry_edits(output, folder)


def _earlier_report(output: Path) -> Report | None:
    """The folder's report, without the variants that were deleted since."""
    if report := Report.read(output):
        report.variants = [variant for variant in report.variants if (output / variant.file).is_file()]
    return report


def check_output(output: Path, overwrite: bool, source: Path, planned: Report | None = None) -> None:
    """Raises unless `output` is absent, is empty, or holds nothing but an earlier result.

    That result must stay whole beside the `planned` one, unless `overwrite` lets it be replaced.
    """
    if source.resolve().is_relative_to(output.resolve()):
        raise InputError(f"{output} holds the source, which is never overwritten. Choose another folder with -o.")
    if not output.exists():
        return
    if not output.is_dir():
        raise InputError(f"{output} is a file. Choose a folder with -o.")
    present = sorted(name.as_posix() for name in _files_in(output) if not _is_litter(name))
    if not present:
        return
    if (report := _earlier_report(output)) is None:
        raise InputError(f"{output} is not empty, and holds no hfquant result. Choose another folder with -o.")
    kept = kept_variants(report, planned) if planned else []
    why = objection(report, planned) if planned else None
    if not overwrite and (why or not (planned and planned.variants) or kept != report.variants):
        what = some(variant.file for variant in report.variants if variant not in kept)
        raise InputError(
            f"{output} holds an earlier result{f' {why}' if why else ''}. "
            f"Pass --overwrite to replace {what or 'it'}, or choose another folder."
        )
    own = {*report.files, REPORT_FILE} - set(report.added)
    if others := [name for name in present if name not in own]:
        raise InputError(f"{output} also holds {some(others)}, which hfquant did not write. Move that away first.")
    small = [name for name in report.files if name != CARD_FILE and not report.is_weights(name)]
    if edited := report.changed(output, [*small, *files_of(kept)]):
        raise InputError(f"{some(edited)} in {output} changed since hfquant wrote it. Move that away first.")
    check_edits(output)


def _files_in(folder: Path) -> Iterator[Path]:
    """Yields relative paths, with symlinks as files. Unlike `rglob`, this raises for an unreadable subfolder."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from (entry.name / name for name in _files_in(Path(entry.path)))
            else:
                yield Path(entry.name)


def _is_litter(name: Path) -> bool:
    return name.name in LITTER or (name.parent.name == "__pycache__" and name.suffix == ".pyc")
