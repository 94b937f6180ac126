"""Sentences as words with a tag each, for token classifiers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hfquant.data import TABLES, UNREADABLE
from hfquant.data.cells import structure
from hfquant.data.columns import WORD_NAMES, Columns, is_blank
from hfquant.data.files import conll
from hfquant.data.files.folders import passed_over, visible_files
from hfquant.data.samples import Sample, Samples, counted
from hfquant.data.schema import Schema
from hfquant.data.tables import Table, first_rows, open_data, rest_unread
from hfquant.errors import InputError

if TYPE_CHECKING:
    from hfquant.data import Reader

TAG_NAMES = ("nertags", "nertag", "ner", "tags", "tag", "labels", "label")
GRAMMAR_NAMES = ("upos", "postags", "pos", "xpos")
NO_TAG = {"-1", "-100", "_", ""}  # as a test split hides its tags
SENTENCE_ENDS = {".", "!", "?", "。", "！", "？"}

Sentence = tuple[list[str], list[str]]  # words, and their tags if it has any


@dataclass(frozen=True)
class TaggedWords:
    words: tuple[str, ...]
    tags: tuple[str, ...]
    is_order_assumed: bool = False  # the tags were bare numbers, and were given the model's names


@dataclass(frozen=True)
class TagSchema(Schema):
    model_tags: Sequence[str]

    def read_path(self, path: Path, reader: "Reader") -> Samples | None:
        files = visible_files(path) if path.is_dir() else [path]
        layouts: dict[Path, conll.Conll] = {}

        def sentences() -> Iterator[Sentence]:
            for each in filter(_may_be_conll, files):
                with open_data(each, reader.encoding) as file:
                    is_declared, chosen = each.suffix.lower() in conll.SUFFIXES, (reader.column, reader.label_column)
                    if layout := conll.find_conll(file, is_declared, set(self.model_tags), *chosen):
                        layouts[each] = layout
                        yield from layout.sentences()

        kept, is_cut = first_rows(sentences())
        if not layouts:
            return None
        notes = rest_unread(is_cut) or passed_over([file for file in files if file not in layouts])
        name = path.resolve().name if path.is_dir() else path.name
        origin = " | ".join(dict.fromkeys(layout.origin for layout in layouts.values()))
        unused = dict.fromkeys(column for layout in layouts.values() for column in layout.unused)
        return replace(self._samples(name, kept, origin, notes, None), unused=tuple(unused))

    def read_table(self, table: Table, name: str, reader: "Reader") -> Samples | None:
        columns = Columns(table.columns, table.rows, name)
        chosen = columns.chosen(reader.column) or columns.named((*WORD_NAMES, "text", "sentence"))[:1]
        if len(chosen) != 1 or not columns.values[word := chosen[0]]:
            return None
        usual = TAG_NAMES if "O" in self.model_tags else GRAMMAR_NAMES + TAG_NAMES
        tag = columns.find_or(reader.label_column, usual)
        tag = columns.remaining([word]) if tag is None else tag
        if tag is not None and table.columns[tag] == "labels" and "input_ids" in table.columns:
            tag = None  # they belong to the subwords
        cells = [structure(cell) for cell in columns.values[word]]
        tags = [] if tag is None else [structure(cell) for cell in columns.values[tag]]
        has_lists, notes = isinstance(cells[0], list), list(table.notes)
        if has_lists and not all(isinstance(part, str) for part in cells[0]):
            return None
        if has_lists or any(len(_parts(cell)) > 1 for cell in tags):
            if not any(isinstance(cell, list) or len(_parts(cell)) > 1 for cell in tags):
                tag = None  # a class of the whole sentence
            elif not has_lists and not _are_tags(tags, self.model_tags):
                return None
            sentences = list(_sentence_rows(table, name, word, tag))
        elif tag is not None and (chosen[0] in columns.named(WORD_NAMES) or reader.column) and _are_words(cells):
            sentence = columns.first(conll.SENTENCE_NAMES)
            notes += ["with no column of sentence ids, a sentence ends at . ! or ?"] if sentence is None else []
            sentences = list(_word_rows(table, word, tag, sentence))
        else:
            return None
        origin = f"words from {table.titles(word)}" + ("" if tag is None else f"; tags from {table.titles(tag)}")
        names = None if tag is None else table.class_names.get(table.columns[tag])
        used = [word, tag, *columns.named(conll.SENTENCE_NAMES)]
        return replace(self._samples(name, sentences, origin, notes, names), unused=table.unused(used))

    def _samples(
        self, name: str, sentences: list[Sentence], origin: str, notes: Iterable[str], names: Sequence[str] | None
    ) -> Samples:
        """Makes a sample of each sentence. Numbered tags get the data's own `names`, or else the model's."""
        given = {tag for _, tags in sentences for tag in tags} - NO_TAG
        is_numbered = bool(given) and all(map(conll.NUMBER.fullmatch, given))
        is_assumed = is_numbered and not names
        named = {str(i): tag for i, tag in enumerate(names or self.model_tags)} if is_numbered else {}

        def sample(words: list[str], tags: list[str]) -> Sample:
            label = TaggedWords(tuple(words), tuple(named.get(tag, tag) for tag in tags), is_assumed)
            return Sample(" ".join(words), label=label if tags and NO_TAG.isdisjoint(tags) else None)

        samples, notes = [sample(words, tags) for words, tags in sentences if "".join(words).strip()], list(notes)
        if empty := len(sentences) - len(samples):
            notes.append(f"{counted(empty, 'row')} with no words skipped")
        if is_assumed:
            first = ", ".join(f"{i} is {tag}" for i, tag in enumerate(self.model_tags[:3]))
            notes.append(f"the tags are numbers with no names, and are assumed to be in the model's order ({first})")
        return Samples(name, samples, columns=origin, notes=tuple(notes))


def _may_be_conll(path: Path) -> bool:
    """Whether to look into a file for CoNLL. A pipe can be read only once, so its suffix alone decides."""
    suffix = path.suffix.lower()
    return suffix in conll.SUFFIXES or (path.is_file() and suffix not in (TABLES | UNREADABLE) - {".tsv"})


def _parts(cell: Any) -> list[str]:
    """Returns the words or the tags in a cell, which is a list, or a text with spaces between them."""
    found = structure(cell)
    if isinstance(found, list):
        return list(map(_text, found))
    return _text(found).split()


def _text(value: Any) -> str:
    """Returns a cell as text, with 3.0 as "3", since pandas makes floats of a column of integers that has a gap."""
    if is_blank(value):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _are_words(cells: list[Any]) -> bool:
    return 10 * sum(" " in _text(cell) for cell in cells) <= len(cells)


def _are_tags(cells: list[Any], model_tags: Sequence[str]) -> bool:
    """Whether the cells are mostly tags, and not class names of several words, or lists of spans or topics."""
    parts = [part for cell in cells for part in _parts(cell)]
    return 2 * sum(part in model_tags or bool(conll.ENTITY_TAG.fullmatch(part)) for part in parts) > len(parts)


def _sentence_rows(table: Table, name: str, word: int, tag: int | None) -> Iterator[Sentence]:
    for number, row in enumerate(table.rows, 1):
        words, tags = _parts(row[word]), [] if tag is None else _parts(row[tag])
        if words and tags and len(words) != len(tags):
            found = f"{counted(len(words), 'word')} and {counted(len(tags), 'tag')}"
            raise InputError(f"{name}, row {number} has {found}. Each word needs one tag.")
        yield words, tags


def _word_rows(table: Table, word: int, tag: int, sentence: int | None) -> Iterator[Sentence]:
    """Yields the sentences of a table that has a row for each word. A sentence's id may be on its first row alone."""
    words: list[str] = []
    tags: list[str] = []
    current = ""
    for row in table.rows:
        own = "" if sentence is None else _text(row[sentence])
        if words and (words[-1] in SENTENCE_ENDS if sentence is None else own not in ("", current)):
            yield words, tags
            words, tags = [], []
        current = own or current
        words.append(_text(row[word]))
        tags.append(_text(row[tag]))
    yield words, tags
