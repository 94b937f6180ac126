"""Splits a large model over several GGUF files, as `llama-gguf-split` does.

The first shard holds all the metadata, and llama.cpp finds the others by its name.
"""

import re
from pathlib import Path

from gguf import GGUFValue, GGUFValueType, Keys

from hfquant.targets.gguf.file.contents import Metadata
from hfquant.targets.gguf.file.reader import aligned, tensor_bytes
from hfquant.targets.gguf.file.writer import Slots

LARGEST_FILE = 50 * 10**9  # bytes: the most that the Hub takes from every client
SHARD_NAME = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")


def split(metadata: Metadata, slots: Slots, header_bytes: int) -> list[tuple[Metadata, Slots]]:
    """Returns each file's metadata and tensors. `header_bytes` is the size of the header of a single file."""
    groups: list[dict] = [{}]
    size = header_bytes
    for name, slot in slots.items():
        own = aligned(tensor_bytes(*slot))
        if groups[-1] and size + own > LARGEST_FILE:
            groups.append({})
            size = header_bytes
        groups[-1][name], size = slot, size + own
    if not groups[1:]:
        return [(metadata, slots)]

    def split_keys(number: int) -> Metadata:
        return {
            Keys.Split.LLM_KV_SPLIT_NO: GGUFValue(number, GGUFValueType.UINT16),
            Keys.Split.LLM_KV_SPLIT_COUNT: GGUFValue(len(groups), GGUFValueType.UINT16),
            Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT: GGUFValue(len(slots), GGUFValueType.INT32),
        }

    return [({**({} if number else metadata), **split_keys(number)}, group) for number, group in enumerate(groups)]


def shard_names(name: str, count: int) -> list[str]:
    """Returns the names of the `count` files that stand for the one called `name`."""
    if count == 1:
        return [name]
    return [f"{name.removesuffix('.gguf')}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def shards_of(first: Path) -> list[Path]:
    found = SHARD_NAME.fullmatch(first.name)
    return [first.with_name(name) for name in shard_names(f"{found[1]}.gguf", int(found[2]))] if found else [first]
