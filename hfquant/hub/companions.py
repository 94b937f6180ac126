"""Companion files, which are copied beside the weights: tokenizers, processors, chat templates and licences.

They are chosen from a list of known names, so that nothing else in a folder gets published.
"""

import re
import shutil
from pathlib import Path, PurePosixPath

from safetensors.torch import save_file

from hfquant.checkpoint.reader import open_tensors, read_json, sentence_modules
from hfquant.checkpoint.writer import write_json
from hfquant.hub.licences import copy_licences
from hfquant.hub.model_files import ModelFiles
from hfquant.report.inspection import read_manifest

COMPANION = re.compile(
    r"""
    .*(tokenizer|vocab|merges|processor|chat_template|tokens).*\.(json|txt|jinja|src|tgt)
    | .*\.(model|spm|bpe|tiktoken|tokenizer|codes) | tokenizer\.model\.v\d+ | dict(\.\w+)?\.txt
    | (generation|feature_extractor|sentence_[\w-]+)_config\.json | config_sentence_transformers\.json | modules\.json
    | (normalizer|tekken|emoji|byte_maps|word_shape|word_pronunciation|alphabet)\.json
    """,
    re.VERBOSE | re.IGNORECASE,
)
SENTENCE_SETTINGS = "config_sentence_transformers.json"


def module_folders(files: ModelFiles) -> list[str]:
    """The subfolders of a sentence-transformers repo's modules, such as 1_Pooling."""
    if "modules.json" not in files.listing:
        return []
    files.fetch(["modules.json"])
    return [path for _, path in sentence_modules(files.folder) if path not in ("", ".")]


def companion_names(files: ModelFiles, trust_remote_code: bool) -> list[str]:
    """The companion files, which are copied unchanged. Python files count only with `trust_remote_code`."""
    folders = [*module_folders(files), "additional_chat_templates"]
    names = []
    for name in files.listing:
        path = PurePosixPath(name)
        if len(path.parts) == 1:
            wanted = COMPANION.fullmatch(name) is not None
        else:
            wanted = any(map(path.is_relative_to, folders)) and path.suffix in (".json", ".txt", ".jinja", ".model")
        if wanted or (trust_remote_code and path.suffix == ".py"):
            names.append(name)
    return names


def module_weights(files: ModelFiles) -> dict[str, list[str]]:
    """The weight files of each sentence-transformers module that has any."""
    folders = module_folders(files)
    parents = {PurePosixPath(name).parent for name in files.listing}
    inside = sorted(str(parent) for parent in parents if any(map(parent.is_relative_to, folders)))
    return {folder: names for folder in inside if (names := files.weight_names(folder))}


def copy_companions(files: ModelFiles, output: Path, trust_remote_code: bool) -> None:
    """Copies the companion files, the licences, and the weights of sentence-transformers modules, as safetensors."""
    copy_licences(files, output)
    weights = module_weights(files)
    pickled = {folder: names for folder, names in weights.items() if not names[0].endswith(".safetensors")}
    as_they_are = [name for folder, names in weights.items() if folder not in pickled for name in names]
    for name in (*companion_names(files, trust_remote_code), *as_they_are):
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(files.fetch([name])[0], output / name)
    for folder, names in pickled.items():
        (output / folder).mkdir(parents=True, exist_ok=True)
        tensors = {name: stored.load().contiguous() for name, stored in open_tensors(files.fetch(names)).items()}
        save_file(tensors, output / folder / "model.safetensors", {"format": "pt"})


def require_hfquant(folder: Path, required: bool = True) -> None:
    """Adds hfquant to the packages that a sentence-transformers repo requires, or removes it.

    Where hfquant is missing, sentence-transformers then says so, before transformers fails on the weights.
    """
    if not (folder / SENTENCE_SETTINGS).is_file():
        return
    settings = read_json(folder / SENTENCE_SETTINGS)
    given = settings.pop("requirements", None)
    requirements = {
        name: value for name, value in (given if isinstance(given, dict) else {}).items() if name != "hfquant"
    }
    requirements |= {"hfquant": f">={read_manifest(folder).oldest_loader}"} if required else {}
    write_json(folder / SENTENCE_SETTINGS, settings | ({"requirements": requirements} if requirements else {}))
