"""Names the llama.cpp pre-tokenizer that splits text as a byte-level BPE tokenizer.json does.

A file holds only that name, and llama.cpp holds the regexes. The match is on the splits themselves, so a retrained or
extended vocabulary is recognised too.
"""

from dataclasses import dataclass
from typing import Any

from tokenizers.models import BPE

from hfquant.targets.gguf.file.header import USE_A_BASE_FILE, NotInLlamaCppError

Step = dict[str, Any]

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD, UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
DIGIT, THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = "|".join([CONTRACTIONS, LEAD + r"\p{L}+", THREE_DIGITS, SYMBOLS + r"[\r\n]*", SPACES])
QWEN2 = LLAMA3.replace(THREE_DIGITS, DIGIT)
QWEN35 = QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(SYMBOLS, r" ?[^\s\p{L}\p{M}\p{N}]+")
CASED_WORDS = (f"{LEAD}{UPPER}*{LOWER}+", f"{LEAD}{UPPER}+{LOWER}*")
TEKKEN = "|".join([*CASED_WORDS, DIGIT, SYMBOLS + r"[\r\n/]*", SPACES])
GPT4O = "|".join([*(f"{word}{CONTRACTIONS}?" for word in CASED_WORDS), THREE_DIGITS, SYMBOLS + r"[\r\n/]*", SPACES])
DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", DIGIT)
MATCH_EVERYTHING = (GPT2, LLAMA3, QWEN2, QWEN35, TEKKEN, GPT4O)


@dataclass(frozen=True)
class PreTokenizer:
    name: str
    splits: tuple[str, ...]  # applied in turn, each isolating its matches
    ignore_merges: bool = False  # whether a piece that is in the vocabulary is taken whole


PRE_TOKENIZERS = (
    PreTokenizer("gpt-2", (GPT2,)),
    PreTokenizer("smollm", (DIGIT, GPT2)),
    PreTokenizer("llama-bpe", (LLAMA3,), ignore_merges=True),
    PreTokenizer("dbrx", (LLAMA3,)),
    PreTokenizer("qwen2", (QWEN2,)),
    PreTokenizer("qwen35", (QWEN35,)),
    PreTokenizer("tekken", (TEKKEN,), ignore_merges=True),
    PreTokenizer("gpt-4o", (GPT4O,)),
    PreTokenizer("deepseek-coder", DEEPSEEK_CODER),
)


def steps(component: Step | None) -> list[Step]:
    """A normalizer or a pre-tokenizer as a flat list."""
    if not component:
        return []
    if component["type"] != "Sequence":
        return [component]
    members = component.get("normalizers") or component.get("pretokenizers") or []
    return [step for member in members for step in steps(member)]


def pre_tokenizer_name(definition: Step) -> str:
    *splitters, byte_level = steps(definition["pre_tokenizer"])
    if byte_level["type"] != "ByteLevel":
        raise NotInLlamaCppError(
            f"its pre-tokenizer has {byte_level['type']} after ByteLevel, which hfquant cannot write", USE_A_BASE_FILE
        )
    if byte_level.get("add_prefix_space"):
        raise NotInLlamaCppError(
            "its pre-tokenizer sets add_prefix_space, which hfquant cannot write for byte-level BPE", USE_A_BASE_FILE
        )
    splits = (*map(_split_pattern, splitters), *([GPT2] if byte_level.get("use_regex", True) else []))
    if not (matches := [known for known in PRE_TOKENIZERS if known.splits == splits]):
        raise NotInLlamaCppError(
            f"its pre-tokenizer splits by {list(splits)}, which matches none that hfquant knows in llama.cpp",
            USE_A_BASE_FILE,
        )
    ignore_merges = bool(definition["model"].get("ignore_merges"))
    for known in matches:
        if known.ignore_merges == ignore_merges:
            return known.name
    if _merges_reach_every_token(definition):
        return matches[0].name
    raise NotInLlamaCppError(
        f"its tokenizer has ignore_merges {ignore_merges}, and llama.cpp's {matches[0].name} has the opposite"
    )


def _split_pattern(step: Step) -> str:
    if step["type"] == "Digits" and step.get("individual_digits"):
        return DIGIT
    if step["type"] == "Split" and "Regex" in step["pattern"]:
        pattern = step["pattern"]["Regex"].replace("\r", r"\r").replace("\n", r"\n")
        keeps_only_matches = step["behavior"] == "Removed" and step.get("invert")
        if step["behavior"] == "Isolated" or (keeps_only_matches and pattern in MATCH_EVERYTHING):
            return pattern
    raise NotInLlamaCppError(f"its pre-tokenizer has the step {step}, which hfquant cannot write", USE_A_BASE_FILE)


def _merges_reach_every_token(definition: Step) -> bool:
    """Whether merging any token's characters gives that token, so that `ignore_merges` changes nothing."""
    vocabulary = definition["model"]["vocab"]
    merging = BPE(vocabulary, list(map(tuple, definition["model"]["merges"])))
    added = {token["content"] for token in definition.get("added_tokens", [])}
    return all(token in added or len(merging.tokenize(token)) == 1 for token in vocabulary)
