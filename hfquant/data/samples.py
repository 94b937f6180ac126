"""Examples to calibrate or measure on, whatever file they came from."""

import hashlib
import json
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

LONGEST_NORMALISED = 100_000  # characters; splitting a text into words takes ten times its memory


class Call(NamedTuple):
    name: str
    arguments: Any  # a mapping, unless the data holds text that is not JSON
    id: str | None = None


class Turn(NamedTuple):
    role: str  # as chat templates name them: system, user, assistant or tool
    content: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    fields: Mapping[str, Any] = {}  # the message's other fields, such as `name` and `tool_call_id`

    @property
    def text(self) -> str:
        """Returns the turn as plain text, with a line of JSON for each tool call."""
        calls = (as_json({"name": call.name, "arguments": call.arguments}) for call in self.calls)
        return "\n".join(filter(None, [self.reasoning, self.content, *calls]))


@dataclass(frozen=True)
class Sample:
    """One input. `value` is a text, a media file's path or bytes, an image, a waveform, or a ready-made batch."""

    value: Any
    second: str | None = None  # the second text of a pair
    label: Any = None
    turns: tuple[Turn, ...] = ()  # a conversation, whose plain text is in `value`
    ids: tuple[str, str] | None = None  # (query id, passage id), if `label` is the relevance of `second` to `value`
    prompt: str | None = None  # the embedder's prompt that `value` begins with, once one is chosen
    template_arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)  # such as a chat's `tools`

    @property
    def has_label(self) -> bool:
        is_inside = isinstance(self.value, Mapping) and ("labels" in self.value or "label" in self.value)
        return self.label is not None or is_inside

    def digest(self) -> bytes:
        """Hashes the content of `value`, so that a copy under another file name has the same digest."""
        return hashlib.sha256(_content(self.value)).digest()


@dataclass(frozen=True)
class Samples:
    """The samples that were read from one source, with what the log and the card say about them."""

    name: str  # the source's name on a card, never a local path
    items: Sequence[Sample]
    built_in: bool = False
    columns: str = ""  # where in the file the inputs and the labels were found
    notes: tuple[str, ...] = ()  # what was skipped or left unread, each as a clause
    corpus: Mapping[str, str] = field(default_factory=dict)  # a BEIR folder's documents, by id
    unused: tuple[str, ...] = ()  # names of the records' parts that no sample holds, for the log only

    def __len__(self) -> int:
        return len(self.items)

    def noting(self, *notes: str) -> "Samples":
        return replace(self, notes=(*self.notes, *notes))

    def where(self, is_kept: Callable[[Sample], object]) -> "Samples":
        return replace(self, items=list(filter(is_kept, self.items)))

    def at_most(self, count: int) -> "Samples":
        """Returns a seeded random subset, in order. The first `count` would be biased in a file sorted by class."""
        if len(self) <= count:
            return self
        return replace(self, items=[self.items[i] for i in sorted(random.Random(0).sample(range(len(self)), count))])

    def split(self, every: int) -> tuple["Samples", "Samples"]:
        """Returns the samples to keep and the held-out ones, which are one in `every`."""
        most = [sample for i, sample in enumerate(self.items) if i % every != every - 1]
        return replace(self, items=most), replace(self, items=self.items[every - 1 :: every])

    def without(self, other: "Samples") -> "Samples":
        """Returns the samples that share no text with `other`. Relevance judgements are compared by their query alone.

        Dropping one passage would change that query's ranking, and a corpus is known before its queries are.
        """
        seen = {sample.digest() for sample in other.items}
        seen |= {Sample(sample.second).digest() for sample in other.items if sample.second}
        return self.where(lambda s: s.digest() not in seen and (s.ids or Sample(s.second).digest() not in seen))

    @property
    def has_text_labels(self) -> bool:
        labels = [sample.label for sample in self.labelled().items]
        return bool(labels) and all(isinstance(label, str) for label in labels)

    def labelled(self) -> "Samples":
        """Returns the samples that have a label. A ready-made batch may hold its labels among its tensors."""
        return self.where(lambda sample: sample.has_label)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def plain_text(turns: Sequence[Turn], template_arguments: Mapping[str, Any]) -> str:
    """Joins a conversation's tools and turns by line feeds, for a model that has no chat template."""
    tools = [as_json(template_arguments["tools"])] if "tools" in template_arguments else []
    return "\n".join([*tools, *(turn.text for turn in turns)])


def digest(value: Any) -> str:
    return hashlib.sha256(_content(value)).hexdigest()


def _content(value: Any) -> bytes:
    if isinstance(value, str):
        return (" ".join(value.split()) if len(value) <= LONGEST_NORMALISED else value).encode(errors="replace")
    if isinstance(value, Path):
        return value.read_bytes()
    if isinstance(value, bytes):
        return value
    if isinstance(value, torch.Tensor):
        data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        return repr((value.shape, value.dtype)).encode() + data
    if isinstance(value, Mapping):
        return _content(sorted(value.items(), key=lambda item: str(item[0])))
    if isinstance(value, list | tuple):
        return b"".join(hashlib.sha256(_content(part)).digest() for part in value)
    return np.asarray(value).tobytes() if hasattr(value, "__array_interface__") else repr(value).encode()
