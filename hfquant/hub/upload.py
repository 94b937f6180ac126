"""The files that a folder sends to the Hub, and their hashes."""

import hashlib
import io
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hfquant.checkpoint.reader import read_json
from hfquant.report.results import Report, visible_names


@dataclass(frozen=True)
class Hashes:
    """The two hashes that the Hub may list for a file: its git blob id, or its SHA-256 if it is a large file."""

    git_blob: str
    sha256: str

    @classmethod
    def of(cls, content: Path | bytes) -> "Hashes":
        size = len(content) if isinstance(content, bytes) else content.stat().st_size
        blob, plain = hashlib.sha1(f"blob {size}\0".encode(), usedforsecurity=False), hashlib.sha256()
        with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
            while chunk := file.read(1 << 20):
                blob.update(chunk)
                plain.update(chunk)
        return cls(blob.hexdigest(), plain.hexdigest())


@dataclass
class Upload:
    content: Path | bytes

    @cached_property
    def hashes(self) -> Hashes:
        return Hashes.of(self.content)


def folder_uploads(folder: Path, report: Report) -> dict[str, Upload]:
    names = visible_names(folder)
    if not report.files:  # with no hashes to check, damage shows only where a file does not parse
        for name in names:
            if name.endswith(".json"):
                read_json(folder / name, object)
    return {name: Upload(folder / name) for name in names}
