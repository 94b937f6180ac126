"""A card's YAML front matter, as separate entries, so that hfquant's can be renewed while a person's are kept.

An entry is a key with one value: a licence, one tag, one metric. A card records the fingerprints of the entries that
hfquant generated. Any other entry is a person's, and a fingerprint whose entry is gone is a person's deletion.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from hfquant.errors import InputError

RESULTS = "model-index"
NESTING = ("results", "metrics")  # a model-index lists models, which list results, which list metrics
LISTS = ("tags", "language", "datasets", "metrics")  # the Hub also takes one value for these, without the list


class _Loader(yaml.SafeLoader):
    """Reads `no` as the language, as YAML 1.2 does, and not as False."""


_Loader.add_constructor(
    "tag:yaml.org,2002:bool", lambda _, node: {"true": True, "false": False}.get(node.value.lower(), node.value)
)


@dataclass(frozen=True)
class FrontMatter:
    """The YAML between a card's `---` lines, and the fingerprints of the entries in it that hfquant generated."""

    text: str = ""
    generated: frozenset[str] = frozenset()

    @property
    def data(self) -> dict[Any, Any]:
        try:
            data = yaml.load(self.text, _Loader) or {}
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise InputError(f"The metadata in README.md is not valid YAML: {' '.join(str(error).split())}") from None
        if not isinstance(data, dict):
            raise InputError("The metadata in README.md, between the first two `---` lines, is not `key: value` lines.")
        return data

    @property
    def entries(self) -> dict[str, tuple[Any, Any]]:
        """Each (key, value) pair by its fingerprint. A list gives one pair for each of its items."""
        found = {}
        for key, value in self.data.items():
            items = value if isinstance(value, list) else [value]
            for item in _split(items, NESTING) if key == RESULTS else items:
                unordered = yaml.safe_dump([key, item], sort_keys=True)
                canonical = json.dumps(yaml.load(unordered, yaml.BaseLoader))
                found[hashlib.sha256(canonical.encode()).hexdigest()[:8]] = (key, item)
        return found

    @property
    def comments(self) -> list[str]:
        gaps, position = [], 0
        for token in yaml.scan(self.text):
            assert token.start_mark and token.end_mark
            gaps.append(self.text[position : token.start_mark.index])
            position = max(position, token.end_mark.index)
        return re.findall("#.*", "\n".join(gaps))

    def as_generated(self) -> "FrontMatter":
        return FrontMatter(self.text, frozenset(self.entries))


def merge_front_matter(existing: FrontMatter, fresh: FrontMatter) -> FrontMatter:
    """Returns the entries that hfquant generated in `fresh`, with the changes that a person made to either side."""
    old, new = existing.entries, fresh.entries
    deleted = existing.generated - old.keys() if old else frozenset()
    added = {mark: entry for mark, entry in new.items() if mark not in fresh.generated}
    added |= {mark: entry for mark, entry in old.items() if mark not in existing.generated}
    kept = {mark: entry for mark, entry in new.items() if mark not in deleted} | added
    lists = {key for side in (existing, fresh) for key, value in side.data.items() if isinstance(value, list)}

    data: dict[Any, Any] = {}
    for key in dict.fromkeys(key for key, _ in kept.values()):
        values = [value for name, value in kept.values() if name == key]
        chosen = [value for name, value in added.values() if name == key]
        if key == RESULTS:
            data[key] = _joined(values, NESTING)
        elif key in lists or (key in LISTS and len(values) > 1):
            data[key] = values
        elif len(chosen) > 1:
            raise InputError(
                f"`{key}` was set by hand to {chosen[1]!r} in the README.md that is there, and to {chosen[0]!r} in "
                "the new one. Give it the same value in both."
            )
        else:
            data[key] = (chosen or values)[0]

    comments = list(dict.fromkeys([*existing.comments, *fresh.comments]))
    dumped = yaml.safe_dump(data, sort_keys=False, allow_unicode=True) if data else ""
    merged = FrontMatter("".join(f"{comment}\n" for comment in comments) + dumped, fresh.generated - added.keys())
    for side in (fresh, existing):  # keeps the layout of a side that already says it all
        if side.entries == merged.entries and set(side.comments) == set(comments):
            return FrontMatter(side.text, merged.generated)
    return merged


def _split(records: list[Any], keys: tuple[str, ...]) -> Iterator[Any]:
    """Yields a copy of each record for each of its metrics, so that a person's metrics can be told from hfquant's."""
    for record in records:
        if _lists(record, keys):
            yield from (record | {keys[0]: [inner]} for inner in _split(record[keys[0]], keys[1:]))
        else:
            yield record


def _joined(records: list[Any], keys: tuple[str, ...]) -> list[Any]:
    """The inverse of `_split`: joins the lists of records that are otherwise equal."""
    found, nested = [], [record for record in records if _lists(record, keys)]
    while nested:
        key, first = keys[0], nested[0]
        same = [record for record in nested if record | {key: []} == first | {key: []}]
        found.append(first | {key: _joined([inner for record in same for inner in record[key]], keys[1:])})
        nested = [record for record in nested if record not in same]
    return [*found, *(record for record in records if not _lists(record, keys))]


def _lists(record: Any, keys: tuple[str, ...]) -> bool:
    """Whether a record lists anything under the first of `keys`."""
    return bool(keys and isinstance(record, dict) and isinstance(record.get(keys[0]), list) and record[keys[0]])
