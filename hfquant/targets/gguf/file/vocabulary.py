"""A tokenizer's tokens, for whichever of llama.cpp's algorithms reproduces it."""

import re
from base64 import b64decode
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass

from gguf import TokenType
from tokenizers import AddedToken
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer

from hfquant.errors import some
from hfquant.targets.gguf.file.header import USE_A_BASE_FILE, Header, NotInLlamaCppError
from hfquant.targets.gguf.file.pre_tokenizers import Step, pre_tokenizer_name, steps

SPACE = "▁"  # SentencePiece's mark for a space
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
LOWEST_SCORE = -1e9
BYTE_LEVEL, SENTENCEPIECE, WORDPIECE, UNIGRAM = "gpt2", "llama", "bert", "t5"  # llama.cpp's names for the algorithms
GEMMA4 = "gemma4"  # BPE by its merges, on text whose spaces are marked as in SentencePiece


@dataclass
class Vocabulary:
    """The text and the type of each token, with one entry for each row of the embedding."""

    texts: list[str]
    types: list[TokenType]


def add_vocabulary(
    header: Header, definition: Step, added: dict[int, AddedToken], size: int, printed: Container[str] = ()
) -> str:
    """Adds the tokens and their algorithm's settings, and returns llama.cpp's name for that algorithm.

    `definition` is a tokenizer.json as the installed `tokenizers` writes it, with no key left out. `size` counts
    the embedding's rows. llama.cpp hides special tokens in a reply, apart from those in `printed`.
    """
    algorithm = _algorithm(definition)
    algorithm = GEMMA4 if algorithm == SENTENCEPIECE and header.arch == GEMMA4 else algorithm
    vocabulary = _vocabulary(definition["model"], added, size)
    for index, token in added.items():
        if token.content in printed and index < size:
            vocabulary.types[index] = TokenType.USER_DEFINED
    header.add_tokenizer_model(algorithm)
    header.add_tokenizer_pre(pre_tokenizer_name(definition) if algorithm == BYTE_LEVEL else "default")
    adapt = {BYTE_LEVEL: _byte_level, SENTENCEPIECE: _sentencepiece, WORDPIECE: _wordpiece, UNIGRAM: _unigram}
    adapt.get(algorithm, _sentencepiece)(header, definition, vocabulary)
    if algorithm == GEMMA4:
        header.add_token_merges([f"{left} {right}" for left, right in definition["model"]["merges"]])
    if repeated := [text for text, count in Counter(vocabulary.texts).items() if count > 1]:
        raise NotInLlamaCppError(f"its vocabulary repeats {some(map(repr, repeated))}, which llama.cpp cannot load")
    header.add_token_list(vocabulary.texts)
    header.add_token_types([int(kind) for kind in vocabulary.types])
    return algorithm


def _algorithm(definition: Step) -> str:
    model = definition["model"]
    if (kind := model["type"]) == "BPE":
        for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if model.get(option):
                raise NotInLlamaCppError(
                    f"its BPE tokenizer sets {option}, which hfquant cannot write", USE_A_BASE_FILE
                )
        is_byte_level = any(step["type"] == "ByteLevel" for step in steps(definition["pre_tokenizer"]))
        return BYTE_LEVEL if is_byte_level else SENTENCEPIECE
    if kind not in ("WordPiece", "Unigram"):
        raise NotInLlamaCppError(f"it has a {kind} tokenizer, which hfquant cannot write", USE_A_BASE_FILE)
    return WORDPIECE if kind == "WordPiece" else UNIGRAM


