"""Reads the padding back from the 4-D masks that Gemma's vision-language models make for their language model."""

from typing import Any

import torch
from torch import Tensor

from hfquant.engine.errors import UnsupportedError


def padding_of(masks: dict[str, Any], window: int, batch: int, past: int, length: int) -> Tensor:
    """Returns the mask of [batch, keys] from which these follow, one for each layer type, if all are just causal."""
    if masks.keys() != {"full_attention", "sliding_attention"}:
        raise UnsupportedError("its attention masks are not one for full and one for sliding attention")
    keys, queries = torch.arange(past + length), torch.arange(past, past + length)[:, None]
    full = _seen(masks["full_attention"], batch, past, length, past + length)
    first = max(0, past - window + 1)  # transformers' sliding layers have dropped the keys before
    sliding = _seen(masks["sliding_attention"], batch, past, length, past + length - first)
    shown = full[:, -1:]  # the last query sees every key that is not padding
    causal = shown & (keys <= queries)
    if (full & (keys > queries)).any() or (sliding & (keys > queries)[:, first:]).any():
        raise UnsupportedError("the tokens of an image attend both ways. Only the prompt with the image is affected")
    if not (torch.equal(full, causal) and torch.equal(sliding, (causal & (keys > queries - window))[..., first:])):
        raise UnsupportedError("its attention masks hide more than padding. Pass one mask of [batch, keys]")
    return shown[:, 0]


def _seen(mask: Any, batch: int, past: int, length: int, keys: int) -> Tensor:
    """Returns bools of [batch, length, keys]. sdpa's masks are bools or else None, and eager attention's are added."""
    if mask is None and (length == 1 or not past):
        return torch.ones(batch, length, keys, dtype=torch.bool).tril(keys - length)
    if isinstance(mask, Tensor) and mask.is_cpu and mask.shape == (batch, 1, length, keys):
        if mask.dtype is torch.bool:
            return mask[:, 0]
        if mask.is_floating_point() and ((mask == 0) | (mask == torch.finfo(mask.dtype).min)).all():
            return mask[:, 0] == 0
    raise UnsupportedError("its attention masks are not as transformers makes them. Pass one mask of [batch, keys]")
