"""Entities from the tags of words, and their F1, as CoNLL's script and seqeval's default mode define both."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from hfquant.tasks.metrics.scores import Score

PREFIXED = re.compile(r"([BIESLU])(?:[-_](.+))?")
BILOU = {"L": "E", "U": "S"}


class Entity(NamedTuple):
    kind: str
    start: int
    end: int  # one past its last word


@lru_cache
def split_tag(tag: str) -> tuple[str, str]:
    """Splits a tag into its prefix (B, I, E, S or O) and its entity type. A bare `PER` is `I-PER`."""
    if tag.upper() == "O":
        return "O", ""
    match = PREFIXED.fullmatch(tag.upper())
    return (BILOU.get(match[1], match[1]), match[2] or "") if match else ("I", tag.upper())


def entities(tags: Sequence[str]) -> list[Entity]:
    """Returns the entities that tags mark in IO, IOB1, BIO, BIOES or BILOU. An I after an O begins an entity."""
    found: list[Entity] = []
    is_open = False
    for i, (place, kind) in enumerate(map(split_tag, tags)):
        if is_open and place in "IE" and kind == found[-1].kind:
            found[-1] = found[-1]._replace(end=i + 1)
        elif place != "O":
            found.append(Entity(kind, i, i + 1))
        is_open = place in "BI"
    return found


def entity_f1(gold: Sequence[Sequence[str]], predicted: Sequence[Sequence[str]]) -> Score:
    """Scores micro-averaged F1. An entity is right if its type and both of its ends are."""
    pairs = [(set(entities(a)), set(entities(b))) for a, b in zip(gold, predicted, strict=True)]
    return Score.of([(len(a & b), len(a), len(b)) for a, b in pairs], _f1)


def _f1(rows: Tensor) -> float:
    right, expected, found = rows.sum(0).tolist()
    return 2 * right / max(1, expected + found)
