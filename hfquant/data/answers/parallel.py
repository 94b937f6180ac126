"""Sources with their targets: articles and summaries, or sentences and translations."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from hfquant.data.cells import structure
from hfquant.data.chats.conversations import ChatColumns, Conversation, find_layout
from hfquant.data.columns import SOURCE_NAMES, SUMMARY_NAMES, TARGET_NAMES, Columns, as_text
from hfquant.data.records import with_unused_parts
from hfquant.data.samples import Sample, Samples, plain_text
from hfquant.data.schema import Schema
from hfquant.data.tables import Table
from hfquant.errors import InputError, some

if TYPE_CHECKING:
    from hfquant.data import Reader

LANGUAGE = re.compile(r"[a-z]{2}([-_][A-Za-z]{2,4})?|[a-z]{3}_[A-Z][a-z]{3}")  # de, pt-BR, de_DE, deu_Latn
LANGUAGE_NAMES = {
    "english": "en",
    "german": "de",
    "french": "fr",
    "spanish": "es",
    "italian": "it",
    "portuguese": "pt",
    "dutch": "nl",
    "romanian": "ro",
    "russian": "ru",
    "chinese": "zh",
    "japanese": "ja",
}


@dataclass(frozen=True)
class Target:
    """The label of a source text: what a translator or a summariser should write for it."""

    texts: tuple[str, ...]  # the references, of which the closest counts
    languages: tuple[str, str] | None = None  # from and to, as the data names them
    is_summary: bool = False  # whether the column has a name such as `summary`


@dataclass(frozen=True)
class ParallelSchema(Schema):
    directions: Collection[tuple[str, str]] = ()  # the pairs of languages that the model says it translates

    def read_table(self, table: Table, name: str, reader: "Reader") -> Samples | None:
        table, is_opened = _with_languages_as_columns(table)
        columns = Columns(table.columns, table.rows, name)
        sources = [] if is_opened and reader.column == "translation" else columns.chosen(reader.column)
        target = columns.find(reader.label_column) if reader.label_column else None
        languages = dict(enumerate(table.columns)) if is_opened else _languages(columns)
        if len(languages) > 1 and {*sources, target} - {None} <= languages.keys() and not columns.named(SOURCE_NAMES):
            source, target = self._direction(name, languages, sources, target)
            sources = [source]
        elif target is None and not sources and (layout := _prompts_and_answers(columns)):
            conversations = layout.read(table.rows)
            found = _collect(table, name, list(map(_answered, conversations)), layout.positions)
            return with_unused_parts(found, conversations)
        elif not columns.has_header and len(table.columns) == 2 and len(sources) < 2:
            sources = sources or [int(target == 0)]
            if target is None and not _holds_targets(columns, target := 1 - sources[0]):
                return None
        else:
            usual = (i for i in columns.named(TARGET_NAMES) if i not in sources and _holds_targets(columns, i))
            if (target := next(usual, None) if target is None else target) is None:
                return None
            sources = sources or _source(columns, target)
        if target is None or target in columns.numeric:
            return None

        pair = (languages[sources[0]], languages[target]) if {sources[0], target} <= languages.keys() else None
        kind = Target((), pair, target in columns.named(SUMMARY_NAMES))
        samples = [_sample([as_text(row[i]) for i in sources], row[target], kind) for row in table.rows]
        return _collect(table, name, samples, [*sources, target])

    def _direction(
        self, name: str, languages: dict[int, str], chosen: list[int], target: int | None
    ) -> tuple[int, int]:
        """Returns the source's and the target's columns, as the user or the model names their languages.

        The order of the columns is no guide, since datasets sort their languages by the alphabet.
        """
        target = chosen[1] if len(chosen) > 1 and target is None else target
        pairs = [(a, b) for a in chosen[:1] or languages for b in languages if a != b and target in (None, b)]
        own = [(a, b) for a, b in pairs if (languages[a][:2], languages[b][:2]) in self.directions]
        if len(found := own or pairs) != 1:
            raise InputError(
                f"{name} has the languages {some(languages.values(), 8)}, and the model does not tell which to "
                "translate from and to. Name the source's with --column, and the target's with --label-column."
            )
        return found[0]


def pairs_as_targets(samples: Samples) -> Samples:
    """Turns the second text of Python's `(source, target)` tuples, first read as an input, into the label."""
    if samples.columns or not all(sample.second and sample.label is None for sample in samples.items):
        return samples
    return replace(samples, items=[Sample(s.value, label=Target((str(s.second),))) for s in samples.items])


