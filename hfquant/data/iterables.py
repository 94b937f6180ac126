"""Data that comes from Python: lists, generators, Datasets, DataLoaders, data frames and single batches."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from itertools import chain, islice
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from hfquant.data.chats.messages import is_chat
from hfquant.data.columns import as_text, is_blank, plain_name
from hfquant.data.samples import Sample, Samples
from hfquant.data.tables import MAX_ROWS, holds_anything
from hfquant.data.tokens import holds_ids, token_samples
from hfquant.errors import InputError

MAX_SAMPLES = 1024  # the most images, clips or rows of tensors that are taken, since an iterable may be endless
BATCH_SIZE = 16


def take(data: Any, modality: str) -> tuple[list[Any], bool]:
    """Returns the items of `data` that are within the limits, and whether there were more."""
    is_text = modality == "text"
    if isinstance(data, Mapping | Tensor) or (is_text and _is_one_item(data)):
        return [data], False
    if hasattr(data, "columns") and hasattr(data, "to_dict"):
        return data.head(MAX_ROWS).to_dict("records"), len(data) > MAX_ROWS
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise InputError(f"Data must be a path, a URL, a dataset's id or an iterable, not a {type(data).__name__}.")
    if isinstance(data, Dataset) and hasattr(data, "__len__") and len(data):
        # Spread over the whole of it, since datasets are often sorted by class.
        size, is_ready = len(data), _tensor_in(data[0]) is not None
        is_raw_text = is_text and not is_ready and not holds_ids(data[0])
        places = range(0, size, -(-size // (MAX_ROWS if is_raw_text else MAX_SAMPLES)))
        items = [data[i] for i in places]
        return _collated(items, is_text) if is_ready else items, len(places) < size
    rest = iter(data)
    first = list(islice(rest, 1))
    if isinstance(data, Dataset) and first and _tensor_in(first[0]) is not None:
        items = [*first, *islice(rest, MAX_SAMPLES)]
        return _collated(items[:MAX_SAMPLES], is_text), len(items) > MAX_SAMPLES
    if first and (tensor := _tensor_in(first[0])) is not None:
        is_batch = tensor.ndim > (1 if is_text else 0)
        count = max(1, MAX_SAMPLES // max(1, len(tensor) if is_batch else 1))
    else:
        count = MAX_ROWS if is_text and not (first and _is_only_ids(first[0])) else MAX_SAMPLES
    items = list(islice(chain(first, rest), count))
    if isinstance(data, Sized) and not isinstance(data, DataLoader):
        return items, len(data) > count
    return items, len(items) == count  # an iterator is not asked for one more item, which its owner would lose


def count_inputs(samples: Samples) -> int:
    """Counts the texts, images or clips. A ready-made batch is one sample, and counts as all of its rows."""
    tensors = (_tensor_in(sample.value) for sample in samples.items)
    return sum(len(tensor) if tensor is not None and tensor.ndim else 1 for tensor in tensors)


def records(items: list[Any], modality: str) -> list[dict[str, Any]] | None:
    """Returns the items as rows of a table if they are chats or records with named fields, and None otherwise."""
    if not items or (modality == "text" and _is_only_ids(items[0])):
        return None
    if is_chat(items[0]):
        return [{"messages": list(item)} for item in items]
    if not isinstance(items[0], Mapping) or _tensor_in(items[0]) is not None:
        return None
    return [row for item in items for row in _unbatched(item)]


def samples(item: Any, modality: str, unused: set[str]) -> list[Sample]:
    """Returns the samples in one item of an iterable, and names in `unused` what they leave out of a tuple."""
    if is_blank(item) or (isinstance(item, list | tuple) and not item):
        return []
    if isinstance(item, str | PathLike):
        value = as_text(item) if modality == "text" else Path(item)
        return [Sample(value)] if value else []
    if modality == "text" and _is_labelled_ids(item):
        unused.update(extra_items(item, 2))
        return token_samples(item[0], item[1] if len(item) > 1 else None)
    if modality == "text" and holds_ids(item):
        return token_samples(item)
    if not isinstance(item, list | tuple):
        return [Sample(item)]
    if all(isinstance(part, str) for part in item) and (isinstance(item, list) or len(item) != 2):
        return [sample for part in item for sample in samples(part, modality, unused)]  # a DataLoader's batch
    if isinstance(item[0], list | tuple) and isinstance(item[0][0], str):  # the same, a column at a time
        return [sample for row in zip(*item, strict=True) for sample in samples(tuple(row), modality, unused)]
    second = item[1] if len(item) > 1 and isinstance(item[0], str) and isinstance(item[1], str) else None
    inputs = 1 if second is None else 2
    unused.update(extra_items(item, inputs + 1))
    return [Sample(item[0], second, item[inputs] if item[inputs:] and not is_blank(item[inputs]) else None)]


def extra_items(item: Sequence[Any], used: int) -> list[str]:
    """Names the items of a tuple that come after the first `used` and hold anything."""
    return [f"the tuples' item [{i}]" for i in range(used, len(item)) if holds_anything(item[i])]


def _is_one_item(data: Any) -> bool:
    """Whether text data is one tokenized text or one chat, and not a collection of them."""
    is_sequence = isinstance(data, list | tuple) or getattr(data, "ndim", 0) == 1
    has_ids = is_sequence and isinstance(next(iter(data), None), Integral)
    return has_ids or hasattr(data, "type_ids") or is_chat(data)


def _is_only_ids(item: Any) -> bool:
    """Whether an item is token ids alone. One that also has its text, as after `datasets.map`, is a table's row."""
    if not isinstance(item, Mapping):
        return holds_ids(item)
    firsts = (value[0] if isinstance(value, list) and value else value for value in item.values())
    return holds_ids(item) and not any(isinstance(value, str | Mapping) for value in firsts)


