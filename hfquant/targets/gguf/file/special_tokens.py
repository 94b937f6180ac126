"""The tokens that a GGUF file names: those that llama.cpp puts around a text, and those that end a reply."""

from collections.abc import Mapping

from gguf import GGUFValue, Keys
from transformers import PreTrainedTokenizerBase

from hfquant.errors import InputError
from hfquant.source.client import Client
from hfquant.targets.gguf.file.header import Header, NotInLlamaCppError
from hfquant.targets.gguf.file.tokenizer import tokenizer_of
from hfquant.targets.gguf.file.vocabulary import SPACE, WORDPIECE

# llama.cpp stops at these whatever the file says.
KNOWN_STOPS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>", "<end_of_turn>")


def add_special_tokens(header: Header, client: Client, vocabulary: Mapping[str, GGUFValue], generates: bool) -> None:
    """Adds the ids of BOS, EOS and the other special tokens.

    `vocabulary` is the metadata that lists the file's tokens and names their algorithm.
    """
    if Keys.Tokenizer.LIST not in vocabulary or Keys.Tokenizer.MODEL not in vocabulary:
        raise InputError("The --gguf-base file has no tokenizer, so llama.cpp could read no text with it.")
    tokenizer, texts = tokenizer_of(client), vocabulary[Keys.Tokenizer.LIST].value
    is_wordpiece = vocabulary[Keys.Tokenizer.MODEL].value == WORDPIECE

    def usable(*ids: int | None) -> list[int]:
        return list(dict.fromkeys(index for index in ids if index is not None and 0 <= index < len(texts)))

    before, after = _surrounding_ids(tokenizer)
    counts = (1,) if is_wordpiece else (0, 1)
    if len(before) in counts and len(after) in counts:
        header.add_add_bos_token(bool(before))
        header.add_add_eos_token(bool(after))
    elif generates and before and not after and _template_writes(tokenizer, before):  # as GLM's does
        header.add_add_bos_token(False)
        opening = "".join(tokenizer.convert_ids_to_tokens(before))
        header.caveats.append(f"Begin a prompt with {opening} yourself, unless it goes through the chat template.")
    else:
        raise NotInLlamaCppError(
            f"its tokenizer puts {len(before)} tokens before a text and {len(after)} after it, and llama.cpp puts "
            f"{' or '.join(map(str, counts))} on each side"
        )

    # The token that llama.cpp appends is the one that the file calls EOS.
    stops = usable(*after, *(client.stop_ids if generates else [tokenizer.eos_token_id]))
    if generates and not stops:
        raise NotInLlamaCppError("it has no eos_token, and llama.cpp would stop at an ordinary token in its place")
    _require_same_texts(tokenizer, texts, usable(*before, *stops, *_template_ids(tokenizer)))
    for add, ids in (
        (
            header.add_bos_token_id,
            (*before, tokenizer.bos_token_id, getattr(client.config.get_text_config(), "bos_token_id", None), *stops),
        ),
        (header.add_eos_token_id, stops),
        (header.add_unk_token_id, (tokenizer.unk_token_id,)),
        (header.add_sep_token_id, after if is_wordpiece else (tokenizer.sep_token_id,)),
        (header.add_pad_token_id, (tokenizer.pad_token_id,)),
        (header.add_mask_token_id, (tokenizer.mask_token_id,)),
    ):
        for index in usable(*ids)[:1]:
            add(index)
    _add_further_stops(header, stops, texts)


def _add_further_stops(header: Header, stops: list[int], texts: list[str]) -> None:
    if len(stops) > 1:
        header.add_array("tokenizer.ggml.eos_token_ids", stops)  # Ollama's key, which llama.cpp does not read
    spare_keys = (header.add_eot_token_id, header.add_eom_token_id)
    unknown = [index for index in stops[1:] if texts[index] not in KNOWN_STOPS]
    if len(unknown) > len(spare_keys):
        raise NotInLlamaCppError(
            f"its eos_token_id lists {stops}, and a file can name only three that llama.cpp does not know",
            "Shorten the list in generation_config.json.",
        )
    for add, index in zip(spare_keys, unknown, strict=False):
        add(index)


def _surrounding_ids(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, is_special = encoded["input_ids"], encoded["special_tokens_mask"]
    text = [position for position, special in enumerate(is_special) if not special]
    if not text:
        raise NotInLlamaCppError("its tokenizer makes no token of the letter a")
    return ids[: text[0]], ids[text[-1] + 1 :]


def _template_writes(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> bool:
    return "".join(tokenizer.convert_ids_to_tokens(ids)) in str(tokenizer.chat_template or "")


def _template_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The special tokens that the chat template writes."""
    template, added = str(tokenizer.chat_template or ""), tokenizer.added_tokens_decoder
    return [index for index, token in added.items() if token.special and token.content in template]


def _require_same_texts(tokenizer: PreTrainedTokenizerBase, texts: list[str], ids: list[int]) -> None:
    """Raises unless the file spells these special tokens as the tokenizer does.

    A base file may have been made with another tokenizer, such as that of an adapter's base.
    """
    for index in ids:
        own = tokenizer.added_tokens_decoder.get(index)
        if own and own.special and own.content.replace(SPACE, " ").strip() != texts[index].replace(SPACE, " ").strip():
            raise InputError(
                f"Token {index} is {own.content!r:.80} in this model, and {texts[index]!r:.80} in the --gguf-base "
                "file. Make that file again, with this model's tokenizer."
            )
