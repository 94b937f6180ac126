"""A model's tokenizer as GGUF metadata: the vocabulary, the special tokens and the chat template."""

import json
import re
from pathlib import Path

from gguf import GGUFWriter
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import is_protobuf_available

from hfquant.checkpoint.reader import read_json
from hfquant.common.progress import log
from hfquant.errors import InputError, some
from hfquant.exports.gguf.pre_tokenizers import Step
from hfquant.exports.gguf.refusal import NotInLlamaCppError
from hfquant.exports.gguf.vocabulary import WORDPIECE, add_vocabulary

# llama.cpp stops at these whatever the file says.
KNOWN_STOPS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>", "<end_of_turn>")
PHI3_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)
PHI3_TOKENS = ("<unk>", "<s>", "</s>", "<|endoftext|>")


def add_tokenizer(header: GGUFWriter, folder: Path, config: PreTrainedConfig, name: str, generates: bool) -> str:
    """Also adds the model's name, which llama.cpp's tokenizer reads. Returns the name of the algorithm."""
    tokenizer = _load(folder)
    added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if index >= 0}
    algorithm = add_vocabulary(header, _definition(folder, tokenizer), added, config.vocab_size)
    header.add_name(name if algorithm == WORDPIECE else _name_for_stripping(name, tokenizer))
    _add_special_tokens(header, folder, config, tokenizer, algorithm, generates)
    if isinstance(template := tokenizer.chat_template, dict):
        template = [{"name": key, "template": text} for key, text in template.items()]
    if template:
        header.add_chat_template(template)
    return algorithm


def _load(folder: Path) -> PreTrainedTokenizerBase:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        needs_protobuf = any(folder.glob("*.model")) and not is_protobuf_available()  # transformers blames tiktoken
        cause = "a SentencePiece model is read with the protobuf package. Install it." if needs_protobuf else error
        raise InputError(f"A GGUF file holds its tokenizer, and this model's cannot be loaded: {cause}") from None
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:  # with no files, transformers builds an empty one
        raise InputError("A GGUF file holds its tokenizer, and this model has none. Add its tokenizer.json.")
    return tokenizer


def _definition(folder: Path, tokenizer: PreTrainedTokenizerBase) -> Step:
    """tokenizer.json where there is one: transformers' classes replace its steps with their own family's."""
    if (folder / "tokenizer.json").is_file():
        return {"normalizer": None, "pre_tokenizer": None} | read_json(folder / "tokenizer.json")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise NotInLlamaCppError(f"it has no tokenizer.json, and {type(tokenizer).__name__} cannot make one")
    return json.loads(tokenizer.backend_tokenizer.to_str())


def _name_for_stripping(name: str, tokenizer: PreTrainedTokenizerBase) -> str:
    """No key says that a token swallows the whitespace after it. llama.cpp assumes so if the name has "phi3" in it.

    It then also fails to load a vocabulary that lacks any of Phi-3's own tokens.
    """
    added = [token for token in tokenizer.added_tokens_decoder.values() if token.content != tokenizer.mask_token]
    by_text = {token.content: token for token in added}
    markers = [token for token in added if token.content not in PHI3_TOKENS]
    is_phi3 = bool(markers) and all(token.rstrip for token in markers) and by_text.keys() >= set(PHI3_TOKENS)
    if lost := [token for token in added if token.lstrip or token.single_word or (token.rstrip and not is_phi3)]:
        log.warning(
            "llama.cpp ignores lstrip, rstrip and single_word on %s, so text that touches one may split differently.",
            some(token.content for token in lost),
        )
    if is_phi3:
        return name if PHI3_NAME.search(name) else f"{name} (Phi-3)"
    return PHI3_NAME.sub(r"\1 \2", name)


def _surrounding_ids(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, is_special = encoded["input_ids"], encoded["special_tokens_mask"]
    text = [position for position, special in enumerate(is_special) if not special]
    if not text:
        raise NotInLlamaCppError("its tokenizer makes no token of the letter a")
    return ids[: text[0]], ids[text[-1] + 1 :]


def _stop_ids(folder: Path, config: PreTrainedConfig) -> list[int]:
    path = folder / "generation_config.json"
    ids = read_json(path).get("eos_token_id") if path.is_file() else None
    ids = getattr(config, "eos_token_id", None) if ids is None else ids
    return [ids] if isinstance(ids, int) else list(ids or [])


def _add_special_tokens(
    header: GGUFWriter,
    folder: Path,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    algorithm: str,
    generates: bool,
) -> None:
    def usable(*ids: int | None) -> list[int]:
        return list(dict.fromkeys(index for index in ids if index is not None and 0 <= index < config.vocab_size))

    before, after = _surrounding_ids(tokenizer)
    counts = (1,) if algorithm == WORDPIECE else (0, 1)
    if len(before) not in counts or len(after) not in counts:
        raise NotInLlamaCppError(
            f"its tokenizer puts {len(before)} tokens before a text and {len(after)} after it, and llama.cpp puts "
            f"{' or '.join(map(str, counts))} on each side"
        )
    header.add_add_bos_token(bool(before))
    header.add_add_eos_token(bool(after))

    stops = usable(*after, tokenizer.eos_token_id, *(_stop_ids(folder, config) if generates else []))
    if generates and not stops:
        raise NotInLlamaCppError("it has no eos_token, and llama.cpp would stop at an ordinary token in its place")
    for add, ids in (
        (header.add_bos_token_id, (*before, tokenizer.bos_token_id, getattr(config, "bos_token_id", None), *stops)),
        (header.add_eos_token_id, stops),
        (header.add_unk_token_id, (tokenizer.unk_token_id,)),
        (header.add_sep_token_id, after if algorithm == WORDPIECE else (tokenizer.sep_token_id,)),
        (header.add_pad_token_id, (tokenizer.pad_token_id,)),
        (header.add_mask_token_id, (tokenizer.mask_token_id,)),
    ):
        for index in usable(*ids)[:1]:
            add(index)

    if len(stops) > 1:
        header.add_array("tokenizer.ggml.eos_token_ids", stops)  # Ollama's key, which llama.cpp does not read
    spare_keys = (header.add_eot_token_id, header.add_eom_token_id)
    unknown = [index for index in stops[1:] if tokenizer.convert_ids_to_tokens(index) not in KNOWN_STOPS]
    if len(unknown) > len(spare_keys):
        raise NotInLlamaCppError(
            f"its eos_token_id lists {stops}, and a file can name only three that llama.cpp does not know",
            "Shorten the list in generation_config.json.",
        )
    for add, index in zip(spare_keys, unknown, strict=False):
        add(index)
