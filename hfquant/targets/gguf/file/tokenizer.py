"""A model's tokenizer as GGUF metadata, from the object that its client loads and not from tokenizer.json."""

import json
import re

from transformers import PreTrainedTokenizerBase

from hfquant.architectures.base import LlamaCpp
from hfquant.errors import InputError, some
from hfquant.source.client import Client
from hfquant.targets.gguf.file.header import Header, NotInLlamaCppError
from hfquant.targets.gguf.file.vocabulary import WORDPIECE, add_vocabulary

PHI3_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)
PHI3_TOKENS = ("<unk>", "<s>", "</s>", "<|endoftext|>")


def tokenizer_of(client: Client) -> PreTrainedTokenizerBase:
    try:
        return client.tokenizer
    except InputError as error:
        raise InputError(f"A GGUF file holds its tokenizer, and this model's cannot be loaded: {error}.") from None


def add_tokenizer(header: Header, client: Client, name: str, runtime: LlamaCpp) -> None:
    """Adds the vocabulary, and the model's name, which llama.cpp's tokenizer also reads."""
    tokenizer = tokenizer_of(client)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise NotInLlamaCppError(f"{type(tokenizer).__name__} tokenizes in Python, and has no tokenizer.json form")
    added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if index >= 0}
    definition, size = json.loads(tokenizer.backend_tokenizer.to_str()), client.config.get_text_config().vocab_size
    algorithm = add_vocabulary(header, definition, added, size, runtime.printed_tokens)
    header.add_name(name if algorithm == WORDPIECE else _name_for_stripping(header, name, tokenizer))


def _name_for_stripping(header: Header, name: str, tokenizer: PreTrainedTokenizerBase) -> str:
    """The model's name, changed so that llama.cpp strips whitespace after special tokens only where the source does.

    No key says that a token swallows the whitespace after it. llama.cpp assumes so if the name has "phi3" in it, and
    then also fails to load a vocabulary that lacks any of Phi-3's own tokens.
    """
    added = [token for token in tokenizer.added_tokens_decoder.values() if token.content != tokenizer.mask_token]
    by_text = {token.content: token for token in added}
    markers = [token for token in added if token.content not in PHI3_TOKENS]
    is_phi3 = bool(markers) and all(token.rstrip for token in markers) and by_text.keys() >= set(PHI3_TOKENS)
    if lost := [token for token in added if token.lstrip or token.single_word or (token.rstrip and not is_phi3)]:
        header.caveats.append(
            f"llama.cpp ignores lstrip, rstrip and single_word on {some(token.content for token in lost)}, so text "
            "that touches one may split differently."
        )
    if is_phi3:
        return name if PHI3_NAME.search(name) else f"{name} (Phi-3)"
    return PHI3_NAME.sub(r"\1 \2", name)
