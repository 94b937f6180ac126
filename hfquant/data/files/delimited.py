"""CSV and TSV files, as people really save them. What could be read in two ways is refused."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any, NamedTuple

from hfquant.common.progress import log
from hfquant.common.text_files import TextFile
from hfquant.data.columns import KNOWN_NAMES, as_number, plain_name
from hfquant.data.samples import counted
from hfquant.data.tables import MAX_ROW_CHARACTERS, MAX_ROWS, Table, first_rows, rest_unread
from hfquant.errors import InputError

DELIMITERS = "\t|;,"  # from the rarest in prose to the commonest
NO_DELIMITER = "\x1f"  # leaves each line a single cell
QUOTED = re.compile(r'(?<![^\s,;|])"((?:""|[^"])*)"')
TITLE_ROWS = 10  # how far down a header line can set the delimiter
EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
CODE_FENCE = re.compile(r"```\w{0,8}")  # around a table that was copied from a chat or a README
TOTAL = re.compile(r"(grand )?total:?|sum:?", re.IGNORECASE)


class Row(NamedTuple):
    line: int  # the line of the file on which the row starts
    cells: list[str]


class StrayQuoteError(InputError):
    def __init__(self, name: str, line: int, fault: str) -> None:
        super().__init__(f'{name}, line {line} opens a quote that {fault}. In a quoted cell, write a quote as "".')


def read_delimited(file: TextFile, wanted: list[str]) -> Table:
    """Reads a table, and finds its delimiter and header. `wanted` has the columns that the user named."""
    names = KNOWN_NAMES | {plain_name(name) for name in wanted if not name.isdigit()}
    delimiter = _delimiter(file, names, is_table=bool(wanted))
    limit = csv.field_size_limit(MAX_ROW_CHARACTERS)  # a setting of the whole process
    try:
        rows, is_cut = _read_rows(file, delimiter)
    finally:
        csv.field_size_limit(limit)
    header, body = _split_header(file.name, rows, names)
    if body and (titles := len(rows) - len(body) - bool(header)):
        log.info("Skipping %s above the table in %s", counted(titles, "line"), file.name)
    notes = rest_unread(is_cut or len(body) > MAX_ROWS)
    return _table(file.name, header, body[:MAX_ROWS], delimiter, notes)


def _delimiter(file: TextFile, names: set[str], is_table: bool) -> str:
    """Returns the delimiter of the header line, or else the one that splits most lines into as many cells.

    A file with neither has one column. `names` are those that a header may have.
    """
    head = next(file.chunks(), "")
    if hint := EXCEL_HINT.match(head):
        return hint[1]
    unquoted = QUOTED.sub(lambda cell: re.sub(f"[{DELIMITERS}\n]", " ", cell[1]).strip(), head)
    lines = [line for line in unquoted.split("\n", 200)[:200] if line.strip(DELIMITERS + " ")]
    for line, delimiter in product(lines[:TITLE_ROWS], DELIMITERS):
        cells, fewest = line.split(delimiter), 2 if f"{delimiter} " in line else 1  # "Source, the shop" is a title
        if cells[1:] and max(map(_words, cells)) <= 3 and _known(cells, names) >= fewest:
            return delimiter
    tables = {delimiter: _regular_rows(lines, delimiter) for delimiter in DELIMITERS}
    delimiter = max(DELIMITERS, key=lambda delimiter: round(len(tables[delimiter]) / max(1, len(lines)), 1))
    rows = tables[delimiter]
    if rows and _has_labels(rows):
        return delimiter
    if not rows or _known(lines[:TITLE_ROWS], names):  # a lone name is the header of one column
        return "\t" if file.name.lower().endswith(".tsv") else NO_DELIMITER
    is_punctuation = delimiter in ",;" and 2 * sum(cells[1].startswith(" ") for cells in rows) > len(rows)
    if is_punctuation and not is_table:
        raise InputError(
            f"{file.name} may be one column of texts that hold {delimiter!r}, or a table of {len(rows[0])}. "
            "Give it a header line, such as `text`, or name the table's text column with --column."
        )
    return delimiter


def _regular_rows(lines: list[str], delimiter: str) -> list[list[str]]:
    """Returns the lines that the delimiter splits into the usual number of cells, if most are such. Otherwise none."""
    width = _usual([line.count(delimiter) + 1 for line in lines] or [1])
    rows = [cells for line in lines if len(cells := line.split(delimiter)) == width]
    return rows if width > 1 and len(rows) >= 0.6 * len(lines) else []


def _has_labels(rows: list[list[str]]) -> bool:
    """Whether a column is mostly numbers or repeats, as no part of a sentence is."""
    words = ({cell for cell in column if as_number(cell) is None} for column in zip(*rows, strict=False))
    return 2 * min(map(len, words)) <= len(rows)


def _read_rows(file: TextFile, delimiter: str) -> tuple[list[Row], bool]:
    count = MAX_ROWS + 100  # with room for titles and the header
    try:
        rows, is_cut = first_rows(_parse(file, delimiter, csv.QUOTE_MINIMAL), count)
        _refuse_merged_rows(file.name, rows, delimiter)
        return rows, is_cut
    except StrayQuoteError:
        if delimiter != "\t":
            raise
        rows = []
    # Tab-separated files are often written with no quoting, so that a quotation mark is only text.
    return first_rows(_parse(file, delimiter, csv.QUOTE_NONE), count)


def _parse(file: TextFile, delimiter: str, quoting: Any) -> Iterator[Row]:
    """Yields the rows that are not blank, and raises `StrayQuoteError` for a quote that runs past its row."""
    last_line = ""

    def lines() -> Iterator[str]:
        nonlocal last_line
        for number, last_line in enumerate(file.lines(MAX_ROW_CHARACTERS), 1):
            if not last_line.endswith("\n"):
                raise InputError(f"{file.name}, line {number} is over the limit of {MAX_ROW_CHARACTERS:,} characters.")
            yield "\n" if number == 1 and EXCEL_HINT.match(last_line) else last_line

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=delimiter != " ", quoting=quoting, strict=True)
    while True:
        start = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "expected after" not in str(error):
                fault = "never closes: the file is cut short, or the quote is stray"
                raise StrayQuoteError(file.name, start, fault) from None
            if reader.line_num > start or delimiter == "\t":
                fault = f"runs on to line {reader.line_num}, and ends in the middle of a cell"
                raise StrayQuoteError(file.name, start, fault) from None
            cells = _loosely_quoted(last_line.rstrip("\n"), delimiter)
        cells = [cell.strip() for cell in cells]
        if any(cells) and not CODE_FENCE.fullmatch(cells[0]):
            yield Row(start, cells)


def _loosely_quoted(line: str, delimiter: str) -> list[str]:
    """Splits a line that has text after a closing quote. A quote that does not enclose a whole cell is text."""
    mark = re.escape(delimiter)
    quoted = rf' *"((?:\\"|""|[^"]|"(?! *(?:{mark}|$)))*?)" *'
    cells = re.finditer(rf"(?:^|{mark})(?:{quoted}|([^{mark}]*))(?={mark}|$)", line)
    return [cell[2] if cell[1] is None else re.sub(r'\\"|""', '"', cell[1]) for cell in cells]


def _refuse_merged_rows(name: str, rows: list[Row], delimiter: str) -> None:
    """Refuses a cell whose lines look like rows: two stray quotes make one valid cell of the rows between them."""
    spanning = [row for row in rows if len(row.cells) > 1 and any("\n" in cell for cell in row.cells)]
    seen = {(i, cell) for row in rows[:1000] for i, cell in enumerate(row.cells) if cell}
    for row in spanning:
        lines = [line.split(delimiter) for line in delimiter.join(row.cells).split("\n", 1000)[:1000] if line.strip()]
        if len(lines) < 2 or any(len(line) != len(row.cells) for line in lines):
            continue
        others = [i for i, cell in enumerate(row.cells) if "\n" not in cell]
        has_labels = any(
            all((i, line[i].strip()) in seen or as_number(line[i]) is not None for line in lines) for i in others
        )
        if has_labels or delimiter == "\t" or (others and len(lines) >= 8):
            raise StrayQuoteError(name, row.line, "takes in the rows below it")


def _split_header(name: str, rows: list[Row], names: set[str]) -> tuple[list[str] | None, list[Row]]:
    """Returns the header's cells, or None, and the rows below it. Titles above the table are dropped."""
    if not rows:
        return None, []
    top = [row.cells for row in rows[:1000]]
    width = _usual([_filled(cells) for cells in top])
    start = next(i for i, cells in enumerate(top) if _filled(cells) >= width)  # titles are narrower than the table
    titles = _titles_above_gap(rows, names)
    start = max(start, titles)
    known = {i: count for i, cells in enumerate(top[: start + 5]) if i >= titles and (count := _known(cells, names))}
    named = (i for i in known if i <= start or width == 1 or _is_header(top[i], top[i + 1 :]))
    header = max(named, key=lambda i: (known[i], _filled(top[i]) > 1), default=None)
    if header is not None and _filled(top[header]) == 1:  # a title, such as "Summary", can be a column's name too
        header = None if width > 1 and _has_labels(top[start:]) else _lone_header(name, rows, header, names)
    if header is None:  # a title such as "Reviews, May" splits like a row, but no column of numbers follows it
        places = [i for i in (start, start + 1) if _is_names(top[start]) and i < len(top)]
        places = [i for i in places if _names_numbers(top[i], top[i + 1 :])] + places
        header = next((i for i in places if _is_header(top[i], top[i + 1 :])), None)
    if header is not None:
        return top[header], rows[header + 1 :]
    return None, rows[
        next(i for i, cells in enumerate(top) if i == start or (i >= titles and len(cells) >= width > 1)) :
    ]


