"""CoNLL files: a word and its tags on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice

from hfquant.common.text_files import TextFile
from hfquant.data.columns import WORD_NAMES, Columns, plain_name
from hfquant.data.samples import counted
from hfquant.data.tables import Table
from hfquant.errors import InputError

SUFFIXES = {".conll", ".conllu", ".iob", ".iob2", ".bio", ".bioes"}
ENTITY_TAG = re.compile(r"O|[BIESLU][-_]\S+")
NUMBER = re.compile(r"-?[0-9]{1,9}")
SENTENCE_NAMES = ("sentenceid", "sentence#", "sentid", "sentenceidx", "sentence")
SNIFFED_LINES = 500
LONGEST_LINE = 100_000


@dataclass(frozen=True)
class Conll:
    """A CoNLL file, with the columns that hold its words and its tags. Columns count from 0."""

    file: TextFile
    has_tabs: bool
    width: int
    header: list[str] | None
    word: int
    tag: int | None
    known_tags: Collection[str]
    unused: tuple[str, ...]  # a name for each other column that holds anything

    @property
    def origin(self) -> str:
        tags = "" if self.tag is None else f"; tags from column {self.tag + 1}"
        return f"words from column {self.word + 1}{tags}"

    def sentences(self) -> Iterator[tuple[list[str], list[str]]]:
        words: list[str] = []
        tags: list[str] = []
        for number, line in enumerate(self.file.lines(LONGEST_LINE), 1):
            cells = _cells(line, self.has_tabs)
            if not cells or cells[0] == "-DOCSTART-" or cells == self.header:
                if words:
                    yield words, tags
                words, tags = [], []
            elif not self._is_comment(cells) and not (self.word and re.fullmatch(r"\d+[-.]\d+", cells[0])):
                # 3-4 and 3.1 are CoNLL-U's contractions and implied words, which have no tags of their own.
                if len(cells) != self.width and not (self.has_tabs and len(cells) > max(self.word, self.tag or 0)):
                    found = f"{counted(len(cells), 'column')}, where the other lines have {self.width}"
                    raise InputError(f"{self.file.name}, line {number} has {found}. Give each word a line and a tag.")
                words.append(cells[self.word])
                tags += [] if self.tag is None else [cells[self.tag]]
        if words:
            yield words, tags

    def _is_comment(self, cells: list[str]) -> bool:
        """Tells a comment line from a word that begins with #, which has a tag beside it."""
        if not cells[0].startswith("#"):
            return False
        if len(cells) != self.width or (self.word and cells[0] == "#"):
            return True
        return self.tag is not None and not _is_tag(cells[self.tag], self.known_tags, or_number=True)


def find_conll(
    file: TextFile, is_declared: bool, known_tags: Collection[str], column: str | None, label_column: str | None
) -> Conll | None:
    """Finds a CoNLL file's columns, or returns None for other text. With `is_declared`, the suffix says CoNLL."""
    lines = list(islice(file.lines(LONGEST_LINE), SNIFFED_LINES))
    body = [line for line in lines if line.strip() and not line.lstrip().startswith(("#", "-DOCSTART-"))]
    has_tabs = 2 * sum("\t" in line.strip() for line in body) > len(body)
    if not (rows := [cells for line in body if (cells := _cells(line, has_tabs))]):
        return None
    width = Counter(map(len, rows)).most_common(1)[0][0]
    regular = [row for row in rows if len(row) == width]
    titles = [plain_name(cell) for cell in rows[0]]
    is_header = width > 1 and set(titles) & set(WORD_NAMES) and not any(_is_tag(c, known_tags, True) for c in rows[0])
    header = rows[0] if is_header and len(rows[0]) == width else None
    if not (regular := regular[1:] if header else regular) or (header and set(titles) & set(SENTENCE_NAMES)):
        return None

    def share(position: int, or_number: bool = False) -> float:
        return sum(_is_tag(row[position], known_tags, or_number) for row in regular) / len(regular)

    columns = Columns(header or [str(i + 1) for i in range(width)], regular, file.name)
    is_numbered = width > 2 and all(row[0][:1].isdecimal() for row in regular)
    is_tag_first = width == 2 and share(0) >= 0.8 > share(1)
    word = columns.first(WORD_NAMES) or int(is_numbered or is_tag_first)
    others = [i for i in range(width) if i != word and (i or not is_numbered)]
    has_sentences = sum(not line.strip() for line in lines) < len(body) / 2 and any(map(str.isspace, lines))
    has_tags = any(share(i, or_number=has_sentences and i == width - 1) >= 0.8 for i in others)
    has_words = 10 * sum(" " in row[word] for row in regular) <= len(regular) and 2 * len(regular) > len(rows)
    if not is_declared and not (has_tags and has_words):
        return None

    def fit(position: int) -> tuple[bool, int, bool]:
        """Ranks a column as the tags. CoNLL-2003 has three columns of tags, so the model's own tags decide."""
        own = {row[position] for row in regular} & set(known_tags)
        return share(position) >= 0.5, len(own - {"O"}), position == width - 1

    tag = columns.find(label_column) if label_column else max(others, key=fit, default=None)
    word = columns.find(column) if column else word
    filled = Table(columns.names, [[cell.strip("_") for cell in row] for row in regular])  # _ is CoNLL-U's blank
    return Conll(file, has_tabs, width, header, word, tag, known_tags, filled.unused([word, tag]))


def _cells(line: str, has_tabs: bool) -> list[str]:
    """Splits a line into columns at tabs or ASCII spaces only, since a no-break space may be a word."""
    if line.isspace():
        return []
    is_tabbed, line = has_tabs and "\t" in line, line.lstrip("\ufeff").rstrip("\n\t ")
    if not is_tabbed:
        return re.findall(r"[^ \t]+", line)
    cells = (cell.strip(" ") for cell in line.split("\t"))
    return [cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")+"', cell) else cell for cell in cells]


def _is_tag(cell: str, known_tags: Collection[str], or_number: bool = False) -> bool:
    return cell in known_tags or bool(ENTITY_TAG.fullmatch(cell) or (or_number and NUMBER.fullmatch(cell)))
