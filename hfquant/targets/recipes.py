"""Reads a conversion's recipe, which is in the terms of its target."""

import os
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hfquant.common.resources import built_in_named
from hfquant.errors import InputError, describe_invalid
from hfquant.recipes.load import checkpoint_recipe, read_recipe, recipe_file
from hfquant.recipes.schema import BaseRecipe, Recipe
from hfquant.targets import about, conversion_targets, part_of, target_named

GivenRecipe = str | PathLike[str] | dict[str, Any] | Recipe


def load_recipe(recipe: GivenRecipe) -> Recipe:
    """A recipe for hfquant's own checkpoint, from a built-in name, a file, or the mapping that a file would hold."""
    if isinstance(recipe, Recipe):
        return recipe
    chosen = load_for_target(recipe)
    if chosen.to or not isinstance(chosen, Recipe):
        raise InputError(f"Recipe {chosen.name} has `to: {chosen.to}`, which only `convert` and `sync` can follow.")
    return chosen


def load_for_target(
    recipe: GivenRecipe | None, to: str | None = None, folder: Path = Path(), **files: str | PathLike[str] | None
) -> BaseRecipe:
    """A conversion's recipe: for the target `to`, or else for the one that the recipe itself names.

    With no recipe, it is the target's default. A recipe file is looked for in `folder`. `files` are options that name a
    file, and that stand for keys of one target's recipes.
    """
    to = None if to is None else target_named(to)
    given = recipe.model_dump(exclude_unset=True) if isinstance(recipe, Recipe) else recipe
    if isinstance(given, dict):
        data, label = given, "The recipe"
    else:
        data, label = _read(str(about(to).default_recipe) if given is None else given, to, folder)
    own = None if data.get("to") is None else target_named(data["to"])
    if to and own and own != to:
        raise InputError(f"{label} has `to: {own}`, but the conversion is to {to}. Leave one of the two out.")
    to, options = to or own, {key: os.fspath(path) for key, path in files.items() if path is not None}
    try:
        if about(to).types:
            return part_of(to, "recipe").RECIPE.model_validate(data | options | {"to": to})
        for key in [*options, *(["types"] if data.get("types") is not None else [])][:1]:
            needed = next(name for name in _with_types() if key in part_of(name, "recipe").RECIPE.model_fields)
            spelling = f"--{key.replace('_', '-')}" if key in options else f"`{key}:`"
            raise InputError(f"{spelling} needs --to {needed}, or `to: {needed}`.")
        return checkpoint_recipe(data, label, to)
    except ValidationError as error:
        raise InputError(f"{label}: {describe_invalid(error)}") from None


def _read(recipe: str | PathLike[str], to: str | None, folder: Path) -> tuple[dict[str, Any], str]:
    """The recipe's keys, and what to call it in an error."""
    text, (path, is_file) = str(recipe), recipe_file(recipe, folder)
    looks_like_a_file = is_file or path.suffix.lower() in (".yaml", ".yml", ".json")
    if about(to).types and (_are_types(text, to) or built_in_named(text) or not looks_like_a_file):
        return {"types": text}, "The recipe"
    for name in () if is_file else _with_types():
        if _are_types(text, name):
            title = about(name).title
            raise InputError(
                f"{text} is for {title} files. Use it with `hfquant convert --to {name}`, or with `to: {name}`."
            )
    return read_recipe(recipe, folder)


def _with_types() -> list[str]:
    return [name for name in conversion_targets() if about(name).types]


def _are_types(text: str, target: str | None) -> bool:
    """Whether `text` is one of the target's own types, or several with commas."""
    names = [name for name in text.split(",") if name.strip()]
    return bool(names) and all(map(about(target).type_named, names))
