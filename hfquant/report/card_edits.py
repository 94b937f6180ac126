"""Keeps what people add to a card when it is generated again.

hfquant's text stands between two marker comments. Both hold the text's own hash, so nothing inside can close the
block, and an edit inside shows. The second also lists the front matter entries that hfquant generated.
"""

import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from typing import Any

from hfquant.errors import InputError
from hfquant.report.front_matter import FrontMatter, merge_front_matter

BEGIN = "<!-- hfquant:begin {digest} Generated. Write above or below this block, and your text is kept. -->"
END = "<!-- hfquant:end {digest} metadata:{entries} -->"
MARKER = re.compile(r"(?m)^[ \t]*<!-- hfquant:(begin|end) ([0-9a-f]{16}) (?:metadata:([0-9a-f,]*) )?.*?-->[ \t]*")
FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(?:\n|\Z)", re.DOTALL)
SIGNATURE = "quantized by hfquant. The source's licence"  # in every generated card, also in those without markers


@dataclass(frozen=True)
class Card:
    front: FrontMatter
    above: str = ""
    block: str = ""
    below: str = ""
    digest: str | None = None  # of the block as it was generated; None in a card without markers

    @property
    def block_is_edited(self) -> bool:
        return bool(self.block.strip()) and _digest(self.block) != self.digest

    def __str__(self) -> str:
        front, block = f"---\n{self.front.text}---" if self.front.text else "", self.block
        if self.digest:
            end = END.format(digest=self.digest, entries=",".join(sorted(self.front.generated)))
            block = "\n\n".join([BEGIN.format(digest=self.digest), block.strip("\n"), end])
        return "\n\n".join(part.strip("\n") for part in (front, self.above, block, self.below) if part.strip()) + "\n"


def mark_card(metadata: str, text: str) -> str:
    """A card of hfquant's own `metadata`, in YAML, and its own `text`, marked as such."""
    return str(Card(FrontMatter(metadata.rstrip("\n") + "\n").as_generated(), block=text, digest=_digest(text)))


def card_metadata(card: str) -> dict[Any, Any]:
    found = FRONT_MATTER.match(_plain(card))
    return FrontMatter(found[1] or "" if found else "").data


def merge_card(existing: str, fresh: str, recorded_digest: str | None, renewed: Collection[str] = ()) -> str:
    """`fresh`, with what a person added to `existing`. Additions that `fresh` has of its own are kept too.

    `recorded_digest` is the SHA-256 of README.md in the report beside `existing`. It tells whether a card without
    markers was edited. The metadata keys in `renewed` are taken from `fresh`, whatever a person did to them.
    Raises InputError if an edit cannot be told from generated text that has to be replaced.
    """
    existing, fresh = _plain(existing), _plain(fresh)
    if _lines(existing) in ([], _lines(fresh)):
        return fresh
    new = _parse(fresh)
    if not MARKER.search(existing) and SIGNATURE in existing and _contains(fresh, existing):
        return fresh
    if new.digest is None and _contains(existing, fresh) and not MARKER.search(existing):
        return existing  # the same unmarked card, with additions
    if new.digest is None and SIGNATURE in fresh:
        new = Card(new.front.as_generated(), block=new.below)
    old = _parse_existing(existing, recorded_digest)
    stale, due = ({mark for mark, (key, _) in card.front.entries.items() if key in renewed} for card in (old, new))
    front = merge_front_matter(replace(old.front, generated=old.front.generated - due | stale), new.front)
    above, below = _union(old.above, new.above, new.below), _union(old.below, new.below, new.above)
    merged = replace(new, front=front, above=above, block=_merged_block(old, new), below=below)
    return fresh if merged == new else str(merged)


def check_card(existing: str, recorded_digest: str | None) -> None:
    """Raises, before any work is done, what `merge_card` would raise for a card with other generated text."""
    card = _parse_existing(_plain(existing), recorded_digest)
    if card.block_is_edited:
        raise _edited_inside()
    merge_front_matter(card.front, FrontMatter())


def _merged_block(old: Card, new: Card) -> str:
    if not old.block_is_edited or (new.block_is_edited and _contains(new.block, old.block)):
        return new.block
    if new.digest == old.digest and (not new.block_is_edited or _contains(old.block, new.block)):
        return old.block  # the generated text is the same, so the edit still applies
    raise _edited_inside()


