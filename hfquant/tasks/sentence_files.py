"""Finds the sentence-transformers files of a model that was loaded by its Hub id, which transformers does not fetch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from hfquant.checkpoint.reader import WEIGHT_FILES, sentence_modules
from hfquant.errors import InputError

SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")
WITHOUT_WEIGHTS = ("Pooling", "Normalize", "Dropout")


def fetch_sentence_files(repo: str, hub_arguments: Mapping[str, Any]) -> Path | None:
    """The cached folder that now holds the repo's modules, or None if it lists none."""

    def fetch(name: str) -> Path | None:
        try:
            found = cached_file(repo, name, **hub_arguments)
        except (OSError, ValueError):  # no such file, or `repo` is not an id
            return None
        return Path(found) if found else None

    if (listing := fetch("modules.json")) is None:
        return None
    for name in SETTINGS:
        fetch(name)
    for kind, path in sentence_modules(listing.parent):
        if kind == "Transformer":
            continue
        if not fetch(f"{path}/config.json") and kind == "Pooling":
            raise InputError(f"{path}/config.json says how {repo} pools its tokens, and it cannot be fetched.")
        for name in () if kind in WITHOUT_WEIGHTS else WEIGHT_FILES:
            if fetch(f"{path}/{name}"):
                break
    return listing.parent