def _titles_above_gap(rows: list[Row], names: set[str]) -> int:
    """Counts the short lines that a blank line sets apart from a header below them."""
    for i, (above, row) in enumerate(pairwise(rows[:TITLE_ROWS]), 1):
        if not _is_names(above.cells):
            break
        if row.line > above.line + 1:
            is_header = _is_header(row.cells, [below.cells for below in rows[i + 1 : i + 51]])
            named_above, named = _known(rows[0].cells, names), _known(row.cells, names)
            return i if named >= max(1, named_above) or (is_header and not named_above) else 0
    return 0


def _lone_header(name: str, rows: list[Row], first: int, names: set[str]) -> int:
    """Returns the index of a single column's header: the row `first`, unless that is a title above another name."""
    cells, below = rows[first].cells, [row.cells for row in rows[first + 1 : first + 52]]
    if not below or below[0] == cells or not _known(below[0], names):
        return first
    if _is_header(below[0], below[1:]):
        return first + 1
    raise InputError(f"In {name}, either {cells[0]!r} or {below[0][0]!r} may be the header. Delete any title above it.")


def _table(name: str, header: list[str] | None, body: list[Row], delimiter: str, notes: list[str]) -> Table:
    if not body:
        return Table([], [])
    titles = header or []
    if header and all(_filled(row.cells) > len(titles) and row.cells[0].isdecimal() for row in body):
        lengths = {len(row.cells) for row in body}
        titles = ["", *titles] if lengths == {len(titles) + 1} and body[0].cells[0] in "01" else titles  # R's row names
    width = len(titles) or _usual([len(row.cells) for row in body])
    named = _filled(titles) or width
    rows, repeated, short = [], 0, []
    for line, cells in body:
        if len(cells) > width and _filled(cells) > named:
            raise InputError(
                f"{name}, line {line} has {_filled(cells)} cells, and the table has {counted(named, 'column')}. "
                f"Put quotes around a text that holds {delimiter!r}."
            )
        if header and len(cells) == len(header) and cells[0].lstrip("\ufeff") == header[0] and cells[1:] == header[1:]:
            repeated += 1  # as in files that were joined end to end
            continue
        short += [line] if len(cells) < named else []
        rows.append(cells if len(cells) == width else [*cells, *[""] * width][:width])
    if len(rows) > 1 and _is_total(rows[-1], rows[:-1]):
        del rows[-1]
        notes.append("a row of totals skipped")
    if repeated:
        notes.append(f"{counted(repeated, 'repeat')} of the header skipped")
    if short:
        notes.append(f"{counted(len(short), 'row')} with too few cells, first on line {short[0]}")
    count = max(named, *map(_filled, rows[:1000])) if header and rows else max(map(_filled, rows), default=width)
    columns = [(titles[i] if i < len(titles) else "") or str(i + 1) for i in range(count)]
    return Table(columns, rows, notes)