def _vocabulary(model: Step, added: dict[int, AddedToken], size: int) -> Vocabulary:
    """The tokens of a tokenizer.json's `model`, with the added ones.

    Rows with no token get a placeholder. Added tokens with no row are left out: the model cannot read them.
    """
    entries = model["vocab"]
    ids = entries.items() if isinstance(entries, dict) else [(text, index) for index, (text, _) in enumerate(entries)]
    vocabulary = Vocabulary([f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size)
    for text, index in ids:
        if index < size:
            vocabulary.texts[index], vocabulary.types[index] = text, TokenType.NORMAL
        elif index not in added:
            raise NotInLlamaCppError(f"its tokenizer has the id {index}, but its embedding has only {size} rows")
    for index, token in added.items():
        if index < size:
            vocabulary.texts[index] = token.content
            vocabulary.types[index] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    return vocabulary


def _unsupported(step: Step, algorithm: str) -> NotInLlamaCppError:
    shown = {key: value for key, value in step.items() if key != "precompiled_charsmap"}
    cause = f"its tokenizer has the step {shown}, which hfquant cannot map to llama.cpp's {algorithm} tokenizer"
    return NotInLlamaCppError(cause, USE_A_BASE_FILE)


def _byte_level(header: Header, definition: Step, vocabulary: Vocabulary) -> None:
    for step in steps(definition["normalizer"]):
        if step["type"] != "NFC":
            raise _unsupported(step, "byte-level BPE")
        header.add_bool("tokenizer.ggml.normalizer.nfc", True)
        header.caveats.append("Older builds of llama.cpp do not normalize text to NFC, as the source's tokenizer does.")
    if not (merges := definition["model"]["merges"]):
        raise NotInLlamaCppError("its BPE tokenizer has no merges")
    header.add_token_merges([f"{left} {right}" for left, right in merges])


def _sentencepiece(header: Header, definition: Step, vocabulary: Vocabulary) -> None:
    """Adapts the vocabulary to llama.cpp's SentencePiece tokenizer.

    llama.cpp joins the neighbours that make the highest-scoring token, so a token scores minus its merge's rank.
    """
    model = definition["model"]
    header.add_add_space_prefix(_prefixes_space(header, definition, vocabulary))
    known = model["vocab"]
    # Gemma 2 has a plain tab in place of <0x09>. Bytes from 0xF5 never occur in UTF-8.
    has_bytes = all(f"<0x{byte:02X}>" in known or (byte < 0x80 and chr(byte) in known) for byte in range(0xF5))
    if not (model.get("byte_fallback") and has_bytes):
        raise NotInLlamaCppError("its BPE tokenizer has no byte_fallback, and llama.cpp fails on unknown characters")
    if model.get("ignore_merges"):
        raise NotInLlamaCppError("it sets ignore_merges, which llama.cpp's SentencePiece tokenizer lacks")

    scores: dict[str, float] = {}
    for rank, (left, right) in enumerate(model["merges"]):
        scores.setdefault(left + right, -float(rank))
    for index, text in enumerate(vocabulary.texts):
        if BYTE_TOKEN.fullmatch(text):
            vocabulary.types[index] = TokenType.BYTE
        elif text == model.get("unk_token"):
            vocabulary.types[index] = TokenType.UNKNOWN
        elif vocabulary.types[index] == TokenType.USER_DEFINED and SPACE in text:
            # llama.cpp matches and prints a user-defined token as it stands, so Gemma's "▁▁" would not be two spaces.
            if text in scores:
                vocabulary.types[index] = TokenType.NORMAL
            elif text in known:
                vocabulary.texts[index] = text.replace(SPACE, " ")
    header.add_token_scores([scores.get(text, LOWEST_SCORE) for text in vocabulary.texts])


def _prefixes_space(header: Header, definition: Step, vocabulary: Vocabulary) -> bool:
    """Whether SentencePiece-style BPE puts a space before the text. It must do no more than that and mark spaces."""
    marks = prefixes = False
    for step in (*steps(definition["normalizer"]), *steps(definition["pre_tokenizer"])):
        if step == {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}:
            marks = True
        elif step == {"type": "Prepend", "prepend": SPACE}:
            prefixes = True
        elif step["type"] == "Metaspace" and step["replacement"] == SPACE:
            if step["split"]:
                _require_single_words(vocabulary)
            marks = True
            if step["prepend_scheme"] != "never":
                prefixes = True
                header.caveats.append(
                    "llama.cpp puts a space before a text, and after each special token, in places where this "
                    "tokenizer puts none. Prompts can differ by that space, as in every GGUF file of this model."
                )
        elif not (marks and step["type"] == "Split" and step["pattern"] == {"String": " "} and not step["invert"]):
            raise _unsupported(step, "SentencePiece")  # Gemma's Split is idle: no space is left to split at
    if not marks:
        raise NotInLlamaCppError(f"its BPE tokenizer is neither byte-level nor marks spaces with {SPACE}")
    return prefixes


def _require_single_words(vocabulary: Vocabulary) -> None:
    """Raises if a token reaches across a space.

    llama.cpp does not split at spaces first. That is the same so long as no token reaches across one.
    """
    for text, kind in zip(vocabulary.texts, vocabulary.types, strict=True):
        if kind == TokenType.NORMAL and SPACE in text[1:]:
            raise NotInLlamaCppError(f"its tokenizer splits at spaces, and llama.cpp would join {text!r} across one")


def _wordpiece(header: Header, definition: Step, vocabulary: Vocabulary) -> None:
    """Adapts the vocabulary to llama.cpp's WordPiece tokenizer.

    llama.cpp marks the tokens that start a word, where WordPiece marks those that continue one.
    """
    normalizers, splitters = steps(definition["normalizer"]), steps(definition["pre_tokenizer"])
    lowers_first = normalizers[:1] == [{"type": "Lowercase"}]  # as sentence-transformers' do_lower_case does
    normalizers = normalizers[lowers_first:]
    if (kinds := [step["type"] for step in (*normalizers, *splitters)]) != ["BertNormalizer", "BertPreTokenizer"]:
        raise NotInLlamaCppError(
            f"its WordPiece tokenizer has the steps {kinds}, and hfquant writes only BERT's", USE_A_BASE_FILE
        )
    options = dict(normalizers[0])
    options["strip_accents"] = options["lowercase"] if options["strip_accents"] is None else options["strip_accents"]
    options["lowercase"] |= lowers_first
    if kept := [option for option in ("lowercase", "strip_accents") if not options[option]]:
        for option in ("lowercase", "strip_accents"):
            header.add_bool(f"tokenizer.ggml.normalizer.{option}", bool(options[option]))
        header.caveats.append(
            f"Its tokenizer turns {' and '.join(kept)} off. That needs a llama.cpp which reads "
            f"tokenizer.ggml.normalizer.{kept[0]}. Build 9222 and Ollama 0.24 do not, and give wrong vectors."
        )
    for option in ("handle_chinese_chars", "clean_text"):
        if not options[option]:
            raise NotInLlamaCppError(f"its tokenizer turns {option} off, and llama.cpp's WordPiece always has it on")
    header.caveats.append(
        "llama.cpp's WordPiece strips accents in its own way. Korean, Indic scripts and text with combining marks get "
        "other tokens than in transformers, as in every GGUF file of this model."
    )
    continuation = definition["model"].get("continuing_subword_prefix", "##")
    for index, text in enumerate(vocabulary.texts):
        if vocabulary.types[index] == TokenType.NORMAL:
            continues = text.startswith(continuation) and text != continuation
            vocabulary.texts[index] = text.removeprefix(continuation) if continues else SPACE + text
    if words := [token for token in definition["added_tokens"] if not token["special"] and token["normalized"]]:
        _add_words(header, {token["id"]: token["content"] for token in words}, vocabulary, options)


def _add_words(header: Header, words: dict[int, str], vocabulary: Vocabulary, options: Step) -> None:
    """Words that were added to a WordPiece vocabulary, which transformers finds in any case and anywhere in a text.

    llama.cpp can find a token in any case if it starts a word, or anywhere if the case is the same. A plain word is
    given the first. One with punctuation or a space in it spans llama.cpp's words, so it is left with the second.
    """
    taken = set(vocabulary.texts)
    normalizer = BertNormalizer(strip_accents=options["strip_accents"], lowercase=options["lowercase"])
    for index, text in words.items():
        pieces = BertPreTokenizer().pre_tokenize_str(normalizer.normalize_str(text))
        if index < len(vocabulary.texts) and len(pieces) == 1 and (word := SPACE + pieces[0][0]) not in taken:
            vocabulary.texts[index], vocabulary.types[index] = word, TokenType.NORMAL
            taken.add(word)
    header.caveats.append(
        f"llama.cpp finds the words that were added to the vocabulary ({some(words.values())}) where they stand "
        "alone. It can miss one inside a longer word, and one with punctuation or a space if its case differs."
    )


def _unigram(header: Header, definition: Step, vocabulary: Vocabulary) -> None:
    model, charsmap, collapses, scheme = definition["model"], b"", False, None
    if model.get("byte_fallback"):
        raise NotInLlamaCppError("it sets byte_fallback, which llama.cpp's Unigram tokenizer lacks")
    for step in (*steps(definition["normalizer"]), *steps(definition["pre_tokenizer"])):
        if step["type"] == "Precompiled":
            charsmap = b64decode(step["precompiled_charsmap"] or "")
        elif step["type"] == "Replace" and step["pattern"] == {"Regex": " {2,}"} and step["content"] in (" ", SPACE):
            collapses = True
        elif step["type"] in ("WhitespaceSplit", "Strip") and charsmap:  # the map turns other whitespace into spaces
            collapses = collapses or step["type"] == "WhitespaceSplit"
        elif step["type"] == "Metaspace" and step["replacement"] == SPACE:
            scheme = step["prepend_scheme"]
            if step["split"]:
                _require_single_words(vocabulary)
        else:
            raise _unsupported(step, "Unigram")
    if scheme is None:
        raise NotInLlamaCppError("its Unigram tokenizer has no Metaspace step, which llama.cpp always applies")
    header.add_add_space_prefix(scheme != "never")
    header.add_remove_extra_whitespaces(collapses)
    if charsmap:
        header.add_precompiled_charsmap(charsmap)
    if model["unk_id"] is not None:
        vocabulary.types[model["unk_id"]] = TokenType.UNKNOWN
    scores = [float(score) for _, score in model["vocab"]][: len(vocabulary.texts)]
    padding = [0.0 if kind != TokenType.UNUSED else LOWEST_SCORE for kind in vocabulary.types[len(scores) :]]
    header.add_token_scores(scores + padding)
