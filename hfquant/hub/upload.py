"""The files that a folder sends to the Hub, and their hashes."""

import hashlib
import io
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils.sha import git_hash

from hfquant.checkpoint.reader import read_json
from hfquant.report.results import Report, visible_names


@dataclass
class Upload:
    content: Path | bytes

    @cached_property
    def sha256(self) -> str:
        with io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def is_in(self, file: RepoSibling) -> bool:
        """Whether the Hub's file has this content. It lists a large file's SHA-256, and a small one's git id."""
        if file.lfs:
            return file.lfs.sha256 == self.sha256
        if isinstance(self.content, bytes):
            return file.blob_id == git_hash(self.content)
        return file.size == self.content.stat().st_size and file.blob_id == git_hash(self.content.read_bytes())


def folder_uploads(folder: Path, report: Report) -> dict[str, Upload]:
    names = visible_names(folder)
    if not report.files:  # with no hashes to check, damage shows only where a file does not parse
        for name in names:
            if name.endswith(".json"):
                read_json(folder / name, object)
    return {name: Upload(folder / name) for name in names}
