"""Watches many dicts and tensors at once for any change. csrc/watch.c says why that is in C.

Asking each through Python's interface took a quarter of a small model's decode step. So the few words of memory that
must change with it are compared first. Where the place of those words is not known, each is asked after all.
"""

import ctypes
import gc
import sys
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from ctypes import c_int, c_int64, c_uint64, c_void_p
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from hfquant.kernels.cpu.library import load_library

WORD = 8
# PEP 509's counter, which every change to a dict advances. It follows the object's header and the dict's size.
# From Python 3.13 on, setting an attribute can change an object's dict and leave the counter.
DICT_VERSION = object.__basicsize__ + WORD if sys.version_info < (3, 13) else None


@cache
def _function(name: str, *arguments: Any) -> Any:
    """Returns a function of watch.c, which runs with the GIL held. Without the library no engine runs, so all holds."""
    library = load_library()
    return (lambda *_: True) if isinstance(library, str) else ctypes.PYFUNCTYPE(c_int, *arguments)((name, library))


def _word_at(address: int) -> int:
    return c_uint64.from_address(address).value


class WordWatch:
    """Remembers the words at some addresses, whose owners the caller must keep alive."""

    def __init__(self, addresses: Iterable[int]) -> None:
        self.addresses = array("Q", addresses)
        self.words = array("Q", map(_word_at, self.addresses))
        self.arguments = *self.addresses.buffer_info(), self.words.buffer_info()[0]

    def holds(self) -> bool:
        return bool(_function("hfquant_words_hold", c_void_p, c_int64, c_void_p)(*self.arguments))


class AddressWatch:
    """Watches where some tensors' values are. Assigning to `.data`, as `model.to` does, moves them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors, self.addresses = tensors, list(map(Tensor.data_ptr, tensors))
        self.links = None
        if (offsets := _link_offsets()) is not None:
            self.links = WordWatch(chain.from_iterable(_links(tensor, *offsets) for tensor in tensors))

    def holds(self) -> bool:
        return bool(self.links and self.links.holds()) or list(map(Tensor.data_ptr, self.tensors)) == self.addresses


def _links(tensor: Tensor, to_impl: int, to_storage: int, to_offset: int, to_data: int) -> tuple[int, ...]:
    """Returns the addresses of the words that lead from a tensor's object to its values, each guarding the next."""
    impl = tensor._cdata
    return id(tensor) + to_impl, impl + to_storage, impl + to_offset, _word_at(impl + to_storage) + to_data


@cache
def _link_offsets() -> tuple[int, ...] | None:
    """Returns where a tensor keeps its TensorImpl, that its StorageImpl and its offset, and that its data."""
    tensor = torch.empty(1300, device="cpu")[1237:]
    impl, storage = tensor._cdata, tensor.untyped_storage()
    links = (id(tensor), impl), (impl, storage._cdata), (impl, 1237), (storage._cdata, storage.data_ptr())
    found = (next((at for at in range(0, 256, WORD) if _word_at(owner + at) == word), 0) for owner, word in links)
    return offsets if all(offsets := tuple(found)) else None


class DictWatch:
    """Watches some dicts for any entry that is added, removed or replaced."""

    def __init__(self, tables: Iterable[Mapping[Any, Any]]) -> None:
        # A class shows its dict only through a proxy, whose one referent is the dict itself.
        self.dicts = [table if isinstance(table, dict) else gc.get_referents(table)[0] for table in tables]
        self.addresses = array("Q", map(id, self.dicts))
        self.versions = self._versions()
        # The keys and values are kept alive, so that no new object can reuse one of their ids.
        self.entries = [list(chain.from_iterable(dict.items(table))) for table in self.dicts]
        self.expected = array("Q", chain.from_iterable((*map(id, entries), 0) for entries in self.entries))
        next_entry = ctypes.cast(ctypes.pythonapi.PyDict_Next, c_void_p)
        self.arguments = next_entry, *self.addresses.buffer_info(), self.expected.buffer_info()[0]

    def holds(self) -> bool:
        if self.versions and self.versions.holds():
            return True
        versions = self._versions()  # read first, so that a change during the comparison is seen next time
        if is_unchanged := _function("hfquant_dicts_hold", c_void_p, c_void_p, c_int64, c_void_p)(*self.arguments):
            self.versions = versions
        return bool(is_unchanged)

    def _versions(self) -> WordWatch | None:
        return None if DICT_VERSION is None else WordWatch(address + DICT_VERSION for address in self.addresses)

    def changes(self) -> Iterator[tuple[dict[Any, Any], Any]]:
        """Yields the dict and the key of each changed entry. This is slow, so ask `holds` first."""
        for table, entries in zip(self.dicts, self.entries, strict=True):
            before, absent = dict(zip(entries[::2], entries[1::2], strict=True)), object()
            changed = [key for key in before | table if before.get(key, absent) is not table.get(key, absent)]
            reordered = not changed and list(before) != list(table)
            yield from ((table, key) for key in (before if reordered else changed))