def _is_total(cells: list[str], above: list[list[str]]) -> bool:
    """Whether a row is the word Total, and the sums of the columns above it."""
    if not TOTAL.fullmatch(cells[0]):
        return False
    sums = [
        (as_number(cell), sum(as_number(row[i]) or 0 for row in above)) for i, cell in enumerate(cells) if i and cell
    ]
    return bool(sums) and all(given is not None and math.isclose(given, found, rel_tol=1e-3) for given, found in sums)


def _usual(widths: list[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width))


def _filled(cells: list[str]) -> int:
    """Returns a row's width without its trailing empty cells."""
    return next((i for i in range(len(cells), 0, -1) if cells[i - 1].strip()), 0)


def _known(cells: list[str], names: set[str]) -> int:
    """Counts the cells that are column names."""
    return sum(len(cell) < 200 and plain_name(cell) in names for cell in cells)


def _words(cell: str) -> int:
    return len(cell[:1000].split())


def _is_names(cells: list[str]) -> bool:
    return not any(as_number(cell) is not None or _words(cell) > 3 for cell in cells)


def _is_header(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a row looks like a header: short names, above a column of numbers or of longer texts."""
    named = _named_columns(cells, below)
    names_texts = any(_words(name) == 1 and sum(map(_words, column)) > 4 * len(column) for name, column in named)
    return _is_names(cells) and (names_texts or _names_numbers(cells, below))


def _names_numbers(cells: list[str], below: list[list[str]]) -> bool:
    return any(all(as_number(value) is not None for value in column) for _, column in _named_columns(cells, below))


def _named_columns(cells: list[str], below: list[list[str]]) -> list[tuple[str, list[str]]]:
    """Pairs each cell with the first values below it, where there are both."""
    columns = ([row[i] for row in below[:50] if i < len(row) and row[i].strip()] for i in range(len(cells)))
    return [(cell, column) for cell, column in zip(cells, columns, strict=True) if cell.strip() and column]
