"""Reads a recipe from a built-in name, a YAML file or a mapping."""

import os
from os import PathLike
from pathlib import Path
from typing import Any

from hfquant.common.resources import built_in_named, built_in_recipes
from hfquant.common.yaml_file import read_yaml
from hfquant.errors import InputError, suggest
from hfquant.methods.training import fairseq
from hfquant.recipes.schema import Recipe


def checkpoint_recipe(data: dict[str, Any], label: str, to: str | None) -> Recipe:
    """A recipe in hfquant's own formats, from the keys of its file. `label` is what an error calls it."""
    extended = _extended(fairseq.as_recipe(data) if fairseq.is_config(data) else data, label)
    if to and (own := extended.get("to")) and str(own).strip().lower() != to:
        raise InputError(f"{label} is for {own}, but the conversion is to {to}.")
    return Recipe.model_validate(extended | {"to": to or extended.get("to")})


def built_in_recipe(name: str) -> Recipe:
    return checkpoint_recipe({"name": name} | read_yaml(built_in_recipes()[name]), name, None)


def recipe_file(recipe: str | PathLike[str], folder: Path) -> tuple[Path, bool]:
    """The file of a built-in recipe's name, or else that path in `folder`, and whether there is such a file."""
    path = built_in_recipes().get(built_in_named(recipe) or "") or folder / Path(recipe).expanduser()
    return path, os.path.exists(path) and not os.path.isdir(path)  # noqa: PTH110, PTH112 (Path raises on a long name)


def read_recipe(recipe: str | PathLike[str], folder: Path) -> tuple[dict[str, Any], str]:
    """The recipe's keys, and what to call it in an error."""
    (path, is_file), built_in = recipe_file(recipe, folder), built_in_recipes()
    if not is_file:
        raise InputError(f"{recipe} is neither a recipe file nor a built-in recipe. {suggest(path.stem, built_in)}")
    data = read_yaml(path)
    if not isinstance(data, dict):
        raise InputError(f"{path.name} must hold keys and values, such as `method: int8`.")
    name = "".join(letter if letter.isascii() and letter.isalnum() else "-" for letter in path.stem)[:64]
    name = built_in_named(recipe) or name
    return {"name": name.strip("-") or "custom", **data}, path.name


def _extended(data: dict[str, Any], label: str) -> dict[str, Any]:
    """Merges in the built-in recipe that `extends` names. Options and rules add to its own; other keys replace."""
    own = {key: value for key, value in data.items() if value is not None}
    if (parent := own.pop("extends", None)) is None:
        return own
    built_in = built_in_recipes()
    if (name := built_in_named(parent)) is None:
        raise InputError(f"{label} extends {parent!r}, which is not built in. {suggest(str(parent), built_in)}")
    base = _extended(read_yaml(built_in[name]), name)
    if own.get("method", base["method"]) != base["method"]:
        base.pop("options", None)
    if isinstance(own.get("options"), dict):
        own["options"] = base.get("options", {}) | own["options"]
    if isinstance(finetune := own.get("finetune"), dict):
        budget = {"epochs", "updates"} if finetune.keys() & {"epochs", "updates"} else set()
        inherited = {key: value for key, value in base.get("finetune", {}).items() if key not in budget}
        own["finetune"] = inherited | finetune
    if isinstance(own.get("rules"), list):
        own["rules"] = base.get("rules", []) + own["rules"]
    return {**base, "description": "", **own}
