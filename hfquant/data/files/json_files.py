"""JSON and JSON Lines files, parsed a record at a time, in all the layouts that pandas and `datasets` write."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from hfquant.common.progress import log
from hfquant.common.text_files import TextFile
from hfquant.data.chats.messages import is_chat
from hfquant.data.columns import KNOWN_NAMES, plain_name
from hfquant.data.tables import MAX_ROW_CHARACTERS, Table, first_rows, rest_unread
from hfquant.errors import InputError, some

BETWEEN_VALUES = re.compile(r"[\s\ufeff,]*")


def read_json(file: TextFile) -> Table:
    stream = _Stream(file)
    try:
        if not stream.peek():
            return Table([], [])
        first = stream.value(levels=2)
        if (stream.is_cut and isinstance(first, list)) or not stream.peek():
            return _document(first, file.name, rest_unread(stream.is_cut))
        is_joined_arrays = isinstance(first, list) and first and isinstance(first[0], dict) and not is_chat(first)
        values = chain([first], stream.values())
        if is_joined_arrays:
            values = chain.from_iterable(value if isinstance(value, list) else [value] for value in values)
        records, is_cut = first_rows(values)
    except RecursionError:
        raise InputError(f"{file.name} nests too deeply.") from None
    return _rows(records, rest_unread(is_cut))


class _Stream:
    """Reads JSON in bounded memory: it walks the outer brackets, and the `json` module parses each record.

    Streaming parsers such as ijson name no line in their errors, and refuse the NaN that Python writes.
    """

    def __init__(self, file: TextFile) -> None:
        self.name, self.chunks, self.decoder = file.name, file.chunks(), json.JSONDecoder()
        self.text, self.position, self.lines_before = "", 0, 0
        self.is_cut = False

    def peek(self) -> str:
        """Skips spaces and commas, and returns the next character, or "" at the end of the file."""
        while True:
            self.position = BETWEEN_VALUES.match(self.text, self.position).end()  # type: ignore[union-attr]
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def values(self) -> Iterator[Any]:
        while self.peek():
            yield self._parsed()

    def value(self, levels: int = 0) -> Any:
        """Parses the next value. Its outer `levels` may hold a whole table, so only their first rows are kept."""
        if not levels or (opening := self.peek()) not in ("[", "{"):
            return self._parsed()
        if opening == "[":
            rows: Iterator[Any] = (self._parsed() for _ in self._members("]"))
        else:
            rows = ((self._key(), self.value(levels - 1)) for _ in self._members("}"))
        kept, is_cut = first_rows(rows)
        self.is_cut |= is_cut
        for _ in rows if levels == 1 or opening == "{" else ():  # the next column lies beyond them
            pass
        return kept if opening == "[" else dict(kept)

    def _members(self, closing: str) -> Iterator[None]:
        """Steps inside a bracket, and pauses before each member for the caller to read it."""
        self.position += 1
        while self.peek() != closing:
            yield
        self.position += 1

    def _key(self) -> str:
        if self.peek() != '"':
            raise self._invalid("Expecting property name enclosed in double quotes", self.position)
        key = self._parsed()
        if self.peek() != ":":
            raise self._invalid("Expecting ':' delimiter", self.position)
        self.position += 1
        self.peek()
        return key

    def _parsed(self) -> Any:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                offset = error.pos - self.position
                if not (may_go_on and self._read_more()):
                    raise self._invalid(error.msg, self.position + offset) from None
            except ValueError:
                raise self._invalid("a number is too long", self.position) from None
            else:
                may_go_on = isinstance(value, int | float) and end > len(self.text) - 16
                if not (may_go_on and self._read_more()):
                    self.position = end
                    return value

    def _read_more(self) -> bool:
        """Reads on, and returns False at the end. The buffer doubles, so a long value is parsed only a few times."""
        unread, more, length = len(self.text) - self.position, [], 0
        if unread > MAX_ROW_CHARACTERS:
            place = f"{self.name}, line {self._line(self.position)}"
            raise InputError(f"{place} has a record over the limit of {MAX_ROW_CHARACTERS:,} characters.")
        for chunk in self.chunks:
            more.append(chunk)
            length += len(chunk)
            if length > min(unread, MAX_ROW_CHARACTERS - unread):
                break
        if length:
            self.lines_before += self.text.count("\n", 0, self.position)
            self.text, self.position = "".join([self.text[self.position :], *more]), 0
        return length > 0

    def _line(self, position: int) -> int:
        return self.lines_before + self.text.count("\n", 0, position) + 1

    def _invalid(self, fault: str, position: int) -> InputError:
        fault = fault.removesuffix(" starting at").removesuffix(" at")
        return InputError(f"{self.name}, line {self._line(position)} is not valid JSON: {fault}.")


def _document(whole: Any, name: str, notes: list[str]) -> Table:
    """Returns the table in a file that is one JSON value. The comments name each layout by pandas' `orient`."""
    if not isinstance(whole, dict):
        is_one_record = not isinstance(whole, list) or is_chat(whole) or all(type(item) is int for item in whole)
        return _rows([whole] if is_one_record and whole else whole or [], notes)
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):  # split
        rows = [row if isinstance(row, list) else [row] for row in whole["data"]]
        return _rows([dict(zip(map(str, whole["columns"]), row, strict=False)) for row in rows], notes)
    if whole and all(isinstance(value, dict) for value in whole.values()):
        if _is_by_row(whole):  # index
            return _rows(list(whole.values()), notes)
        index = min(whole.values(), key=len) if notes else dict.fromkeys(chain.from_iterable(whole.values()))
        return _rows([{key: column.get(row) for key, column in whole.items()} for row in index], notes)  # columns
    if whole and all(key.isdecimal() for key in whole):  # a Series
        return _rows(list(whole.values()), notes)

    lists = {key: value for key, value in whole.items() if isinstance(value, list) and value}
    nested = {key: value for key, value in lists.items() if isinstance(value[0], dict)}
    has_own_text = any(isinstance(value, str) and plain_name(key) in KNOWN_NAMES for key, value in whole.items())
    has_own_ids = "input_ids" in lists and not isinstance(lists["input_ids"][0], list)
    is_one_record = has_own_text and nested.keys() <= {"answers", "tools", "functions"}
    if any(map(is_chat, nested.values())) or has_own_ids or is_one_record or not lists:
        return _rows([whole], notes)
    if "data" in nested or len(nested) == 1:  # table, or any wrapper
        key = "data" if "data" in nested else next(iter(nested))
        if others := [repr(other) for other in lists if other != key]:
            log.warning("Only the list %r is read from %s, and not %s", key, name, some(others))
        return _rows(nested[key], notes)
    if nested:
        raise InputError(f"{name} has several lists of records: {some(map(repr, nested))}. Save one in its own file.")
    if not notes and len({len(value) for value in lists.values()}) > 1:
        lengths = some(f"{key!r} has {len(value)}" for key, value in lists.items())
        raise InputError(f"{name} has columns of different lengths: {lengths}.")
    return _rows([dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=False)], notes)


