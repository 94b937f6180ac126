"""Finds the built-in recipes and card templates: inside the package in a wheel, and beside it in a checkout."""

from pathlib import Path

PACKAGE = Path(__file__).parents[1]


def _folder(in_wheel: str, in_checkout: str) -> Path:
    return PACKAGE / in_wheel if (PACKAGE / in_wheel).is_dir() else PACKAGE.parent / in_checkout


RECIPES = _folder("recipes/built_in", "recipes")
MODEL_CARDS = _folder("report/templates", "model_cards")


def built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}


def built_in_named(name: object) -> str | None:
    """The key of `built_in_recipes` that `name` spells in any letter case."""
    return next((key for key in built_in_recipes() if key.lower() == str(name).lower()), None)
