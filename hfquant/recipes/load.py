"""Reads a recipe from a built-in name, a YAML file or a mapping."""

import os
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hfquant.common.resources import built_in_recipes
from hfquant.common.yaml_file import read_yaml
from hfquant.errors import InputError, describe_invalid, suggest
from hfquant.methods.training import fairseq
from hfquant.recipes.gguf import GgufRecipe
from hfquant.recipes.schema import Recipe
from hfquant.recipes.targets import DEFAULT_RECIPES, are_gguf_types, target_named

DEFAULT_RECIPE = DEFAULT_RECIPES[None]

AnyRecipe = Recipe | GgufRecipe


def load_recipe(recipe: "str | PathLike[str] | dict[str, Any] | Recipe") -> Recipe:
    """A recipe for hfquant's own checkpoint, from a built-in name, a file, or the mapping that a file would hold."""
    if isinstance(recipe, Recipe):
        return recipe
    chosen = load_for_target(recipe)
    if chosen.to or not isinstance(chosen, Recipe):
        raise InputError(f"Recipe {chosen.name} has `to: {chosen.to}`, which only `convert` and `sync` can follow.")
    return chosen


def load_for_target(
    recipe: "str | PathLike[str] | dict[str, Any] | Recipe | None",
    to: str | None = None,
    gguf_base: str | PathLike[str] | None = None,
    folder: Path = Path(),
) -> AnyRecipe:
    """A conversion's recipe: for the target `to`, or else for the one that the recipe itself names.

    With no recipe, it is the target's default. A recipe file is looked for in `folder`.
    """
    to = None if to is None else target_named(to)
    given = recipe.model_dump(exclude_unset=True) if isinstance(recipe, Recipe) else recipe
    if isinstance(given, dict):
        data, label = given, "The recipe"
    else:
        data, label = _read(DEFAULT_RECIPES[to] if given is None else given, to, folder)
    own = None if data.get("to") is None else target_named(data["to"])
    if to and own and own != to:
        raise InputError(f"{label} has `to: {own}`, but the conversion is to {to}. Leave one of the two out.")
    to = to or own
    if to != "gguf" and (gguf_base is not None or data.get("types") is not None):
        raise InputError(f"{'`types:`' if gguf_base is None else '--gguf-base'} needs --to gguf, or `to: gguf`.")
    try:
        if to == "gguf":
            base = {} if gguf_base is None else {"gguf_base": os.fspath(gguf_base)}
            return _named(GgufRecipe.model_validate(data | base | {"to": to}))
        extended = _extended(fairseq.as_recipe(data) if fairseq.is_config(data) else data, label)
        return Recipe.model_validate(extended | {"to": to})
    except ValidationError as error:
        raise InputError(f"{label}: {describe_invalid(error)}") from None


def _read(recipe: str | PathLike[str], to: str | None, folder: Path) -> tuple[dict[str, Any], str]:
    """The recipe's keys, and what to call it in an error."""
    text, built_in = str(recipe), built_in_recipes()
    path = built_in.get(text.lower()) or folder / Path(recipe).expanduser()
    is_file = os.path.exists(path) and not os.path.isdir(path)  # noqa: PTH110, PTH112 (Path raises on a long name)
    looks_like_a_file = is_file or path.suffix.lower() in (".yaml", ".yml", ".json")
    if to == "gguf" and (are_gguf_types(text) or text.lower() in built_in or not looks_like_a_file):
        return {"types": text}, "The recipe"
    if not is_file and are_gguf_types(text):
        raise InputError(f"{text} is for GGUF files. Use it with `hfquant convert --to gguf`, or with `to: gguf`.")
    if not is_file:
        raise InputError(f"{recipe} is neither a recipe file nor a built-in recipe. {suggest(path.stem, built_in)}")
    data = read_yaml(path)
    if not isinstance(data, dict):
        raise InputError(f"{path.name} must hold keys and values, such as `method: int8`.")
    name = "".join(letter if letter.isascii() and letter.isalnum() else "-" for letter in path.stem)[:64]
    return {"name": name.strip("-") or "custom", **data}, path.name


def _named(recipe: GgufRecipe) -> GgufRecipe:
    """A recipe with no name takes that of its type, or GGUF if it has several."""
    if "name" in recipe.model_fields_set:
        return recipe
    return recipe.model_copy(update={"name": "GGUF" if recipe.types[1:] else recipe.types[0]})


def _extended(data: dict[str, Any], label: str) -> dict[str, Any]:
    """`extends: NAME` starts from a built-in recipe. Options and rules add to its own; other keys replace."""
    own = {key: value for key, value in data.items() if value is not None}
    if (parent := own.pop("extends", None)) is None:
        return own
    built_in = built_in_recipes()
    if not isinstance(parent, str) or parent not in built_in:
        raise InputError(f"{label} extends {parent!r}, which is not built in. {suggest(str(parent), built_in)}")
    base = _extended(read_yaml(built_in[parent]), parent)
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
