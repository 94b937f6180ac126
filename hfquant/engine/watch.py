"""Watches many dicts at once for any entry that is added, removed or replaced. csrc/watch.c says why that is in C."""

import ctypes
import gc
from array import array
from collections.abc import Iterable, Iterator, Mapping
from ctypes import c_int, c_int64, c_void_p
from itertools import chain
from typing import Any

from hfquant.kernels.cpu.library import load_library

_HOLDS_THE_GIL = ctypes.PYFUNCTYPE(c_int, c_void_p, c_void_p, c_int64, c_void_p)


class DictWatch:
    def __init__(self, tables: Iterable[Mapping[Any, Any]]) -> None:
        # A class shows its dict only through a proxy, whose one referent is the dict itself.
        self.dicts = [table if isinstance(table, dict) else gc.get_referents(table)[0] for table in tables]
        # The keys and values are kept alive, so that no new object can reuse one of their ids.
        self.entries = [list(chain.from_iterable(dict.items(table))) for table in self.dicts]
        self.addresses = array("Q", map(id, self.dicts))
        self.expected = array("Q", chain.from_iterable((*map(id, entries), 0) for entries in self.entries))
        library = load_library()
        self.compare = None if isinstance(library, str) else _HOLDS_THE_GIL(("hfquant_dicts_hold", library))
        next_entry = ctypes.cast(ctypes.pythonapi.PyDict_Next, c_void_p)
        self.arguments = next_entry, *self.addresses.buffer_info(), self.expected.buffer_info()[0]

    def holds(self) -> bool:
        """Whether every dict is unchanged. Without the C library no engine runs, so the answer is always yes."""
        return self.compare is None or bool(self.compare(*self.arguments))

    def changes(self) -> Iterator[tuple[dict[Any, Any], Any]]:
        """Yields the dict and the key of each changed entry. This is slow, so ask `holds` first."""
        for table, entries in zip(self.dicts, self.entries, strict=True):
            before, absent = dict(zip(entries[::2], entries[1::2], strict=True)), object()
            changed = [key for key in before | table if before.get(key, absent) is not table.get(key, absent)]
            reordered = not changed and list(before) != list(table)
            yield from ((table, key) for key in (before if reordered else changed))
