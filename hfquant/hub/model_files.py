"""A model's files, in a folder or in a Hub repo at one commit, fetched only when they are asked for."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import NoReturn

from huggingface_hub import HfApi, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils import validate_repo_id

from hfquant.checkpoint.manifest import Provenance
from hfquant.checkpoint.reader import DTYPES, WEIGHT_FILES, Stored, shard_names, stays_inside
from hfquant.common.atomic import require_space
from hfquant.common.progress import log
from hfquant.errors import InputError, some
from hfquant.hub.network import explained, is_unreachable, retrying, status_of

FOLDER_DEPTH = 3
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
OTHER_FORMATS = {
    ".gguf": "GGUF",
    ".onnx": "ONNX",
    ".h5": "TensorFlow",
    ".msgpack": "Flax",
    ".tflite": "TensorFlow Lite",
}


@dataclass
class ModelFiles:
    """A model's files in a local folder. `HubFiles` has the same interface, and downloads them on demand."""

    name: str
    provenance: Provenance
    listing: dict[str, int | None]  # each file's name, and its size where that is known
    folder: Path
    base: Provenance | None = field(default=None, kw_only=True)  # of the model that an adapter was merged into
    caveats: list[str] = field(default_factory=list, kw_only=True)  # for the card, on how the files were made

    def fetch(self, names: Iterable[str]) -> list[Path]:
        """Returns the local paths of these files, after downloading any that need it."""
        return [self.folder / name for name in names]

    def has_fetched(self, names: Iterable[str]) -> bool:
        return all((self.folder / name).is_file() for name in names)

    def headers(self) -> dict[str, Stored] | None:
        """The tensors' shapes and dtypes, if they can be read without downloading the weights."""
        return None

    def weight_names(self, subfolder: str = "") -> list[str]:
        prefix = f"{subfolder}/" if subfolder else ""
        for name in WEIGHT_FILES:
            if prefix + name in self.listing:
                return [prefix + name]
            if (index := f"{prefix}{name}.index.json") in self.listing:
                return [prefix + shard for shard in shard_names(self.fetch([index])[0])]
        return []

    def require_model(self) -> None:
        if "model_index.json" in self.listing or self._is_diffusers_component():
            raise InputError(
                f"{self.name} is a diffusers model, which hfquant does not support. It converts transformers models."
            )
        others = sorted(kind for suffix, kind in OTHER_FORMATS.items() if any(n.endswith(suffix) for n in self.listing))
        if others and not self.weight_names():
            raise InputError(
                f"{self.name} holds only {some(others)} weights. Use the PyTorch model that they came from."
            )
        if "config.json" not in self.listing:
            inner = [name.removesuffix("/config.json") for name in self.listing if name.endswith("/config.json")]
            advice = f" There is one in {some(inner)}: give that folder." if inner else ""
            raise InputError(f"{self.name} has no config.json, so it is not a transformers model.{advice}")
        if not self.weight_names():
            raise InputError(f"{self.name} has no weights: neither {' nor '.join(WEIGHT_FILES)}, whole or in shards.")
        if "adapter_config.json" in self.listing and any(name in self.listing for name in ADAPTER_WEIGHTS):
            raise InputError(
                f"{self.name} holds both a model and an adapter, and nothing says whether the adapter is merged "
                "already. Give a folder without the adapter_ files if it is, or with only those if it is not."
            )

    def _is_diffusers_component(self) -> bool:
        return not self.weight_names() and any(name.startswith("diffusion_pytorch_model") for name in self.listing)