def _is_labelled_ids(item: Any) -> bool:
    """Whether an item is a tuple (ids, label), or a DataLoader's [ids, labels]."""
    if not isinstance(item, list | tuple) or not holds_ids(item[0]):
        return False
    return (
        isinstance(item, tuple)
        or isinstance(item[0], Mapping)
        or getattr(item[0], "ndim", 1) > 1
        or not holds_ids(item[-1])
    )


def _collated(items: list[Any], is_text: bool) -> list[Any]:
    """Stacks a Dataset's items into batches. Token ids stay apart if they differ in length or are batches already."""
    shapes = {tensor.shape for item in items if (tensor := _tensor_in(item)) is not None}
    if is_text and (len(shapes) > 1 or len(next(iter(shapes))) > 1):
        return items
    return [default_collate(items[start : start + BATCH_SIZE]) for start in range(0, len(items), BATCH_SIZE)]


def _unbatched(record: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Splits a DataLoader's batch, which holds a list under each key, into rows. Any other record is one row.

    A sentence's words with their tags look like a batch too, and are told by their name.
    """
    columns = [value.tolist() if hasattr(value, "tolist") else value for value in record.values()]
    is_batch = all(isinstance(column, list) and column and not isinstance(column[0], dict) for column in columns)
    is_sentence = is_batch and any(
        plain_name(str(key)) in ("tokens", "words") and isinstance(column[0], str)
        for key, column in zip(record, columns, strict=True)
    )
    if is_batch and not is_sentence and len(set(map(len, columns))) == 1:
        return [dict(zip(record, row, strict=True)) for row in zip(*columns, strict=True)]
    return [{key: _plain(value) for key, value in record.items()}]


def _plain(cell: Any) -> Any:
    """Turns a NumPy array of objects, which is how a data frame holds a chat, into a list."""
    return cell.tolist() if isinstance(cell, np.ndarray) and cell.dtype == object else cell


def _tensor_in(item: Any) -> Tensor | None:
    """Returns the first tensor of an item that is ready for the model, and None if it needs preprocessing."""
    if isinstance(item, Mapping):
        is_ready = item and all(isinstance(value, Tensor) for value in item.values())
        return next(iter(item.values())) if is_ready else None
    first = item[0] if isinstance(item, list | tuple) and item else item
    return first if isinstance(first, Tensor) else None
