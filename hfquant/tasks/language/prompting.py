"""How an encoder-decoder is told what to write: T5's task prefixes, and multilingual translators' language tokens."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hfquant.data.answers.parallel import Target
from hfquant.data.built_in.sources import ARTICLES, SENTENCES
from hfquant.data.samples import Samples

# NLLB and some Marian models name a language by three letters.
THREE_LETTERS = {
    "ar": "arb", "cs": "ces", "de": "deu", "en": "eng", "es": "spa", "fr": "fra", "hi": "hin", "it": "ita",
    "ja": "jpn", "ko": "kor", "nl": "nld", "pl": "pol", "pt": "por", "ro": "ron", "ru": "rus", "sv": "swe",
    "tr": "tur", "uk": "ukr", "vi": "vie", "zh": "zho",
}  # fmt: skip
LANGUAGE_TOKEN = re.compile(r"__[a-z]{2,3}__|[a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3}|>>\w+<<")
SHORTEST_ARTICLE = 300  # characters; a shorter source with a short target is more likely an instruction
OWN_PREFIX = re.compile(r"[A-Za-z][\w ]{2,60}:|>>\w+<<")


@dataclass(frozen=True)
class Prompt:
    """What tells an encoder-decoder its task: a prefix for the sources, or a pair of language tokens."""

    prefix: str = ""  # before each source
    languages: tuple[str, str] | None = None  # from and to, as the data or the model names them
    tokens: tuple[str, str] | None = None  # a multilingual model's tokens for those languages
    remark: str = ""  # what was done to the user's data, as a clause. Without one, the data is left as it is

    @property
    def source_language(self) -> str | None:
        """The source's language code, in the form that the tokenizer's `src_lang` takes."""
        return self.tokens[0].strip("_") if self.tokens else None


class Prompting:
    """Chooses a `Prompt` from a model's config and tokenizer, and from the user's data."""

    def __init__(self, config: Any, tokenizer: Any, first_tokens: Collection[int | None]) -> None:
        """`first_tokens` are the token ids that the generation config puts at the start of each output."""
        self.tokenizer, self.first_tokens = tokenizer, [token for token in first_tokens if isinstance(token, int)]
        tasks = getattr(config, "task_specific_params", None) or {}
        self.prefixes = {
            name: own["prefix"] for name, own in tasks.items() if isinstance(own, dict) and own.get("prefix")
        }

    @cached_property
    def language_tokens(self) -> list[str]:
        is_translator = any(hasattr(self.tokenizer, name) for name in ("src_lang", "source_lang"))
        return sorted(filter(LANGUAGE_TOKEN.fullmatch, self.tokenizer.get_vocab())) if is_translator else []

    @property
    def needs_languages(self) -> bool:
        """Whether the model translates into many languages, and its own files choose none."""
        if not self.is_multilingual:
            return False
        return not set(self.tokenizer.convert_ids_to_tokens(self.first_tokens)) & set(self.language_tokens)

    @property
    def is_multilingual(self) -> bool:
        """Whether the languages are chosen by a token at the start of the source, and one forced on the output."""
        return hasattr(self.tokenizer, "src_lang") and bool(self.language_tokens)

    @property
    def directions(self) -> list[tuple[str, str]]:
        """The (source, target) language pairs that the model says it translates."""
        named = (re.fullmatch(r"translation_(\w+)_to_(\w+)", name) for name in self.prefixes)
        own = [getattr(self.tokenizer, name, None) for name in ("source_lang", "target_lang")]
        return [(match[1], match[2]) for match in named if match] + ([(str(own[0]), str(own[1]))] if all(own) else [])

    def token(self, language: str) -> str | None:
        short = re.split(r"[-_]", language)[0]
        for code in (language.replace("-", "_"), short, THREE_LETTERS.get(short)):
            for token in self.language_tokens:
                if code in (token.strip("_<>"), token.strip("_<>").partition("_")[0]):
                    return token
        return None

    def for_languages(self, source: str, target: str) -> Prompt:
        languages, first, second = (source, target), self.token(source), self.token(target)
        if self.is_multilingual and first and second:
            remark = f"the source language is set to {first}, and each output is forced to begin with {second}"
            return Prompt(languages=languages, tokens=(first, second), remark=remark)
        prefix = self.prefixes.get(f"translation_{source[:2]}_to_{target[:2]}")
        prefix = prefix or (f"{second} " if second and second.startswith(">>") else "")
        return Prompt(prefix, languages)

    def defaults(self) -> list[Prompt]:
        """Returns the prompts to show the model with when no data says how it is used."""
        if self.needs_languages:
            return [self.for_languages("en", "de")]
        found = [Prompt(self.prefixes["summarization"])] if "summarization" in self.prefixes else []
        return found + [self.for_languages(*pair) for pair in self.directions[:1]] or [Prompt()]

    def for_data(self, samples: Samples) -> Prompt:
        """Returns the prompt that the samples need. At least one of them must have a `Target`."""
        items = [sample for sample in samples.items if isinstance(sample.label, Target)]
        target, sources = items[0].label, [sample.value for sample in items]
        prompt = self.for_languages(*target.languages) if target.languages else Prompt()
        length, written = sum(map(len, sources)), sum(len(sample.label.texts[0]) for sample in items)
        is_abridged = length > max(2 * written, SHORTEST_ARTICLE * len(items))
        is_summary = not target.languages and (target.is_summary or is_abridged)
        prefix = self.prefixes.get("summarization", "") if is_summary else prompt.prefix
        if not (self.prefixes or prefix):
            return prompt
        starts = [match[0] if (match := OWN_PREFIX.match(source)) else None for source in sources]
        known = [own for own in self.prefixes.values() if sources[0].startswith(own.strip())]
        if known or (all(starts) and len(set(starts)) == 1):  # the user's own prefix, which a card does not show
            return Prompt(known[0] if known else "", prompt.languages or self._languages_of(known))
        if prefix:
            return Prompt(prefix, prompt.languages, remark=f"each source is given the model's prefix {prefix!r}")
        usual = next(reversed(self.prefixes.values()))
        remark = f"no task prefix is added: if the model needs one, such as {usual!r}, begin each source with it"
        return Prompt(languages=prompt.languages, remark=remark)

    def _languages_of(self, prefixes: list[str]) -> tuple[str, str] | None:
        return next((pair for pair in self.directions if self.for_languages(*pair).prefix in prefixes), None)

    def generation_options(self, prompt: Prompt) -> dict[str, int]:
        """Returns the `generate` option that sets the output's language.

        The first mBART starts its decoder with the language's token. Other models write it after the start token.
        """
        if not prompt.tokens:
            return {}
        is_first_mbart = type(self.tokenizer).__name__.removesuffix("Fast") == "MBartTokenizer"
        name = "decoder_start_token_id" if is_first_mbart else "forced_bos_token_id"
        return {name: self.tokenizer.convert_tokens_to_ids(prompt.tokens[1])}

    def shown(self, prompt: Prompt) -> list[tuple[Prompt, str]]:
        """Returns a card's example sources, prefixed and each with its prompt: sentences to translate, or articles."""
        if not (prompt.languages or self.language_tokens):
            return [(prompt, prompt.prefix + text) for text in ARTICLES]
        source, target = prompt.languages or (str(getattr(self.tokenizer, "src_lang", "en")), "")
        codes = {code: short for short in SENTENCES for code in (short, THREE_LETTERS[short])}
        if (language := codes.get(re.split(r"[-_]", source)[0])) is None:
            language = "de" if prompt.tokens and target.startswith("en") else "en"
            prompt = self.for_languages(language, target) if prompt.tokens else prompt
        return [(prompt, prompt.prefix + text) for text in SENTENCES[language]]
