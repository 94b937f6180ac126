"""Lists and mappings in a table's cells. In a CSV file they are JSON, or as Python or NumPy prints them."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

LONGEST_PARSED = 1_000_000  # characters
STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
NUMPY_ITEM = re.compile(rf"{STRING}|-?\d+")
NUMPY_LIST = re.compile(rf"\[\s*(?:(?:{NUMPY_ITEM.pattern})(?:\s+|(?=\])))*\]")  # ['no' 'commas']
NUMPY_WRAPPING = re.compile(rf"({STRING})|\barray(?=\()|,\s*dtype=[\w'<]+")  # array([1], dtype=int32)


def structure(cell: Any) -> Any:
    """The list or the mapping that a cell holds or spells. Any other cell comes back as it is."""
    if hasattr(cell, "tolist"):
        return cell.tolist()
    if isinstance(cell, tuple):
        return list(cell)
    if not isinstance(cell, str) or len(cell) > LONGEST_PARSED or not (text := cell.strip()).startswith(("[", "{")):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if NUMPY_LIST.fullmatch(text):  # Python would join its strings into one
        text = f"[{', '.join(NUMPY_ITEM.findall(text))}]"
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        found = ast.literal_eval(NUMPY_WRAPPING.sub(lambda match: match[1] or "", text))
        return found if isinstance(found, list | dict) else cell
    return cell