def _edited_inside() -> InputError:
    return InputError(
        "README.md was edited between its hfquant:begin and hfquant:end lines, where the text is generated again. "
        "Move the edit above or below them, and delete the rest of the text between them."
    )


def _parse(card: str) -> Card:
    found = FRONT_MATTER.match(card)
    metadata, body = (found[1] or "", card[found.end() :]) if found else ("", card)
    markers = list(MARKER.finditer(body))
    if not markers:
        return Card(FrontMatter(metadata), below=body)
    begins = {marker[2]: marker for marker in reversed(markers) if marker[1] == "begin"}
    pairs = [(begins[end[2]], end) for end in markers if end[1] == "end" and end[2] in begins]
    pairs = [(begin, end) for begin, end in pairs if begin.start() < end.start()]
    if pairs:
        begin, end = min(pairs, key=lambda pair: (pair[0].start(), pair[1].start()))
    if not pairs or any(other.start() > end.start() for _, other in pairs):
        raise InputError(
            "README.md must have one hfquant:begin line, and after it one hfquant:end line of the same number. "
            "Restore them, or delete them with the generated text."
        )
    front = FrontMatter(metadata, frozenset(re.findall(r"\w+", end[3] or "")))
    return Card(front, body[: begin.start()], body[begin.end() : end.start()], body[end.end() :], begin[2])


def _parse_existing(text: str, recorded_digest: str | None) -> Card:
    """Also splits a card without markers, which is either a person's own or hfquant's with text added at its end."""
    card = _parse(text)
    if card.digest is not None:
        return card
    as_written, with_crlf, lines = hashlib.sha256(), hashlib.sha256(), text.split("\n")
    for count, line in enumerate(_without_repo(text).split("\n"), 1):
        as_written.update(f"{line}\n".encode())
        with_crlf.update(f"{line}\r\n".encode())
        if recorded_digest in (as_written.hexdigest(), with_crlf.hexdigest()):
            return Card(card.front.as_generated(), below="\n".join(lines[count:]))
    if SIGNATURE in text:
        raise InputError(
            "README.md has no hfquant:begin line, and is not as hfquant wrote it, so edits cannot be told from the "
            "generated text. Delete that text and any `model-index` of hfquant's; what you leave is kept."
        )
    return card


def _union(existing: str, fresh: str, elsewhere: str) -> str:
    """The paragraphs of both texts, in order. `existing` is left out if it was only moved to `elsewhere`."""
    if _contains(fresh, existing) or _contains(elsewhere, existing):
        return fresh
    if _contains(existing, fresh):
        return existing
    old, new = _paragraphs(existing), _paragraphs(fresh)
    matcher = SequenceMatcher(None, [_digest(p) for p in old], [_digest(p) for p in new], autojunk=False)
    merged: list[str] = []
    for change, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        merged += old[old_start:old_end] + ([] if change == "equal" else new[new_start:new_end])
    return "\n\n".join(merged)


def _paragraphs(text: str) -> list[str]:
    """Splits at blank lines, except within a code fence."""
    found: list[str] = []
    for piece in text.strip("\n").split("\n\n"):
        if found and len(re.findall(r"(?m)^\s*(?:```|~~~)", found[-1])) % 2:
            found[-1] += f"\n\n{piece}"
        else:
            found.append(piece)
    return found


def _contains(whole: str, part: str) -> bool:
    """Whether `whole` is `part` with lines added."""
    remaining = iter(_lines(whole))
    return all(line in remaining for line in _lines(part))


def _digest(text: str) -> str:
    return hashlib.sha256("\n".join(_lines(text)).encode()).hexdigest()[:16]


def _lines(text: str) -> list[str]:
    """What counts when texts are compared: not blank lines, trailing spaces or the repo's name in a snippet."""
    return [line.rstrip() for line in _without_repo(_plain(text)).split("\n") if line.strip()]


def _without_repo(text: str) -> str:
    """Undoes `card.for_repo`."""
    text = re.sub(r'(?m)^model_id = "[\w./-]+"', 'model_id = "."', text)
    text = re.sub(r"(?m)^(ollama run hf\.co/|llama-\w+ -hf )[\w./-]+:", r"\1OWNER/REPO:", text)
    return re.sub(r"(?m)^hfquant benchmark [\w./-]+", "hfquant benchmark .", text)


def _plain(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n")
