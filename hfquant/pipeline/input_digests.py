"""Identifies what a conversion depends on besides its source and recipe, so that `sync` can tell when it changes."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from huggingface_hub import HfApi

from hfquant.data import DATASET_ID, Reader
from hfquant.data.files import remote
from hfquant.data.files.folders import visible_files
from hfquant.data.tables import MAX_BYTES
from hfquant.errors import HfquantError, InputError
from hfquant.hub.adapters import base_of, is_adapter
from hfquant.hub.model_files import ModelFiles
from hfquant.hub.network import retrying, status_of
from hfquant.pipeline.convert import Conversion
from hfquant.report.results import digests
from hfquant.workbench.source_model import SourceModel

MEDIA_PROCESSORS = ("preprocessor_config.json", "processor_config.json")


class InputDigests:
    """Makes `Report.inputs`. One instance serves a whole `sync`, so data that many models share is read once."""

    def __init__(self) -> None:
        self._known: dict[str, str] = {}
        self._downloads: dict[str, Path] = {}  # by URL

    def of(self, conversion: Conversion, files: ModelFiles) -> dict[str, str]:
        """Returns the conversion's settings, with the digests of its data and files. No value is a path or a URL."""
        data, base = conversion.data, base_of(files) if is_adapter(files) else None
        inputs = conversion.settings(files)
        inputs |= {key: _file_digest(key, name) for key, name in conversion.recipe.input_files.items()}
        reads_media = any(name in model.listing for model in (files, base) if model for name in MEDIA_PROCESSORS)
        for key, given in (("calibration", data.calibration), ("eval_data", data.evaluation)):
            if given is None:
                continue
            if (name := str(given)) not in self._known:
                if _is_url(name):
                    self._downloads[name] = remote.download(name)
                self._known[name] = _data_digest(str(self._downloads.get(name, name)))
            media = _listed_media(name, conversion, base or files) if reads_media else []
            inputs[key] = _combined([self._known[name], *media])
        return inputs

    def with_downloads(self, conversion: Conversion) -> Conversion:
        """The conversion, set to read the copy of each URL that `of` hashed, so that its digests are of its data."""
        data = conversion.data
        first, second = (self._downloads.get(str(given), given) for given in (data.calibration, data.evaluation))
        return replace(conversion, data=replace(data, calibration=first, evaluation=second))


def _file_digest(key: str, name: str) -> str:
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"{key} {path} is not a file.")
    return digests(path.parent, [path.name])[path.name]


def _data_digest(name: str) -> str:
    """Returns the SHA-256 of a file's or a folder's names and bytes, or of a Hub dataset's id and commit."""
    path = Path(name).expanduser()
    if path.is_dir():
        inside = (file.relative_to(path).as_posix() for file in visible_files(path))
        return _combined([path.resolve().name, *digests(path, inside).items()])
    if path.exists():
        if path.stat().st_size > MAX_BYTES and path.suffix.lower() != ".parquet":  # refused before it is hashed
            raise InputError(f"{path.name} is over the limit of {MAX_BYTES:,} bytes. Use a part of it.")
        return _combined(digests(path.parent, [path.name]).items())
    if DATASET_ID.fullmatch(name) and not path.parent.is_dir():
        return _combined([name, _dataset_commit(re.split("[:@]", name)[0])])
    raise InputError(f"{name} does not exist. Give a file, a folder, an https URL or a Hub dataset's id.")


def _dataset_commit(repo: str) -> str | None:
    try:
        return retrying(lambda: HfApi().dataset_info(repo), 3).sha
    except HfquantError:
        raise
    except Exception as error:
        if status_of(error) in (401, 403, 404):
            raise InputError(f"{repo} is no file or folder, and the Hub shows no such dataset to this login.") from None
        raise HfquantError(f"Cannot tell whether the dataset {repo} has changed: {error}") from None


def _listed_media(name: str, conversion: Conversion, files: ModelFiles) -> list[str]:
    """The digests of the images or recordings whose paths a table holds, since they can change while it does not."""
    if _is_url(name) or not Path(name).expanduser().is_file():
        return []
    data, task = conversion.data, SourceModel(files, conversion.trust_remote_code).task
    samples = task.read(Reader(task.inputs.modality, data.column, data.label_column, data.encoding), name)
    return [sample.digest().hex() for sample in samples.items if isinstance(sample.value, Path)]


def _is_url(name: str) -> bool:
    return bool(re.match(r"[a-z]+://", name))


def _combined(parts: Iterable[object]) -> str:
    return hashlib.sha256(json.dumps(list(parts)).encode()).hexdigest()