def _is_by_row(whole: dict[str, dict[str, Any]]) -> bool:
    """Whether an object of objects is keyed by row and then by column, and not the other way round."""
    inner = next(iter(whole.values()))
    for is_column_name in (lambda key: plain_name(key) in KNOWN_NAMES, lambda key: not key.isdecimal()):
        if (inside := any(map(is_column_name, inner))) != any(map(is_column_name, whole)):
            return inside
    if len({type(value) for value in inner.values() if value is not None}) > 1:  # a column has one type
        return True
    return len(whole) > len(inner)


def _rows(records: list[Any], notes: list[str]) -> Table:
    """Makes a table of records: objects, texts, chats, lists of token ids, or arrays of cells (pandas' `values`)."""
    if not records or not all(isinstance(record, list) and record for record in records):
        return Table.of_records(records, notes)
    if all(type(cell) is int for record in records[:100] for cell in record):
        return Table(["input_ids"], [[record] for record in records], notes)
    if len({len(record) for record in records}) > 1 or isinstance(records[0][0], dict):
        return Table.of_records(records, notes)
    if all(isinstance(cell, str) for cell in records[0]) and KNOWN_NAMES & set(map(plain_name, records[0])):
        return Table(records[0], records[1:], notes)
    return Table([str(i + 1) for i in range(len(records[0]))], records, notes)
