"""Writes an ONNX repo's tokenizer or processor, for clients that read its files with none of the source's defaults."""

import json
from pathlib import Path

from tokenizers import Tokenizer
from torch import nn
from transformers import AutoTokenizer

from hfquant.checkpoint.reader import read_json
from hfquant.checkpoint.writer import write_json
from hfquant.data import built_in_text
from hfquant.errors import InputError
from hfquant.source.texts import UNSET_LENGTH, overlong_text
from hfquant.tasks.inputs.modalities import Inputs, Text
from hfquant.tasks.inputs.sentence_text import SentenceText

CORE, SETTINGS, SPECIAL = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
# The arguments of some past call, which transformers saves and never reads. fastembed would cut at this max_length.
LAST_CALL = ("max_length", "stride", "truncation_strategy", "pad_to_multiple_of", "pad_token_type_id")
PLAIN_CLASS = "PreTrainedTokenizerFast"  # takes tokenizer.json as it is, where a family's class rebuilds its steps


def write_tokenizer(folder: Path, inputs: Text, limit: int) -> None:
    """Saves the tokenizer as the source's client holds it, and reads it back as the repo's clients will."""
    tokenizer = inputs.processor
    tokenizer.save_pretrained(folder)
    if (folder / CORE).is_file():
        # transformers sets both at each call. fastembed keeps a stored length, and then cannot batch longer texts.
        write_json(folder / CORE, read_json(folder / CORE) | {"padding": None, "truncation": None})
    tokens = {name: str(token) for name, token in tokenizer.special_tokens_map.items() if name.endswith("_token")}
    write_json(folder / SPECIAL, tokens)
    settings = {key: value for key, value in read_json(folder / SETTINGS).items() if key not in LAST_CALL}
    settings |= {"model_max_length": limit, "model_input_names": tokenizer.model_input_names}
    settings |= {"padding_side": tokenizer.padding_side, "truncation_side": tokenizer.truncation_side}
    own = PLAIN_CLASS if settings["tokenizer_class"] == "TokenizersBackend" else settings["tokenizer_class"]
    for name in (own, PLAIN_CLASS):
        write_json(folder / SETTINGS, settings | {"tokenizer_class": name})
        if not (difference := tokenizer_difference(folder, inputs, limit)):
            return
    raise InputError(f"This model cannot be written as ONNX: once saved, its tokenizer {difference}.")


def tokenizer_difference(folder: Path, inputs: Text, limit: int) -> str | None:
    """How the folder's tokenizer differs from the source's, in transformers or read alone as tokenizer.json."""
    source = inputs.processor
    saved = AutoTokenizer.from_pretrained(folder, trust_remote_code=inputs.load_options["trust_remote_code"])
    added = " ".join(token.content for token in source.added_tokens_decoder.values() if not token.special)
    texts = [*(sample.value for sample in built_in_text("probe").items), f"Größe, CAFÉ: 1234  {added[:1000]}"]
    if alone := Tokenizer.from_file(str(folder / CORE)) if (folder / CORE).is_file() else None:
        alone.enable_truncation(saved.model_max_length, direction=saved.truncation_side)
    for text in (*texts, overlong_text(source, limit)):
        for pair in ((text, None), ("Is it far?", text)):
            expected = source(*pair, truncation=True, max_length=limit).input_ids
            for found in (saved(*pair, truncation=True).input_ids, *([alone.encode(*pair).ids] if alone else [])):
                if found != expected:
                    return f"makes {len(found)} tokens of a text, which are not the source's {len(expected)}"
    return None


def token_limit(model: nn.Module, inputs: Text) -> int:
    """Where the source's client cuts a text, or else the longest that the model takes."""
    tokenizer = inputs.processor
    stated = inputs.sentence.max_length if isinstance(inputs, SentenceText) else tokenizer.model_max_length
    stated = stated if stated and stated < UNSET_LENGTH else None
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if isinstance(table, nn.Embedding):  # RoBERTa and its relatives number positions from after the padding id
        positions = table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1)
        return min(stated or positions, positions)
    return stated or max(getattr(inputs.config, "max_position_embeddings", None) or 0, 0) or inputs.limit


def complete_image_processor(folder: Path, inputs: Inputs) -> None:
    """Writes out the processor's defaults, and an old `size: 224` by its sides, which transformers.js needs."""
    if inputs.processor is not None and (path := folder / "preprocessor_config.json").is_file():
        resolved = json.loads(inputs.processor.to_json_string())
        settings = {key: value for key, value in resolved.items() if value is not None and not key.endswith("_type")}
        write_json(path, read_json(path) | settings)
