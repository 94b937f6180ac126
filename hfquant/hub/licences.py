"""Finds a source's licence in its card and its files, and checks that a card to be pushed names that licence."""

import filecmp
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from posixpath import normpath
from typing import Any
from urllib.parse import unquote

from hfquant.errors import InputError, some
from hfquant.hub.model_files import ModelFiles
from hfquant.report.inherit import UNREAD, licence_in, source_metadata

BASE = "BASE_"  # before the name of a base model's card or licence, in the folder of a merged adapter
DOCUMENT = r"txt|md|rst|pdf|html?|docx?|rtf"
LICENCE_FILE = re.compile(
    rf"""
    licen[cs]es/[^/]+\.({DOCUMENT})
    | ([^/]*[-_.\ ])? (licen[cs]es?|copying|notices?|use_policy|eula) ([-_\ ][\w\ -]*)?
      (\.({DOCUMENT}|\d+(-[\w-]+)?|apache[\w-]*|mit|bsd|lesser|code|model|weights))*
    """,
    re.VERBOSE | re.IGNORECASE,
)


def cards_of(files: ModelFiles) -> list[Path]:
    """The model's card, in any letter case. For a merged adapter, its base's card comes first."""
    spellings = {name.upper(): name for name in sorted(files.listing, reverse=True)}
    return files.fetch(spellings[name] for name in (f"{BASE}README.MD", "README.MD") if name in spellings)


def licence_files(files: ModelFiles) -> list[str]:
    """The files that are named as licences are, and any other document that the card's `license_link` leads to."""
    links = {normpath(unquote(str(source_metadata(card).get("license_link")))) for card in cards_of(files)}
    linked = {link for link in links if re.fullmatch(rf"(?i)(?!readme\.md$)([^.]+|.+\.({DOCUMENT}))", link)}
    return [name for name in files.listing if name in linked or LICENCE_FILE.fullmatch(name)]


def copy_licences(files: ModelFiles, output: Path) -> None:
    """Copies the licence files. A different file of the same name in `output` is a base model's, and is renamed."""
    names = licence_files(files)
    for name, path in zip(names, files.fetch(names), strict=True):
        (copy := output / name).parent.mkdir(parents=True, exist_ok=True)
        if copy.is_file() and not filecmp.cmp(path, copy, shallow=False):
            copy.replace(copy.with_name(BASE + copy.name))
        shutil.copyfile(path, copy)


def base_licence_caveats(cards: list[Path]) -> list[str]:
    """A sentence for the card of a merged adapter, if its base has another licence than the one that the card shows."""
    base = licence_in(source_metadata(*cards[:-1]))
    if not base or base == licence_in(source_metadata(*cards)):
        return []
    words = [word for value in base.values() for word in (value if isinstance(value, list) else [value]) if word]
    return [
        f"It holds the weights of the adapter's base model, whose licence also applies: {some(words) or 'see there'}."
    ]


def missing_licence(card: Mapping[str, Any], inherited: Mapping[str, Any]) -> list[str]:
    """The keys of the source's licence that a card's metadata lacks. A person may name another licence in its place."""
    wanted = licence_in(inherited)
    if card.get("license") and card["license"] != wanted.get("license"):
        return []
    return [key for key in wanted if not card.get(key)]


def require_licence(card: Mapping[str, Any], inherited: Mapping[str, Any], remedy: str) -> None:
    """Raises if the metadata `card` would publish a model without the licence in `inherited`, which is its source's."""
    if not (missing := missing_licence(card, inherited)):
        return
    if inherited.get("license") == UNREAD:
        cause = "The source's README.md names a licence, but not as one valid `license:` line of its YAML metadata"
    else:
        cause = f"The card lacks the source's {some(f'`{key}: {inherited[key]}`' for key in missing)}"
    raise InputError(f"{cause}. A model is not pushed without its source's licence. {remedy}")
