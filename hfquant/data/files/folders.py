"""Folders of images or audio, with whatever labels lie beside them."""

import os
import unicodedata
from collections.abc import Callable
from functools import cache
from pathlib import Path

from hfquant.data.samples import Sample, Samples, counted
from hfquant.data.tables import MAX_ROW_CHARACTERS, open_data
from hfquant.errors import some

SUFFIXES = {
    "image": {
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".pjpeg", ".jp2", ".png", ".apng", ".webp", ".avif", ".bmp"),
        *(".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".tga"),
    },
    "audio": {".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aiff", ".aif", ".aifc", ".au", ".caf"},
}
FROM_TEXT_FILES = "labels from .txt files"


def visible_files(folder: Path) -> list[Path]:
    """Lists all files under `folder`, except hidden ones and those that macOS and Windows leave in folders."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    files = (file for file in files if file.name.lower() not in ("thumbs.db", "desktop.ini"))
    return [f for f in files if not any(part.startswith((".", "__MACOSX")) for part in f.relative_to(folder).parts)]


def file_finder(folder: Path) -> Callable[[str], Path]:
    """Returns a function from a file name in a table to its path, whatever the name's case or Unicode form."""

    @cache
    def entries(parent: Path) -> dict[str, Path]:
        return {_folded(entry.name): entry for entry in parent.iterdir()} if parent.is_dir() else {}

    def find(name: str) -> Path:
        path = folder
        for part in Path(name.strip().replace("\\", "/")).parts:
            path = path / part if os.path.lexists(path / part) else entries(path).get(_folded(part), path / part)
        return path

    return find


def passed_over(files: list[Path]) -> tuple[str, ...]:
    """Returns a note that counts these skipped files and names their suffixes, or no note if there are none."""
    kinds = sorted({file.suffix.lower() if file.suffix[1:].isalnum() else "no suffix" for file in files})
    return (f"{counted(len(files), 'other file')} skipped ({some(kinds)})",) if files else ()


def read_media_folder(folder: Path, modality: str, encoding: str | None) -> Samples:
    """Reads a folder of images or audio.

    A file's label is the text of `NAME.txt`, a line `NAME text` of a transcript file, or else its subfolder's name.
    """
    files = visible_files(folder)
    media = [file for file in files if file.suffix.lower() in SUFFIXES[modality]]
    keys = {_key(file) for file in media}
    labels, others = {}, []
    for file in files:
        is_text = file.suffix.lower() == ".txt"
        if is_text and _key(file) in keys:
            with open_data(file, encoding) as text:
                labels[_key(file)] = "".join(text.chunks()).strip() or None
        elif is_text and modality == "audio":
            with open_data(file, encoding) as text:
                for line in text.lines(MAX_ROW_CHARACTERS):
                    if len(parts := line.strip().split(maxsplit=1)) == 2:
                        named = file.parent / parts[0]
                        key = _key(named) if named.suffix.lower() in SUFFIXES[modality] else _folded(str(named))
                        labels |= {key: parts[1]} if key in keys else {}
        elif file.suffix.lower() not in SUFFIXES[modality]:
            others.append(file)
    by_class = not labels and len({file.parent for file in media}) > 1 and all(f.parent != folder for f in media)
    samples = [Sample(file, label=file.parent.name if by_class else labels.get(_key(file))) for file in media]
    origin = "labels from the subfolders' names" if by_class else FROM_TEXT_FILES if labels else ""
    return Samples(folder.resolve().name, samples, columns=origin, notes=passed_over(others))


def _key(file: Path) -> str:
    return _folded(str(file.with_suffix("")))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
