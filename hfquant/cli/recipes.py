"""`hfquant recipes`."""

from typing import Annotated

from typer import Argument, Option

from hfquant.cli import options, terminal
from hfquant.common.resources import built_in_recipes
from hfquant.errors import InputError, suggest
from hfquant.recipes.targets import GGUF_TYPES, gguf_type, target_named


def recipes(
    name: Annotated[str | None, Argument(help="Print this recipe's file.")] = None,
    to: Annotated[str | None, Option(help="gguf, for only the GGUF types.")] = None,
    json: options.Json = False,
) -> None:
    """List the built-in recipes and the GGUF types."""
    from hfquant.common.yaml_file import read_yaml

    paths = built_in_recipes()
    if (to is not None and target_named(to) == "gguf") or (name and name not in paths and gguf_type(name)):
        return _print_gguf_types(name, json)
    if name and name not in paths:
        raise InputError(f"{name} is not a built-in recipe. {suggest(name, paths)}")
    found = {key: read_yaml(path) for key, path in paths.items()}
    if json:
        terminal.print_json(found[name] if name else found)
    elif name:
        print(paths[name].read_text(encoding="utf-8"), end="")
    else:
        rows = [(key, recipe["description"]) for key, recipe in found.items()]
        terminal.print_table(("Recipe", "What it does"), rows)
        if to is None:
            _print_gguf_types(None, json=False)


def _print_gguf_types(name: str | None, json: bool) -> None:
    import yaml

    found = {
        key: {"description": about.description, "to": "gguf", "types": [key], "expect": list(about.expect)}
        for key, about in GGUF_TYPES.items()
    }
    chosen = found.get(gguf_type(name) or "") if name else found
    if chosen is None:
        raise InputError(f"{name} is not a GGUF type. {suggest(str(name).upper(), GGUF_TYPES)}")
    if json:
        terminal.print_json(chosen)
    elif name:
        print(yaml.safe_dump(chosen, sort_keys=False, default_flow_style=None, width=120), end="")
    else:
        rows = [(key, about.description) for key, about in GGUF_TYPES.items()]
        terminal.print_table(("With --to gguf", "What it does"), rows)
