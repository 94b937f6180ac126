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
from hfquant.hub.licences import LICENCE_FILE, missing_licence
from hfquant.hub.publication import Publication
from hfquant.hub.remote import Remote
from hfquant.hub.upload import Upload
from hfquant.report.card import CARD_FILE
from hfquant.report.card_edits import card_metadata, check_card, merge_card
from hfquant.report.inherit import LICENCE_KEYS, MAX_CARD_BYTES, licence_in
from hfquant.report.results import RECIPE_FILE, REPORT_FILE, Report, files_of

WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
BY_HAND = "pushed_by_hand"  # in the Hub's report: the hashes of files that a person edited in, or added to, the folder


@dataclass(frozen=True)
class Changes:
    uploads: dict[str, Upload]
    deletions: list[str]
    card: str

    def are_in(self, remote: Remote) -> bool:
        """Whether the repo already has every upload, and none of the files to delete."""
        written = all(remote.holds(name, upload) for name, upload in self.uploads.items())
        return written and not remote.files.keys() & self.deletions


def check_edits(remote: Remote, source: Provenance, overwrite: bool) -> None:
    """Raises, before a conversion, for the edits on the Hub that its push could not keep."""
    recorded = remote.recorded()
    if CARD_FILE in remote.files:
        with _about_the_hubs_card(remote):
            check_card(read_text(remote.fetch(CARD_FILE), MAX_CARD_BYTES))
    if overwrite or not recorded:
        return
    replaced = own_weights(remote)
    earlier = remote.report.get("source")
    if "config.json" in remote.files and isinstance(earlier, dict) and earlier.get("commit") != source.commit:
        replaced.append("config.json")  # it names the source's commit
    if edited := [name for name in replaced if remote.sha256(name) != recorded.get(name)]:
        raise _would_be_lost(remote, edited)


def check_names(remote: Remote, planned: Report) -> None:
    """Raises, before a conversion, if a file that hfquant did not make has the name of a planned one."""
    foreign = remote.files.keys() - remote.recorded().keys()
    if taken := [variant.file for variant in planned.variants if variant.file in foreign]:
        raise _would_be_lost(remote, taken)


def own_weights(remote: Remote) -> list[str]:
    """The weight files of the repo's earlier result."""
    recorded = remote.recorded()
    return [name for name in remote.files if WEIGHTS.fullmatch(name) or (name in recorded and remote.is_weights(name))]


def lost_weights(remote: Remote, changes: Changes, report: Report) -> list[str]:
    """The repo's weight files whose bytes the changes would not leave there. `report` is the new result's."""
    written = {upload.sha256 for upload in changes.uploads.values()}
    touched = (name for name in (*changes.uploads, *changes.deletions) if name in remote.files)
    weights = (name for name in touched if remote.is_weights(name) or report.is_weights(name))
    return [name for name in weights if remote.sha256(name) not in written]


def plan_changes(remote: Remote, publication: Publication, overwrite: bool) -> Changes:
    """Works out what a push uploads and deletes. Without `overwrite`, raises if a person's edit would be lost."""
    uploads, report = publication.uploads, publication.report
    recorded, pushed_by_hand = remote.recorded(), remote.recorded(BY_HAND)
    model_files = {name: upload for name, upload in uploads.items() if name not in (CARD_FILE, REPORT_FILE)}
    by_hand = {
        name: upload.sha256
        for name, upload in model_files.items()
        if report.files and upload.sha256 != report.files.get(name)
    }
    staying = {*uploads, CARD_FILE, *files_of(report.variants)}
    stale = [
        name
        for name in remote.files
        if name not in staying and (name in (*recorded, REPORT_FILE) or WEIGHTS.fullmatch(name))
    ]

    def is_a_persons(name: str) -> bool:
        """Whether the Hub's file is a person's work, and this push is not that person's next version of it."""
        replaceable = recorded.get(name), pushed_by_hand.get(name) if name in by_hand else None
        return bool(recorded) and not overwrite and remote.sha256(name) not in replaceable

    replaced = [name for name, new in model_files.items() if name in remote.files and not remote.holds(name, new)]
    edited = [name for name in (*replaced, *stale) if name != REPORT_FILE and is_a_persons(name)]
    # An edit still applies if the file under it is the same. Other weights would make the card's figures false.
    kept = [
        name
        for name in edited
        if name in uploads and uploads[name].sha256 == recorded.get(name) and not remote.is_weights(name)
    ]
    if lost := [name for name in edited if name not in kept]:
        raise _would_be_lost(remote, lost)
    if kept:
        log.warning("Keeping the Hub's edited %s, which was not measured. --overwrite-repo replaces it.", some(kept))

    written = {name: upload for name, upload in uploads.items() if name not in kept}
    if by_hand and isinstance(path := uploads[REPORT_FILE].content, Path):
        written[REPORT_FILE] = Upload(json.dumps(read_json(path) | {BY_HAND: by_hand}, indent=2).encode())
    in_folder = [name for name in by_hand if name in report.files]
    card, is_there = _card(remote, publication, in_folder)
    if kept and not is_there:  # the edits on the Hub alone are not worth a commit
        card, is_there = _card(remote, publication, [*in_folder, *kept])
    written[CARD_FILE] = Upload(remote.fetch(CARD_FILE) if is_there else card.encode())
    return Changes(written, stale, card)


def _card(remote: Remote, publication: Publication, edited: list[str]) -> tuple[str, bool]:
    """The card to push, with what people added to the Hub's, and whether the Hub's already says the same."""
    behaviour = [name for name in edited if name != RECIPE_FILE and not LICENCE_FILE.fullmatch(name)]
    card = publication.card(remote.repo, sorted(behaviour))
    if CARD_FILE not in remote.files or remote.holds(CARD_FILE, Upload(card.encode())):
        return card, CARD_FILE in remote.files
    with _about_the_hubs_card(remote):
        existing = read_text(remote.fetch(CARD_FILE), MAX_CARD_BYTES)
        renewed = () if _keeps_its_licence(remote, existing, card, publication.report) else LICENCE_KEYS
        card = merge_card(existing, card, renewed)
    return card, _lines(card) == _lines(existing)


def _keeps_its_licence(remote: Remote, existing: str, fresh: str, report: Report) -> bool:
    """Whether the licence on the Hub's card stays: it must be complete, and chosen for this source and its licence."""
    if not (wanted := licence_in(card_metadata(fresh))):
        return True
    earlier = remote.earlier
    if earlier is None or earlier.source.id != report.source.id or missing_licence(card_metadata(existing), wanted):
        return False
    return licence_in(earlier.metadata) == licence_in(report.metadata)


def _lines(card: str) -> list[str]:
    """Returns the lines that are not blank. A merge evens out white space, which alone is not worth a commit."""
    return [line.rstrip() for line in card.splitlines() if line.strip()]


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
