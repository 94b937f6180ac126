"""`hfquant recipes`."""

from typing import Annotated

from typer import Argument, Option

from hfquant.cli import options, terminal
from hfquant.common.resources import built_in_named, built_in_recipes
from hfquant.errors import InputError, suggest
from hfquant.targets import about, conversion_targets, target_named


def recipes(
    name: Annotated[str | None, Argument(help="Print this recipe's file.")] = None,
    to: Annotated[str | None, Option(help="List only this target's own types.")] = None,
    json: options.Json = False,
) -> None:
    """List the built-in recipes, and each target's own types, such as Q4_K_M."""
    from hfquant.common.yaml_file import read_yaml

    paths = built_in_recipes()
    name = built_in_named(name) or name
    typed = [target for target in conversion_targets() if about(target).types]
    for target in typed:
        if (to is not None and target_named(to) == target) or (
            name and name not in paths and about(target).type_named(name)
        ):
            return _print_types(target, name, json)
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
        for target in typed if to is None else ():
            _print_types(target, None, json=False)


def _print_types(target: str, name: str | None, json: bool) -> None:
    import yaml

    own = about(target)
    found = {
        key: {"description": kind.description, "to": target, "types": [key], "expect": list(kind.expect)}
        for key, kind in own.types.items()
    }
    chosen = found.get(own.type_named(name) or "") if name else found
    if chosen is None:
        raise InputError(f"{name} is not a {own.title} type. {suggest(str(name).upper(), own.types)}")
    if json:
        terminal.print_json(chosen)
    elif name:
        print(yaml.safe_dump(chosen, sort_keys=False, default_flow_style=None, width=120), end="")
    else:
        rows = [(key, kind.description) for key, kind in own.types.items()]
        terminal.print_table((f"With --to {target}", "What it does"), rows)
