"""The files beside a merged model's weights: the adapter's own where it has any of a kind, and else its base's.

Files of one kind override each other as they load. So they must come from one side, or a base's leftover
special_tokens_map.json would undo the adapter's EOS.
"""

import re
import shutil
from dataclasses import replace
from pathlib import Path

from hfquant.checkpoint.reader import read_json
from hfquant.errors import InputError
from hfquant.hub.companions import companion_names, copy_companions, module_folders
from hfquant.hub.licences import BASE, cards_of
from hfquant.hub.model_files import ModelFiles
from hfquant.source.client import Client

KINDS = {  # a file is of the first kind that matches
    "template": r"chat_template\.\w+|additional_chat_templates/.*",
    "tokenizer settings": r"(tokenizer_config|special_tokens_map|added_tokens)\.json",
    "vocabulary": r"[^/]*((tokenizer|vocab|merges|tekken)[^/]*|\.(model|spm|bpe|tiktoken|codes))",
    "modules": r"(modules|sentence_[\w-]+_config|config_sentence_transformers)\.json",
}
ROLES = ("eos_token_id", "bos_token_id", "pad_token_id")


def copy_adapter_files(base: ModelFiles, adapter: ModelFiles, folder: Path, trust_remote_code: bool) -> None:
    """Copies the tokenizer, templates, licences and cards into `folder`, which holds the merged model."""
    adapter.fetch(own := companion_names(adapter, trust_remote_code))
    replaced = {kind for name in own if (kind := _kind(name)) and (kind != "modules" or "modules.json" in own)}
    if "tokenizer_config.json" in own and read_json(adapter.folder / "tokenizer_config.json").get("chat_template"):
        replaced.add("template")  # older repos hold it there, and a base's template file would override that
    folders = tuple(f"{name}/" for name in module_folders(base)) if "modules" in replaced else ()
    kept = [name for name in base.listing if _kind(name) not in replaced and not name.startswith(folders)]
    copy_companions(replace(base, listing={name: base.listing[name] for name in kept}), folder, trust_remote_code)
    copy_companions(adapter, folder, trust_remote_code)
    for files, name in ((base, f"{BASE}README.md"), (adapter, "README.md")):
        for card in cards_of(files):
            shutil.copyfile(card, folder / name)
    if replaced & {"tokenizer settings", "vocabulary"}:
        _follow_tokenizer(Client(folder, trust_remote_code), Client(base.folder, trust_remote_code), adapter.name)


def _follow_tokenizer(merged: Client, base: Client, name: str) -> None:
    """Writes the adapter's own EOS, BOS and padding ids into the merged model's configs.

    `Trainer` made that change in training, and PEFT does not save it. Without it, `generate` would not stop.
    """
    try:
        tokenizer = merged.tokenizer
    except InputError as error:
        raise InputError(f"The tokenizer that the adapter {name} comes with cannot be loaded: {error}.") from None
    try:
        before = base.tokenizer
    except InputError:  # the adapter brings the only one
        before = None
    if before is not None and before.chat_template and not tokenizer.chat_template:
        before.save_chat_templates(merged.location, {}, None, save_jinja_files=True)
    changed = [role for role in ROLES if getattr(tokenizer, role) not in (None, getattr(before, role, None))]
    if not changed:
        return
    config, generation = merged.config, merged.generation
    for role in changed:
        setattr(config.get_text_config(), role, getattr(tokenizer, role))
        setattr(generation, role, merged.stop_ids if role == "eos_token_id" else getattr(tokenizer, role))
    config.save_pretrained(merged.location)
    if (path := Path(merged.location, "generation_config.json")).is_file():
        generation.to_json_file(path)  # unlike `save_pretrained`, this takes the lax settings that loading takes


def _kind(name: str) -> str | None:
    return next((kind for kind, pattern in KINDS.items() if re.fullmatch(pattern, name, re.IGNORECASE)), None)
