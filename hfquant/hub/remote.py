"""A repo on the Hub as it stands at one commit."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelInfo, errors
from pydantic import ValidationError

from hfquant.checkpoint.reader import read_json
from hfquant.errors import InputError
from hfquant.hub.network import retrying
from hfquant.hub.upload import Upload
from hfquant.report.results import REPORT_FILE, Report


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

    def recorded(self, key: str = "files") -> dict[str, str]:
        """Returns the hashes that the repo's report lists under `key`, by file name."""
        return found if isinstance(found := self.report.get(key), dict) else {}

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return found if isinstance(found := self.json("config.json").get("quantization_config"), dict) else {}

    @cached_property
    def earlier(self) -> Report | None:
        """The repo's report, less any variant whose file was deleted, or else one made from its manifest."""
        with suppress(ValidationError):
            report = Report.model_validate(self.report)
            report.variants = [variant for variant in report.variants if variant.file in self.files]
            return report
        with suppress(ValidationError):
            return Report.unnamed(source=self.manifest.get("source"), recipe=self.manifest.get("recipe"))
        return None

    @property
    def is_ours(self) -> bool:
        """Whether hfquant made the repo's content: it has a report, or an hfquant manifest."""
        return REPORT_FILE in self.files or self.manifest.get("quant_method") == "hfquant"

    def is_weights(self, name: str) -> bool:
        """Whether a file holds the earlier result's weights. If its report is unreadable, any that it lists may."""
        is_listed = self.earlier.is_weights(name) if self.earlier else name in self.recorded()
        return is_listed or name.endswith((".safetensors", ".safetensors.index.json"))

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

    def holds(self, name: str, upload: Upload) -> bool:
        return name in self.files and upload.is_in(self.files[name])

    def sha256(self, name: str) -> str:
        """Returns the file's SHA-256. The Hub lists that only for large files, so a small one is downloaded."""
        large = self.files[name].lfs
        return str(large.sha256) if large else Upload(self.fetch(name)).sha256
