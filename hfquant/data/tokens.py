"""Token ids, in every shape that a tokenizer returns, as batches for the model."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hfquant.data.samples import Sample
from hfquant.errors import InputError

# What a tokenizer can add for its caller, and no model takes.
BOOKKEEPING = {
    "assistant_masks",
    "length",
    "num_truncated_tokens",
    "offset_mapping",
    "overflow_to_sample_mapping",
    "overflowing_tokens",
    "special_tokens_mask",
}
LABELS = ("labels", "label")


def holds_ids(value: Any) -> bool:
    """Whether `value` is one or more sequences of ids: bare, under `input_ids`, or in a `tokenizers.Encoding`."""
    if isinstance(value, Mapping):
        return "input_ids" in value and not isinstance(value["input_ids"], str)
    return hasattr(value, "type_ids") or _ndim(value) in (1, 2)


def token_samples(value: Any, label: Any = None) -> list[Sample]:
    """Makes ready batches of token ids. A padded batch stays one batch, and ragged sequences get one each."""
    if hasattr(value, "type_ids"):
        value = {"input_ids": value.ids, "attention_mask": value.attention_mask, "token_type_ids": value.type_ids}
    given = value if isinstance(value, Mapping) else {"input_ids": value}
    fields = {name: field for name, field in given.items() if name not in BOOKKEEPING and field is not None}
    ids = fields.get("input_ids", [])
    if not hasattr(ids, "__len__") or not len(ids):
        return []
    if not (ndim := _ndim(ids)):
        raise InputError("input_ids must be whole numbers, as a tokenizer returns them.")
    is_tensor = isinstance(ids, Tensor) or (isinstance(ids, np.ndarray) and ids.dtype != object)
    if ndim == 2 and not is_tensor:
        each = {name: field for name, field in fields.items() if hasattr(field, "__len__") and len(field) == len(ids)}
        rows = ({name: field[i] for name, field in each.items()} for i in range(len(ids)))
        return [sample for row in rows for sample in token_samples(row)]

    arguments = {}
    for name, field in fields.items():
        if name in LABELS and (tensor := _tensor(field)) is None:
            label = field  # a class's name
        elif (tensor := _tensor(field)) is not None and (tensor.ndim or name in LABELS or ndim > 1):
            arguments[name] = tensor[None] if ndim == 1 else tensor  # one sequence's `idx` is no argument
    return [Sample(arguments, label=label)]


def _ndim(value: Any) -> int:
    """Returns the number of dimensions of nested integers, which may be ragged, or 0 for anything else."""
    if isinstance(value, Tensor):
        return 0 if value.is_floating_point() else value.ndim
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.ndim if value.dtype.kind in "iu" else 0
    if not isinstance(value, list | tuple | np.ndarray) or not len(value):
        return 0
    if isinstance(value[0], Integral):
        return 1
    inner = _ndim(next((row for row in value if not isinstance(row, list) or row), None))  # an empty text has no ids
    return inner and inner + 1


def _tensor(field: Any) -> Tensor | None:
    if not isinstance(field, Tensor):
        try:
            array = np.array(field.tolist() if isinstance(field, np.ndarray) and field.dtype == object else field)
        except ValueError:
            return None
        if array.dtype.kind not in "iufb":
            return None
        field = torch.from_numpy(array.astype(np.int64) if array.dtype.kind in "iu" else array)
    return field if field.is_floating_point() or field.dtype == torch.bool else field.long()
