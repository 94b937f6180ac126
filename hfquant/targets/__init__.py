"""A folder for each runtime that hfquant writes for: which formats it holds, how to write them, and how to run them.

`FOLDERS` is the one table that names them. Each folder has an `ABOUT` in its `__init__`, which imports no heavy
package, a `TARGET` in `target.py` that writes its files, and a `RUNTIME` in `runtime` that measures them. `base` says
what those must do, and `pipeline.build` drives them.
"""

from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from hfquant.errors import InputError, optional_package, suggest

if TYPE_CHECKING:
    from hfquant.targets.base import Runtime, Target

FOLDERS = {  # by the name that `--to` takes. None is hfquant's own checkpoint
    None: "native",
    "gguf": "gguf",
    "onnx": "onnx",
    "compressed-tensors": "compressed_tensors",
    "mlx": "mlx",
    "float": "decoded",
}


class FileType(NamedTuple):
    """One of a runtime's own names for a kind of file, such as Q4_K_M, which `--recipe` takes for that target."""

    description: str
    expect: tuple[str, ...]  # loose bounds, which only a ruined file misses


@dataclass(frozen=True)
class About:
    """What the command line and the recipes need to know of a target."""

    title: str
    default_recipe: str | None  # None for a target that only `export` writes
    exports: bool = False  # whether `export` can write it from a finished checkpoint
    packages: tuple[str, ...] = ()  # that it needs, which hfquant's extra of the target's name installs
    # A target with types of its own has a recipe class of its own too: `RECIPE` in its `recipe.py`.
    types: dict[str, FileType] = field(default_factory=dict)

    def type_named(self, name: str) -> str | None:
        """The key of `types` that `name` spells in any letter case."""
        return next((key for key in self.types if key.lower() == name.strip().lower()), None)


def about(name: str | None) -> About:
    return part_of(name, "").ABOUT


def conversion_targets() -> list[str]:
    """The names that `convert --to` takes."""
    return [name for name in FOLDERS if name and about(name).default_recipe]


def target_named(name: object) -> str:
    if (target := str(name).strip().lower()) not in conversion_targets():
        raise InputError(f"hfquant cannot convert to {name!r}. {suggest(target, conversion_targets())}")
    return target


def target_class(name: str | None) -> "type[Target]":
    return _with_its_package(name, "target").TARGET


def runtime_class(name: str | None) -> "type[Runtime]":
    return _with_its_package(name, "runtime").RUNTIME


def part_of(name: str | None, module: str) -> Any:
    if name not in FOLDERS:
        raise InputError(f"This result is for {name!r:.60}, which this version does not know. Upgrade hfquant.")
    return import_module(f"{__name__}.{FOLDERS[name]}.{module}".rstrip("."))


def _with_its_package(name: str | None, module: str) -> Any:
    for package in about(name).packages:
        optional_package(package, str(name))
    return part_of(name, module)
