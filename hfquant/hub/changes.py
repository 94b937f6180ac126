"""What a push writes and deletes, such that nothing which a person changed on the Hub is lost.

The report on the Hub records the hash of each file as hfquant wrote it. A file there that differs is a person's work.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hfquant.checkpoint.manifest import Provenance
from hfquant.checkpoint.reader import read_json
from hfquant.common.progress import log
from hfquant.common.text_files import read_text
from hfquant.errors import InputError, some
from hfquant.hub.remote import Remote
from hfquant.hub.upload import Upload
from hfquant.report.card import CARD_FILE
from hfquant.report.card_edits import check_card, merge_card
from hfquant.report.inherit import MAX_CARD_BYTES
from hfquant.report.results import REPORT_FILE, Report

WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
BY_HAND = "pushed_by_hand"  # in the Hub's report: the hashes of files that a person edited in, or added to, the folder


@dataclass(frozen=True)
class Changes:
    uploads: dict[str, Upload]
    deletions: list[str]
    card: str

    def are_in(self, remote: Remote) -> bool:
        written = all(remote.holds(name, upload.hashes) for name, upload in self.uploads.items())
        return written and not remote.files.keys() & self.deletions


def check_edits(remote: Remote, source: Provenance, overwrite: bool) -> None:
    """Raises, before a conversion, for the edits on the Hub that its push could not keep."""
    recorded = _hashes(remote, "files")
    if CARD_FILE in remote.files:
        with _about_the_hubs_card(remote):
            check_card(read_text(remote.fetch(CARD_FILE), MAX_CARD_BYTES), recorded.get(CARD_FILE))
    if overwrite or not recorded:
        return
    replaced = [name for name in remote.files if _is_weights(name) and (name in recorded or WEIGHTS.fullmatch(name))]
    earlier = remote.report.get("source")
    if "config.json" in remote.files and isinstance(earlier, dict) and earlier.get("commit") != source.commit:
        replaced.append("config.json")  # it names the source's commit
    if edited := [name for name in replaced if remote.sha256(name) != recorded.get(name)]:
        raise _would_be_lost(remote, edited)


def plan_changes(remote: Remote, uploads: dict[str, Upload], card: str, report: Report, overwrite: bool) -> Changes:
    recorded, pushed_by_hand = _hashes(remote, "files"), _hashes(remote, BY_HAND)
    model_files = {name: upload for name, upload in uploads.items() if name not in (CARD_FILE, REPORT_FILE)}
    by_hand = {
        name: upload.hashes.sha256
        for name, upload in model_files.items()
        if report.files and upload.hashes.sha256 != report.files.get(name)
    }
    stale = [
        name
        for name in remote.files
        if name not in (*uploads, CARD_FILE) and (name in (*recorded, REPORT_FILE) or WEIGHTS.fullmatch(name))
    ]

    def is_a_persons(name: str) -> bool:
        """A file pushed from a person's folder may be replaced by that person's next version, but not by hfquant's."""
        replaceable = recorded.get(name), pushed_by_hand.get(name) if name in by_hand else None
        return bool(recorded) and not overwrite and remote.sha256(name) not in replaceable

    replaced = [
        name for name, new in model_files.items() if name in remote.files and not remote.holds(name, new.hashes)
    ]
    edited = [name for name in (*replaced, *stale) if name != REPORT_FILE and is_a_persons(name)]
    # An edit still applies if the file under it is the same. Other weights would make the card's figures false.
    kept = [
        name
        for name in edited
        if name in uploads and uploads[name].hashes.sha256 == recorded.get(name) and not _is_weights(name)
    ]
    if lost := [name for name in edited if name not in kept]:
        raise _would_be_lost(remote, lost)
    if kept:
        log.warning("Keeping the Hub's edited %s, which was not measured. --overwrite-repo replaces it.", some(kept))
    if removed := [name for name in stale if name.endswith(".gguf")]:
        log.warning("The push removes %s. To keep several types in a repo, convert them together.", some(removed))

    written = {name: upload for name, upload in uploads.items() if name not in kept}
    if by_hand and isinstance(path := uploads[REPORT_FILE].content, Path):
        written[REPORT_FILE] = Upload(json.dumps(read_json(path) | {BY_HAND: by_hand}, indent=2).encode())
    written[CARD_FILE] = Upload(card.encode())
    if CARD_FILE in remote.files and not remote.holds(CARD_FILE, written[CARD_FILE].hashes):
        path = remote.fetch(CARD_FILE)
        with _about_the_hubs_card(remote):
            existing = read_text(path, MAX_CARD_BYTES)
            card = merge_card(existing, card, recorded.get(CARD_FILE))
        written[CARD_FILE] = Upload(path if _lines(card) == _lines(existing) else card.encode())
    return Changes(written, stale, card)


def _lines(card: str) -> list[str]:
    """Merging evens out blank lines and line ends, which alone is not worth a commit."""
    return [line.rstrip() for line in card.splitlines() if line.strip()]


def _hashes(remote: Remote, key: str) -> dict[str, str]:
    found = remote.report.get(key)
    return found if isinstance(found, dict) else {}


def _is_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".safetensors.index.json", ".gguf", ".onnx", ".onnx_data"))


def _would_be_lost(remote: Remote, names: list[str]) -> InputError:
    return InputError(
        f"Someone changed or added {some(names)} in {remote.repo}, and this push would undo that. Make the same change "
        "in the folder and push it, or push to another repo, or pass --overwrite-repo."
    )


@contextmanager
def _about_the_hubs_card(remote: Remote) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(
            f"The card of {remote.repo} on the Hub cannot be kept, so nothing was pushed. {error}"
        ) from None
