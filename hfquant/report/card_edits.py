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
SIGNATURE = "quantized by hfquant. The source's licence"  # words that every generated card has


@dataclass(frozen=True)
class Card:
    """A README.md in its parts: the metadata, hfquant's generated block, and a person's text above and below it."""

    front: FrontMatter
    above: str = ""
    block: str = ""
    below: str = ""
    digest: str | None = None  # the block's hash as it was generated; None in a card that a person wrote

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
    """Returns a card whose YAML `metadata` and whose `text` are both marked as generated."""
    return str(Card(FrontMatter(metadata.rstrip("\n") + "\n").as_generated(), block=text, digest=_digest(text)))


def card_metadata(card: str) -> dict[Any, Any]:
    found = FRONT_MATTER.match(_plain(card))
    return FrontMatter(found[1] or "" if found else "").data


def merge_card(existing: str, fresh: str, renewed: Collection[str] = ()) -> str:
    """Returns the card `fresh`, with what a person added to `existing`. Additions to `fresh` itself are kept too.

    The metadata keys in `renewed` are taken from `fresh`, whatever a person did to them.
    Raises InputError if an edit cannot be told from generated text that has to be replaced.
    """
    existing, fresh = _plain(existing), _plain(fresh)
    if _lines(existing) in ([], _lines(fresh)):
        return fresh
    old, new = _parse(existing), _parse(fresh)
    stale, due = ({mark for mark, (key, _) in card.front.entries.items() if key in renewed} for card in (old, new))
    front = merge_front_matter(replace(old.front, generated=old.front.generated - due | stale), new.front)
    above, below = _union(old.above, new.above, new.below), _union(old.below, new.below, new.above)
    merged = replace(new, front=front, above=above, block=_merged_block(old, new), below=below)
    return fresh if merged == new else str(merged)


def check_card(existing: str) -> None:
    """Raises, before any work is done, if the card has an edit that a newly generated card could not keep."""
    card = _parse(_plain(existing))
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
        "Put your own words above the first line or below the second. Then delete what is between the two lines, "
        "and hfquant writes it again."
    )


def _parse(card: str) -> Card:
    found = FRONT_MATTER.match(card)
    metadata, body = (found[1] or "", card[found.end() :]) if found else ("", card)
    markers = list(MARKER.finditer(body))
    if not markers and SIGNATURE in body:
        raise InputError(
            "README.md has hfquant's text without the hfquant:begin and hfquant:end lines, so a person's words cannot "
            "be told from it. Delete the file, or just that text and hfquant's `model-index`: what you leave is kept."
        )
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
    """Returns the lines to compare texts by, without blank lines, trailing spaces or the repo's name in snippets."""
    return [line.rstrip() for line in _without_repo(_plain(text)).split("\n") if line.strip()]


def _without_repo(text: str) -> str:
    """Undoes `card.for_repo`."""
    text = re.sub(r'(?m)^model_id = "[\w./-]+"', 'model_id = "."', text)
    text = re.sub(r'(?m)^const modelId = "[\w./-]+"', 'const modelId = "./"', text)
    text = re.sub(r"(?m)^([\w -]+ (?:hf\.co/|-hf ))[\w./-]+:", r"\1OWNER/REPO:", text)
    return re.sub(r"(?m)^hfquant benchmark [\w./-]+", "hfquant benchmark .", text)


def _plain(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n")
