"""Finds which columns of a table are the input and the label."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hfquant.errors import InputError, some, suggest

TEXT_NAMES = ("text", "texta", "sentence", "content", "document", "article", "review", "messages", "prompt", "input")
MEDIA_NAMES = ("image", "img", "audio", "filename", "file", "path")
PAIR_NAMES = (
    ("sentence1", "sentence2"),
    ("texta", "textb"),
    ("text1", "text2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("query", "passage"),
    ("query", "document"),
    ("question", "context"),
)
CHAT_NAMES = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog")
PROMPT_NAMES = ("instruction", "prompt", "question", "problem", "query", "user", "human", "input", "inputs")
ANSWER_NAMES = (
    *("output", "response", "completion", "solution", "answer", "assistant", "chosen", "outputs", "targets"),
    *("completions", "preferredoutput", "chosenmessages"),
)
LABEL_NAMES = ("label", "labels", "score", "similarity", "class", "target", "sentiment")
TRANSCRIPT_NAMES = ("transcript", "transcription", "text", "sentence")
WORD_NAMES = ("tokens", "words", "token", "word")
SOURCE_NAMES = ("source", "src", "sourcetext", "inputtext", "article", "document", "dialogue", "text", "input")
SUMMARY_NAMES = ("summary", "highlights", "abstract")
TARGET_NAMES = ("target", "tgt", "trg", "targettext", *SUMMARY_NAMES, "translation", "reference", "references")
KNOWN_NAMES = {
    *TEXT_NAMES,
    *MEDIA_NAMES,
    *LABEL_NAMES,
    *TRANSCRIPT_NAMES,
    *(name for pair in PAIR_NAMES for name in pair),
    *("conversations", "instruction", "output", "response", "completion", "answer", "answers"),
    *("tokens", "nertags", "source", "src", "tgt", "summary", "highlights"),
}
SAMPLED_ROWS = 500
NUMBER_MARKS = str.maketrans(",．，−－", "...--")


def plain_name(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]", "", name[:200]).casefold()


def as_number(value: Any) -> float | None:
    """Returns the value as a finite number, or None. A decimal comma and full-width digits are accepted."""
    if isinstance(value, str):
        value = value.translate(NUMBER_MARKS) if len(value) < 100 else None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def as_text(value: Any) -> str:
    """Returns a cell's text. A list, such as the parts of a message, gives one line for each item."""
    if isinstance(value, list):
        return "\n".join(filter(None, map(as_text, value)))
    if isinstance(value, Mapping):
        return as_text(value.get("content") or value.get("value") or value.get("text"))
    return value.strip() if isinstance(value, str) else ""


def is_blank(value: Any) -> bool:
    """Whether a cell is None, white space, or NaN, which is how pandas marks a blank."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def column_names(option: str | None, names: Sequence[str]) -> list[str]:
    """Splits the value of --column at its comma, unless the whole value is one of the table's `names`."""
    if not option or option in names:
        return [option] if option else []
    if len(wanted := [name.strip() for name in option.split(",")]) > 2:
        raise InputError("--column takes one name, or two with a comma for a pair of texts.")
    return wanted


class Columns:
    """Finds columns by their names and by a sample of their values. The methods return positions, from 0."""

    def __init__(self, names: list[str], rows: Sequence[list[Any]], source: str) -> None:
        self.names, self.source = names, source
        self.positions = {plain_name(name): i for i, name in reversed(list(enumerate(names)))}
        self.has_header = names != [str(i + 1) for i in range(len(names))]
        spread = rows[:: -(-len(rows) // SAMPLED_ROWS)]
        self.values = [
            # Where the sampled rows are all blank, any other will do.
            [row[i] for row in spread if not is_blank(row[i])] or [row[i] for row in rows if not is_blank(row[i])][:1]
            for i in range(len(names))
        ]
        self.numeric = [
            i for i, values in enumerate(self.values) if 2 * sum(as_number(v) is not None for v in values) > len(values)
        ]

    def find(self, name: str) -> int:
        if name in self.names:
            return self.names.index(name)
        if plain_name(name) in self.positions:
            return self.positions[plain_name(name)]
        if name.isdecimal() and 1 <= int(name) <= len(self.names):
            return int(name) - 1
        raise InputError(f"{self.source} has no column {name!r}. {suggest(name, self.names)}")

    def chosen(self, wanted: str | None) -> list[int]:
        """Returns the columns that the value of --column names: none, one or two."""
        return [self.find(name) for name in column_names(wanted, self.names)]

    def first(self, choices: Sequence[str]) -> int | None:
        return next(iter(self.named(choices)), None)

    def named(self, choices: Sequence[str]) -> list[int]:
        """Returns the columns that have one of these names and are not empty, in the order of `choices`."""
        found = (self.positions[name] for name in choices if name in self.positions)
        return [i for i in found if self.values[i]]

    def find_or(self, wanted: str | None, usual: Sequence[str]) -> int | None:
        """Returns the column that the user named, or else the first that has one of the `usual` names."""
        return self.find(wanted) if wanted else self.first(usual)

    def remaining(self, inputs: list[int]) -> int | None:
        """Returns the label's column in a table with no header: the only one that is not an input. Otherwise None."""
        others = [i for i in range(len(self.names)) if i not in inputs]
        return others[0] if len(others) == 1 and not self.has_header else None

    def pair(self) -> list[int]:
        return next((found for pair in PAIR_NAMES if len(found := self.named(pair)) == 2), [])

    def media(self) -> int:
        if not (found := self.named(MEDIA_NAMES)):
            raise self._none_holds("files")
        return found[0]

    def known_text(self, label: int | None) -> list[int]:
        """Returns the columns with a usual name for text, but not one that is mostly empty beside a full one."""
        texts = self._texts(label)
        fullest = max((len(self.values[i]) for i in self._prose(texts)), default=0)
        return [
            i
            for i in self.named(TEXT_NAMES) or self.named(["chosen"])
            if i in texts and 2 * len(self.values[i]) >= fullest
        ]

    def text(self, label: int | None) -> list[int]:
        """Returns the one column of text, or the two of a scored pair that has no header."""
        if len(known := self.known_text(label)) == 1:
            return known
        texts = self._texts(label)
        found = self._prose(texts) or texts
        if not found:
            raise self._none_holds("text")
        is_scored_pair = len(found) == 2 and not self.has_header and len(self.numeric) == 1
        if len(found) > 1 and not is_scored_pair:
            choices = some((repr(self.names[i]) for i in found), 12)
            raise InputError(f"{self.source} has several text columns: {choices}. Name one, or a pair, with --column.")
        return found

    def _texts(self, label: int | None) -> list[int]:
        others = (i for i in range(len(self.names)) if i != label and i not in self.numeric)
        return [i for i in others if any(map(as_text, self.values[i]))]

    def _prose(self, texts: list[int]) -> list[int]:
        """Returns the columns among `texts` that hold sentences, and not ids, dates or class names."""

        def is_prose(values: list[str]) -> bool:
            is_long = sum(map(len, values)) > 12 * len(values)
            return is_long and any(" " in value or not value.isascii() for value in values)

        return [i for i in texts if is_prose([as_text(value) for value in self.values[i]])]

    def _none_holds(self, kind: str) -> InputError:
        choices = some(map(repr, self.names), 12)
        return InputError(f"{self.source} has no column of {kind} among {choices}. Name it with --column.")