def _with_languages_as_columns(table: Table) -> tuple[Table, bool]:
    """Returns the table with a column for each language, and whether they came from `translation: {en, de}`.

    A first row that consists of languages becomes the header.
    """
    first = table.rows[0]
    if table.columns == ["1", "2"] and table.rows[1:] and all(_code(str(cell)) for cell in first):
        return Table(first, table.rows[1:], table.notes), False
    if "translation" in table.columns:
        position = table.columns.index("translation")
        cells = [structure(row[position]) for row in table.rows]
        opened = Table.of_records([cell if isinstance(cell, Mapping) else {} for cell in cells], table.notes)
        if opened.columns:
            return replace(opened, dropped=table.unused([position])), True
    return table, False


def _code(title: str) -> str | None:
    return LANGUAGE_NAMES.get(title.casefold()) or (title if LANGUAGE.fullmatch(title) else None)


def _languages(columns: Columns) -> dict[int, str]:
    """Returns the language code of each text column that is named for one. `id` is not taken for Indonesian."""
    texts = (i for i, title in enumerate(columns.names) if title != "id" and columns.values[i])
    return {i: code for i in texts if i not in columns.numeric and (code := _code(columns.names[i]))}


def _holds_targets(columns: Columns, position: int) -> bool:
    """Whether a column holds texts to generate, and not numbers or a few repeated class names."""
    texts = list(filter(None, map(as_text, columns.values[position])))
    is_class = 2 * len(set(texts)) <= len(texts) and all(len(text.split()) <= 2 and len(text) < 20 for text in texts)
    return bool(texts) and position not in columns.numeric and not is_class


def _source(columns: Columns, target: int) -> list[int]:
    """Returns the source's column. Of several usual names the longest texts win, as `source` may be a publisher."""
    named = [i for i in columns.named(SOURCE_NAMES) if i != target]
    if not named:
        return columns.pair() or columns.text(target)
    return [max(named, key=lambda i: sum(len(as_text(value)) for value in columns.values[i]))]


def _prompts_and_answers(columns: Columns) -> ChatColumns | None:
    layout = find_layout(columns, list(range(len(columns.names))))
    return replace(layout, reasoning=None) if layout and layout.answer is not None else None


def _answered(conversation: Conversation) -> Sample | None:
    turns = list(conversation.turns)
    answer = turns.pop().text if turns and turns[-1].role == "assistant" else None
    return _sample([plain_text(turns, conversation.template_arguments)], answer, Target(()))


def _sample(sources: list[str], cell: Any, kind: Target) -> Sample | None:
    found = structure(cell)
    several = isinstance(found, list) and all(isinstance(text, str) for text in found)
    given = found if several else [str(cell) if type(cell) is int else cell]
    texts = tuple(filter(None, map(as_text, given)))
    label = replace(kind, texts=texts) if texts else None
    return Sample(sources[0], sources[1] if sources[1:] else None, label) if all(sources) else None


def _collect(table: Table, name: str, samples: list[Sample | None], used: list[int]) -> Samples:
    """Gathers the rows' samples. `used` has the sources' columns, and then the target's."""
    origin = f"sources from {table.titles(*used[:-1])}; targets from {table.titles(used[-1])}"
    found = table.samples(name, samples, origin, used)
    if any(sample.label and len(sample.label.texts) > 1 for sample in found.items):
        return found.noting("a list of targets is read as alternatives, of which the closest counts")
    return found
