"""The texts that ship with hfquant, which were written for it.

In a `probe_KIND.txt`, lines of `%%` divide the passages. In the other files a text is a line, with \\n for a break.
"""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from hfquant.data.samples import Sample, Samples, Turn

KINDS = ("prose", "chat", "code", "maths", "languages")
SPEAKER = re.compile(r"(?m)^(System|User|Assistant): ")
BYTES_PER_TOKEN = 3.3  # on non-English text, English tokenizers get less than 3, and multilingual ones 4 or more


def built_in_text(name: str) -> Samples:
    """Returns built-in paragraphs. `name` is `probe` to measure on, or `calibration` to calibrate on."""
    return Samples(f"hfquant's {name} text", [Sample(_unescaped(line)) for line in _lines(name)], built_in=True)


def built_in_calibration(tokenizer: Any) -> Samples:
    """Returns an encoder's calibration texts, with other languages among them if its tokenizer is multilingual."""
    paragraphs, foreign = built_in_text("calibration"), _lines("calibration_languages")
    lines = _lines("calibration_english") + (foreign if _is_made_for(tokenizer, foreign) else [])
    return replace(paragraphs, items=[*paragraphs.items, *(Sample(_unescaped(line)) for line in lines)])


def _is_made_for(tokenizer: Any, texts: list[str]) -> bool:
    """Whether the tokenizer's vocabulary covers the texts: it gives few unknown tokens, and few tiny fragments."""
    ids = [token for row in tokenizer(texts, add_special_tokens=False, verbose=False).input_ids for token in row]
    known = len(ids) - ids.count(tokenizer.unk_token_id)
    return known >= 0.99 * len(ids) and len("".join(texts).encode()) >= BYTES_PER_TOKEN * len(ids)


def built_in_passages() -> dict[str, list[Sample]]:
    """Returns, for each of `KINDS`, longer texts to measure a language model on.

    Each conversation has a system turn, so that a template's own system prompt, which may be long, is left out.
    """
    texts = {kind: _read(f"probe_{kind}").rstrip("\n").split("\n%%\n") for kind in KINDS}
    return {kind: [Sample(text, turns=_turns(text)) for text in texts[kind]] for kind in KINDS}


def built_in_openings() -> dict[str, list[str]]:
    """Returns, for each of `KINDS`, the beginnings of texts for a language model to continue."""
    found = defaultdict(list, prose=[_unescaped(line)[:120].rpartition(" ")[0] for line in _lines("calibration")])
    for kind, _, text in (line.partition("\t") for line in _lines("openings")):
        found[kind].append(_unescaped(text))
    return found


def built_in_pairs() -> Samples:
    """Pairs each query with its answer, a related passage that is no answer, and the next query's two passages."""
    rows = [line.split("\t") for line in _lines("pairs")]
    pairs = zip(rows, rows[1:] + rows[:1], strict=True)
    items = [Sample(row[0], passage) for row, following in pairs for passage in row[1:] + following[1:]]
    return Samples("hfquant's probe queries", items)  # not `built_in`, which would have them split into sentences


def built_in_questions() -> Samples:
    """Pairs each question with its context. A line of the file is a context and its questions, split by tabs."""
    rows = (line.split("\t") for line in _lines("questions"))
    return Samples("hfquant's probe questions", [Sample(question, row[0]) for row in rows for question in row[1:]])


def _turns(text: str) -> tuple[Turn, ...]:
    _, *pieces = SPEAKER.split(text)
    return tuple(Turn(role.lower(), said.strip()) for role, said in zip(pieces[::2], pieces[1::2], strict=True))


def _read(name: str) -> str:
    return Path(__file__).with_name(f"{name}.txt").read_text(encoding="utf-8")


def _lines(name: str) -> list[str]:
    return list(filter(None, _read(name).splitlines()))


def _unescaped(line: str) -> str:
    return line.replace("\\n", "\n")
