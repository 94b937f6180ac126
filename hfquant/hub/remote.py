"""A repo on the Hub as it stands at one commit."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelInfo, errors

from hfquant.checkpoint.reader import read_json
from hfquant.errors import InputError
from hfquant.hub.network import retrying
from hfquant.hub.upload import Hashes
from hfquant.report.results import REPORT_FILE


def repo_info(api: HfApi, repo: str, revision: str | None) -> ModelInfo | None:
    try:
        return retrying(lambda: api.model_info(repo, revision=revision, files_metadata=True))
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        return None


@dataclass
class Remote:
    api: HfApi
    repo: str
    info: ModelInfo | None  # None if there is no such repo or revision, which then has no files

    @cached_property
    def files(self) -> dict[str, Any]:
        return {file.rfilename: file for file in (self.info.siblings if self.info else None) or ()}

    @property
    def content_names(self) -> set[str]:
        """The repo's files, apart from the .gitattributes that every new repo has."""
        return self.files.keys() - {".gitattributes"}

    @cached_property
    def report(self) -> dict[str, Any]:
        return self.json(REPORT_FILE)

    @property
    def is_ours(self) -> bool:
        """Whether hfquant made the repo's content: it has a report, or an hfquant manifest."""
        if REPORT_FILE in self.files:
            return True
        manifest = self.json("config.json").get("quantization_config")
        return isinstance(manifest, dict) and manifest.get("quant_method") == "hfquant"

    def fetch(self, name: str) -> Path:
        commit = self.info.sha if self.info else None
        return Path(str(retrying(lambda: self.api.hf_hub_download(self.repo, name, revision=commit))))

    def json(self, name: str) -> dict[str, Any]:
        """Returns the file's JSON object, or an empty one if the file is absent or damaged."""
        if name not in self.files:
            return {}
        path = self.fetch(name)
        try:
            return read_json(path)
        except InputError:
            return {}

    def holds(self, name: str, hashes: Hashes) -> bool:
        file = self.files.get(name)
        return file is not None and (file.lfs.sha256 == hashes.sha256 if file.lfs else file.blob_id == hashes.git_blob)

    def sha256(self, name: str) -> str:
        """Returns the file's SHA-256. The Hub lists that only for large files, so a small one is downloaded."""
        large = self.files[name].lfs
        return str(large.sha256) if large else Hashes.of(self.fetch(name)).sha256
