"""The folders that ship inside the wheel, and stand beside the package in a checkout."""

from pathlib import Path

PACKAGE = Path(__file__).parent


def _folder(name: str) -> Path:
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


RECIPES = _folder("recipes")
MODEL_CARDS = _folder("model_cards")


def built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}
