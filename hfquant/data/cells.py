"""Lists and mappings in a table's cells. In a CSV file they are JSON, or as Python or NumPy prints them."""

import ast
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from typing import Any

LONGEST_PARSED = 1_000_000  # the most characters that `ast.literal_eval` is given
STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
NUMPY_ITEM = re.compile(rf"{STRING}|-?\d+")
NUMPY_LIST = re.compile(rf"\[\s*(?:(?:{NUMPY_ITEM.pattern})(?:\s+|(?=\])))*\]")  # ['no' 'commas']
NUMPY_WRAPPING = re.compile(rf"({STRING})|\barray(?=\()|,\s*dtype=[\w'<]+")  # array([1], dtype=int32)


def structure(cell: Any) -> Any:
    """Parses a cell that holds a list or a mapping, or the text of one. Any other cell is returned unchanged."""
    if hasattr(cell, "tolist"):
        return cell.tolist()
    if isinstance(cell, tuple):
        return list(cell)
    if not isinstance(cell, str) or not (text := cell.strip()).startswith(("[", "{")):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) > LONGEST_PARSED:
        return cell
    if NUMPY_LIST.fullmatch(text):  # Python would join its strings into one
        text = f"[{', '.join(NUMPY_ITEM.findall(text))}]"
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        found = ast.literal_eval(NUMPY_WRAPPING.sub(lambda match: match[1] or "", text))
        return found if isinstance(found, list | dict) else cell
    return cell


def without_filler(cells: list[Any]) -> list[Any]:
    """Returns a column's cells as plain lists and dicts, without the nulls that Arrow adds.

    Arrow gives all the mappings at one place in a column the same keys, so each tool call gets every other tool's
    arguments as nulls. Where the keys differ, or a null is in every mapping, the nulls are the data's own, and stay.
    """
    cells = [cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells]
    mappings, by_key = [cell for cell in cells if isinstance(cell, Mapping)], defaultdict(list)
    for mapping in mappings:
        for key, value in mapping.items():
            by_key[key].append(value)
    nulls = (sum(value is None for value in values) for values in by_key.values())
    is_filled = all(len(m) == len(by_key) for m in mappings) and any(0 < count < len(mappings) for count in nulls)
    values = {key: iter(without_filler(some)) for key, some in by_key.items()}
    listed = [item for cell in cells if isinstance(cell, list | tuple) for item in cell]
    items = iter(without_filler(listed) if listed else ())

    def rebuilt(cell: Any) -> Any:
        if isinstance(cell, Mapping):
            return {key: value for key in cell if (value := next(values[key])) is not None or not is_filled}
        if isinstance(cell, list | tuple):
            return [next(items) for _ in cell]
        return str(cell) if isinstance(cell, date) else cell  # Arrow also reads a date in JSON as a timestamp

    return list(map(rebuilt, cells))