@dataclass
class HubFiles(ModelFiles):
    """A Hub repo's files at one commit. `folder` is that commit's snapshot in the Hugging Face cache."""

    token: str | None = None

    def fetch(self, names: Iterable[str]) -> list[Path]:
        names, repo = list(names), str(self.provenance.id)
        absent = [name for name in names if not (self.folder / name).is_file()]
        require_space(self.folder, sum(self.listing.get(name) or 0 for name in absent), "the download")
        for name in absent:
            if name not in self.listing:
                raise InputError(f"{repo} lacks {name}, which its index names.")
            with explained(repo):
                retrying(lambda: hf_hub_download(repo, name, revision=self.provenance.commit, token=self.token), 3)  # noqa: B023
        return super().fetch(names)

    def headers(self) -> dict[str, Stored] | None:
        if not all(name.endswith(".safetensors") for name in self.weight_names()):
            return None
        with explained(str(self.provenance.id)):
            api = HfApi(token=self.token)
            found = retrying(
                lambda: api.get_safetensors_metadata(str(self.provenance.id), revision=self.provenance.commit), 3
            )
        tensors = {name: info for file in found.files_metadata.values() for name, info in file.tensors.items()}
        if unknown := {info.dtype for info in tensors.values()} - DTYPES.keys():
            raise InputError(f"{self.name} holds tensors of the unsupported type {some(unknown)}.")
        return {name: Stored(tuple(info.shape), DTYPES[info.dtype], not_fetched) for name, info in tensors.items()}


def not_fetched(rows: slice) -> NoReturn:
    raise RuntimeError("only the header of this tensor was fetched")


def locate(source: str | PathLike[str], revision: str | None = None) -> ModelFiles:
    """Lists the files of a folder or a Hub repo, and downloads none. If the Hub is unreachable, uses the cache."""
    path = Path(source).expanduser()
    if path.is_dir():
        if revision:
            raise InputError(f"{source} is a folder, which has no revisions. Leave --revision out.")
        return ModelFiles(path.resolve().name, Provenance(), _list_folder(path), path.resolve())
    if path.exists():
        raise InputError(f"{source} is a file. Give the folder that holds the model.")
    repo = str(source).removeprefix(f"{constants.ENDPOINT}/").removeprefix("https://huggingface.co/").rstrip("/")
    token = os.environ.get("HFQUANT_SOURCE_TOKEN", "").strip() or None
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")
    with explained(repo, revision):
        validate_repo_id(repo)
        try:
            info = retrying(lambda: HfApi(token=token).model_info(repo, revision=revision, files_metadata=True), 3)
        except Exception as error:
            folder = _cached_snapshot(repo, revision, snapshots)
            if status_of(error) or not is_unreachable(error) or folder is None:
                raise
            log.warning("The Hub is out of reach, so the cached copy is used. It counts as private when pushed.")
            provenance = Provenance(id=repo, commit=folder.name, private=True)
            return ModelFiles(repo.rpartition("/")[2], provenance, _list_folder(folder), folder)
    if "/" not in repo and info.id and info.id != repo:  # an old short name, such as gpt2
        return locate(info.id, revision)
    listing = {file.rfilename: file.size for file in info.siblings or () if stays_inside(file.rfilename)}
    provenance = Provenance(id=repo, commit=info.sha, private=bool(info.private), gated=bool(info.gated))
    return HubFiles(repo.rpartition("/")[2], provenance, listing, snapshots / str(info.sha), token)


def _cached_snapshot(repo: str, revision: str | None, snapshots: Path) -> Path | None:
    """The cached snapshot of `revision`, if there is one.

    hfquant downloads by commit, which records no branch in the cache. So if no revision is asked for and the cache does
    not know `main`, the newest snapshot is used.
    """
    if isinstance(config := try_to_load_from_cache(repo, "config.json", revision=revision), str):
        return Path(config).parent
    fetched = [] if revision else [config.parent for config in snapshots.glob("*/config.json")]
    return max(fetched, key=lambda folder: folder.stat().st_mtime, default=None)


def _list_folder(folder: Path) -> dict[str, int | None]:
    listing: dict[str, int | None] = {}
    for parent, folders, names in os.walk(folder):
        inside = Path(parent).relative_to(folder)
        folders[:] = [name for name in folders if not name.startswith(".") and len(inside.parts) + 1 < FOLDER_DEPTH]
        listing |= {(inside / name).as_posix(): None for name in sorted(names) if not name.startswith(".")}
    return listing
