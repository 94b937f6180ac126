"""Completes a repo's tokenizer or processor files, for clients that read them without transformers' defaults."""

import json
from pathlib import Path

from transformers import AutoTokenizer

from hfquant.checkpoint.reader import read_json
from hfquant.checkpoint.writer import write_json
from hfquant.common.progress import log
from hfquant.tasks.inputs import Inputs, Text

UNSET_LENGTH = 10**9  # transformers gives a tokenizer with no limit a far larger number


def complete_tokenizer(folder: Path, inputs: Text) -> None:
    """transformers.js and fastembed need tokenizer.json, and the special tokens, the class and the limit by name."""
    tokenizer = AutoTokenizer.from_pretrained(inputs.location, **inputs.load_options)
    core, settings, special = (
        folder / f"{name}.json" for name in ("tokenizer", "tokenizer_config", "special_tokens_map")
    )
    if core.is_file():
        # transformers sets both at each call. fastembed keeps a stored length, and then cannot batch longer texts.
        if (stored := read_json(core)).get("padding") or stored.get("truncation"):
            write_json(core, stored | {"padding": None, "truncation": None})
    elif backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.save(str(core))
    else:
        log.warning("This tokenizer has no tokenizer.json form, so transformers.js and fastembed cannot load the repo.")
    tokens = {name: str(token) for name, token in tokenizer.special_tokens_map.items() if name.endswith("_token")}
    tokens.setdefault("pad_token", inputs.processor.pad_token)
    own = read_json(settings) if settings.is_file() else {}
    found = {"tokenizer_class": type(tokenizer).__name__, **tokens} | {k: v for k, v in own.items() if v is not None}
    limit = tokenizer.model_max_length if tokenizer.model_max_length < UNSET_LENGTH else inputs.limit
    write_json(settings, own | found | {"model_max_length": limit})
    if not special.is_file():
        write_json(special, tokens)


def complete_image_processor(folder: Path, inputs: Inputs) -> None:
    """Writes out the processor's defaults, and an old `size: 224` by its sides, which transformers.js needs."""
    if inputs.processor is not None and (path := folder / "preprocessor_config.json").is_file():
        resolved = json.loads(inputs.processor.to_json_string())
        settings = {key: value for key, value in resolved.items() if value is not None and not key.endswith("_type")}
        write_json(path, read_json(path) | settings)
