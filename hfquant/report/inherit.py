"""What a card takes from elsewhere: the source's metadata, and where hfquant was installed from."""

import ipaddress
import json
import os
import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import webencodings
import yaml

from hfquant.common.text import printable

LICENCE_KEYS = ("license", "license_name", "license_link")
INHERITED = (*LICENCE_KEYS, "language", "pipeline_tag", "library_name", "datasets", "tags")
OTHER_RUNTIMES = {"onnx", "openvino", "gguf", "coreml", "tf", "jax", "rust", "transformers.js", "peft", "lora"}
MAX_CARD_BYTES = 20_000_000
UNREAD = ""  # the `license` of a source whose licence could not be read. A push is refused until it is filled in
LICENCE_WORD = r"(?i:licen[cs]es?)"

Metadata = dict[str, str | list[str]]


def source_metadata(*cards: Path) -> Metadata:
    """The licence, languages and tags in the source's cards. Their evaluation results do not carry over.

    An adapter's card comes after its base's, and overrules it. A licence is never made up of keys from both.
    """
    found: Metadata = {}
    for own in map(_card_metadata, cards):
        overruled = LICENCE_KEYS if licence_in(own) else ()
        found = {key: value for key, value in found.items() if key not in overruled} | own
    return found


def licence_in(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key: metadata[key] for key in LICENCE_KEYS if key in metadata}


def _card_metadata(card: Path) -> Metadata:
    """Returns the `INHERITED` keys of one card. Its `license` is `UNREAD` if it names one that cannot be read.

    huggingface_hub's `metadata_load` would read the language `no` as False, and refuse a whole card for one flaw.
    """
    if not card.is_file():
        return {}
    with card.open("rb") as file:  # only the metadata is used, so a byte of the body that does not decode is harmless
        text = re.sub(r"\r+\n?", "\n", webencodings.decode(file.read(MAX_CARD_BYTES), "utf-8", errors="replace")[0])
    front = re.match(r"\s*---[ \t]*\n(.*?\n)??(?:---|\.\.\.)", text, re.DOTALL)
    if not front:  # the lines may be there all the same: under a comment, unclosed, or in UTF-16 with no mark
        return {"license": UNREAD} if re.search(r"(?m)^\W*license *:", text.replace("\0", "")) else {}
    entries, flawed = _entries(front[1] or "")
    found: Metadata = {}
    is_unread = bool(re.search(rf"{LICENCE_WORD}(_name|_link)?\W*(:|$)|(?m:^\W*{LICENCE_WORD})", flawed))
    for name, given in entries:
        key = re.sub(f"^{LICENCE_WORD}", "license", name)
        if key not in INHERITED or given in ("", "null", "~", []):
            continue
        items = given if isinstance(given, list) else [given]
        words = [_line(item) for item in items if isinstance(item, str) and item and "\ufffd" not in item]
        if key == "license":
            words = [word.lower() for word in words]  # a local card may say MIT, and the Hub's ids are in lower case
        elif key == "tags":
            words = [word for word in words if word not in OTHER_RUNTIMES and ":" not in word]
        value = words if isinstance(given, list) else "".join(words)
        is_unread |= key in LICENCE_KEYS and (len(words) < len(items) or found.get(key, value) != value)
        found |= {key: value} if value else {}
    return found | ({"license": UNREAD} if is_unread else {})


def _entries(front_matter: str) -> tuple[list[tuple[str, Any]], str]:
    """The top-level keys with their values, and the text of the entries that are not valid YAML.

    A flaw in one entry, such as a colon in a title, does not hide the others.
    """
    if (whole := _mapping(front_matter)) is not None:
        return whole, ""
    pieces = [(piece, _mapping(piece)) for piece in re.split(r"(?m)^(?=[^\s#-])", front_matter)]
    flawed = "".join(piece for piece, entries in pieces if entries is None)
    return [entry for _, entries in pieces for entry in entries or ()], flawed


def _mapping(text: str) -> list[tuple[str, Any]] | None:
    """The pairs of a YAML mapping, with any repeated keys, or None if `text` is not one."""
    try:
        loader = yaml.BaseLoader(text)  # all strings: the language `no` is not False
        node = loader.get_single_node()
        pairs = loader.construct_pairs(node, deep=True) if node else []
    except (yaml.YAMLError, RecursionError):
        return None
    return [(key, value) for key, value in pairs if isinstance(key, str)]


def _line(text: str) -> str:
    return " ".join(printable(text).split())


def install_line(given: str | None) -> str | None:
    """The card's install command: `given`, else HFQUANT_INSTALL, else the URL that pip installed from, if public."""
    if line := given or os.environ.get("HFQUANT_INSTALL"):
        return _line(line)
    try:
        record = json.loads(metadata.distribution("hfquant").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        return None
    url, vcs = record.get("url", ""), record.get("vcs_info")
    if not is_public(url):
        return None
    target = f"{vcs['vcs']}+{url}@{vcs['commit_id']}" if vcs else url
    return f'pip install "hfquant @ {target}"'


def is_public(url: str) -> bool:
    address = urlsplit(url)
    host = address.hostname or ""
    if address.scheme != "https" or address.username or address.query or "." not in host:
        return False
    try:
        return ipaddress.ip_address(host).is_global
    except ValueError:
        return not host.endswith((".local", ".internal", ".lan", ".corp", ".localhost", ".test"))
