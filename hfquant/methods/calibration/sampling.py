"""Calibration text that a language model writes itself, as in LLM-QAT (Liu et al., 2023, arXiv:2305.17888).

GPTQ moves error into the input directions that its data leaves unused, so narrow data harms every other kind of text.
A model's own samples are broad, if their openings are: prose, chats through its template, code, maths and languages.
"""

import random
from collections.abc import Iterator
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel

from hfquant.common.progress import Meter
from hfquant.common.ranks import Ranks
from hfquant.data.built_in import built_in_openings
from hfquant.data.samples import Sample, Turn
from hfquant.engine.runner import KV_CACHE_BITS
from hfquant.formats.base import ceil_div, split_columns
from hfquant.tasks import Batch
from hfquant.tasks.inputs.modalities import Text
from hfquant.tasks.language.causal import generate

LENGTH = 256  # tokens in a sample
KINDS = ("prose", "chat", "languages", "code", "prose", "maths", "chat", "languages", "prose", "code")  # in turn
KV_CACHE_BYTES = 1300 << 20  # the KV cache's budget, which decides how many samples are written at once
FEWEST_AT_ONCE, MOST_AT_ONCE = 12, 96  # in between, a multiple of the fewest: the tokens that the kernels take together
BUCKET = 256  # tokens of the vocabulary
PLAIN = {  # generation settings that override the model's own generation config
    **dict.fromkeys(("eos_token_id", "stop_strings", "forced_eos_token_id", "max_time")),
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
    "use_cache": True,
}


def openings(inputs: Text, tokens: int) -> Tensor:
    """Returns ids of [samples, length], enough for `tokens`. Each row is an opening, then -1 where the model writes.

    More tokens only add rows, so a small set is the start of a large one.
    """
    length = min(LENGTH, inputs.limit)
    given = torch.full((ceil_div(tokens, length), length), -1)
    for row, ids in zip(given, _opening_ids(inputs), strict=False):
        ids = ids[: max(1, length // 2)]
        row[: len(ids)] = torch.tensor(ids)
    return given


def _opening_ids(inputs: Text) -> Iterator[list[int]]:
    shuffled = {kind: random.Random(0).sample(texts, len(texts)) for kind, texts in built_in_openings().items()}
    texts = {kind: cycle(some) for kind, some in shuffled.items()}
    for kind in cycle(KINDS):
        text, chat = next(texts[kind]), None
        if kind == "chat":  # it stops after the user's turn, and the model opens its own
            chat = inputs.chat_text(Sample(text, turns=(Turn("user", text),)))
            text = chat or f"User: {text}\nAssistant:"
        ids = inputs.processor(text, add_special_tokens=False, verbose=False).input_ids
        yield ids if ids[:1] == inputs.start_ids else inputs.start_ids + ids


@torch.no_grad()
def complete(model: PreTrainedModel, given: Tensor, ranks: Ranks = Ranks()) -> Tensor:  # noqa: B008
    """Fills in the rows of `openings`. A row goes on past an end-of-text token.

    Tokens are drawn from the whole distribution. Top-k text reads better, but real text is full of unlikely tokens.
    """
    bits = getattr(model, KV_CACHE_BITS, torch.finfo(model.dtype).bits)
    at_once = samples_at_once(model.config, bits)
    # Drawn beforehand, so that a sample does not depend on those beside it.
    draws = torch.rand(given.shape, generator=torch.Generator().manual_seed(0))
    count = min(len(given), ranks.count * ceil_div(len(given), at_once * ranks.count))
    groups = ranks.share(list(zip(given.tensor_split(count), draws.tensor_split(count), strict=True)))
    with Meter(
        f"Sampling {given.numel():,} tokens from the model to calibrate on", len(groups) * given.shape[1]
    ) as meter:
        own = [_complete_together(model, *group, meter) for group in groups]
    return torch.cat(ranks.join_shares(own))


def memory(config: Any, weights: int, bits: int) -> int:
    """Estimates the bytes for sampling with weights and a KV cache of that many bits. A growing cache is copied."""
    return weights * bits // 8 + 2 * samples_at_once(config, bits) * kv_cache_bytes(config, bits)


def kv_cache_bytes(config: Any, bits: int) -> int:
    """Estimates the KV cache of one whole sample."""
    config = config.get_text_config()
    width = getattr(config, "hidden_size", 1)
    heads, kv_heads = (getattr(config, name, None) for name in ("num_attention_heads", "num_key_value_heads"))
    if isinstance(heads, int) and isinstance(kv_heads, int) and 0 < kv_heads < heads:
        width = ceil_div(width * kv_heads, heads)
    return LENGTH * 2 * getattr(config, "num_hidden_layers", 1) * width * bits // 8


def samples_at_once(config: Any, bits: int) -> int:
    fitting = KV_CACHE_BYTES // kv_cache_bytes(config, bits) // FEWEST_AT_ONCE * FEWEST_AT_ONCE
    return min(max(fitting, FEWEST_AT_ONCE), MOST_AT_ONCE)


def _complete_together(model: PreTrainedModel, given: Tensor, draws: Tensor, meter: Meter) -> Tensor:
    """Completes rows as one batch. Openings are fed a token at a time too, so that no row needs padding."""

    def choose(ids: Tensor, scores: Tensor) -> Tensor:
        """Processes logits so that greedy decoding picks the opening's next token, or else the sampled one."""
        wanted, draw = (tensor[:, ids.shape[1], None].to(ids.device) for tensor in (given, draws))
        meter.advance()
        return scores.scatter_(1, torch.where(wanted < 0, _drawn(scores.softmax(1), draw), wanted), torch.inf)

    first = Batch({"input_ids": given[:, :1], "attention_mask": torch.ones_like(given[:, :1])})
    processors = LogitsProcessorList([choose])
    return generate(model, first, given.shape[1] - 1, exactly=False, logits_processor=processors, **PLAIN).cpu()


def _drawn(probabilities: Tensor, draw: Tensor) -> Tensor:
    """Returns where each row's running sum passes its draw. It finds the bucket first, since running sums are slow."""
    buckets = split_columns(probabilities, BUCKET)
    totals = buckets.sum(2)
    ends = totals.cumsum(1)
    bucket = torch.searchsorted(ends, draw * ends[:, -1:], right=True).clamp_(max=ends.shape[1] - 1)
    inside, left = (
        buckets.take_along_dim(bucket[:, :, None], 1)[:, 0],
        draw * ends[:, -1:] - (ends - totals).gather(1, bucket),
    )
    place = torch.searchsorted(inside.cumsum(1), left, right=True).clamp_(max=BUCKET - 1)
    return (bucket * BUCKET + place).clamp_(max=probabilities.shape[1] - 1)


def as_batches(ids: Tensor, tokens_per_batch: int) -> list[Batch]:
    return [Batch({"input_ids": rows}) for rows in ids.split(max(1, tokens_per_batch // ids.shape[1]))]
