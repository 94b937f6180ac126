"""Reads the YAML that users write, within stated limits."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import yaml
from pydantic import BaseModel, ConfigDict, model_validator

from hfquant.common.text_files import read_text
from hfquant.errors import InputError, suggest

MAX_BYTES = 1_000_000
MAX_DEPTH = 12
MAX_NODES = 50_000  # counting what aliases expand to
_SLIPS = {
    r"^ *\t": "Indent with spaces, not tabs.",
    r"^```": "Remove Markdown's ``` lines.",
    r": +\{\w+}": "Put a value that starts with { in quotes.",
}

if TYPE_CHECKING or not yaml.__with_libyaml__:
    from yaml import SafeLoader
else:
    from yaml import CSafeLoader as SafeLoader  # parses in C


class Settings(BaseModel):
    """The base of schemas for users' YAML. An unknown key is an error, and a key with no value takes its default."""

    model_config: ClassVar = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                advice = suggest(str(key), cls.model_fields) if cls.model_fields else "There are none here."
                raise ValueError(f"unknown key {key!r}. {advice}")
        return {key: value for key, value in data.items() if value is not None}


class _Loader(SafeLoader):
    """A safe loader that refuses duplicate keys, where PyYAML would keep the last."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path, max_bytes: int = MAX_BYTES, max_nodes: int = MAX_NODES) -> Any:
    text = read_text(path, max_bytes).replace("\xa0", " ")  # as pasted from a web page
    try:
        _check_limits(text, path.name, max_nodes)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path.name}{line} is not valid YAML: {_cause(error, text)}") from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path.name} is not valid YAML: {error}") from None


def _cause(error: yaml.MarkedYAMLError, text: str) -> str:
    """Returns the parser's message, followed by the cure if the fault is a common mistake."""
    line = text.split("\n")[error.problem_mark.line :][:1] if error.problem_mark else []
    if "another document" in str(error):
        return "--- starts a second document. Remove it."
    if "nesting depth" in str(error):  # libyaml reads ahead, and can reach its own limit before ours
        return f"it nests deeper than the limit of {MAX_DEPTH} levels."
    if "alias" in str(error):
        return f"{error.problem}. Put a pattern that starts with * in quotes."
    cures = (cure for pattern, cure in _SLIPS.items() if re.search(pattern, "".join(line)))
    return f"{error.problem}. {next(cures, '')}".strip()


def _check_limits(text: str, name: str, max_nodes: int) -> None:
    """Bounds depth and size before anything is built, since nested aliases can expand exponentially."""
    nodes = 0
    open_collections: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, nodes))
            sizes[event.anchor] = max_nodes  # until it ends: a collection that holds itself is endless
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            sizes[anchor] = nodes - start
        nodes += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_DEPTH:
            raise InputError(f"{name} nests deeper than the limit of {MAX_DEPTH} levels.")
        if nodes > max_nodes:
            raise InputError(f"{name} holds more than the limit of {max_nodes:,} values.")
