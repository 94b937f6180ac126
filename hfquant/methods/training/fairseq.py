"""Translates a fairseq configuration file for iterative PQ into a recipe that extends `pq-iterative`."""

import glob
from typing import Any

from pydantic import field_validator

from hfquant.common.yaml_file import Settings
from hfquant.errors import InputError, suggest

KINDS = {"Linear": "linear", "Embedding": "embedding", "Conv2d": "conv"}
DEFAULT_BLOCKS = {
    "Linear": {"key": "fuzzy_name", "value": {"fc": 8, "attn": 4, "emb": 4}},
    "Embedding": {"key": "fuzzy_name", "value": {"emb": 8}},
}


class Choice(Settings):
    """Picks a number for each layer. `key` is a module's attribute, or `fuzzy_name` for a part of the layer's name.

    `value` maps that attribute's values, or those parts of names, to numbers. The entry `*` is the default.
    """

    key: str
    value: dict[str | int, int]


class Config(Settings):
    name: str = "custom"
    n_centroids: dict[str, Choice] = {}
    block_sizes: dict[str, Choice] = {name: Choice.model_validate(choice) for name, choice in DEFAULT_BLOCKS.items()}
    layers_to_quantize: list[str] = []

    @field_validator("n_centroids", "block_sizes")
    @classmethod
    def _known_classes(cls, choices: dict[str, Choice]) -> dict[str, Choice]:
        if unknown := sorted(choices.keys() - KINDS.keys()):
            raise InputError(f"unknown class {unknown[0]!r}. {suggest(unknown[0], KINDS)}")
        return choices


def is_config(data: dict[str, Any]) -> bool:
    return bool(data.keys() & {"n_centroids", "block_sizes", "layers_to_quantize"})


def as_recipe(data: dict[str, Any]) -> dict[str, Any]:
    config = Config.model_validate(data)
    rules = [
        rule
        for option, choices in (("centroids", config.n_centroids), ("block", config.block_sizes))
        for name, choice in choices.items()
        for rule in _rules(KINDS[name], option, choice)
    ]
    # fairseq's own example doubles its backslashes, which plain YAML keeps. No layer's name holds one.
    stages = [pattern.replace("\\\\", "\\") for pattern in config.layers_to_quantize]
    return {
        "name": config.name,
        "extends": "pq-iterative",
        "rules": rules,
        "finetune": {"stages": stages} if stages else {},
    }


def _rules(kind: str, option: str, choice: Choice) -> list[dict[str, Any]]:
    """Returns a choice as recipe rules, reversed: in fairseq the first match wins, and in a recipe the last."""
    rules = []
    for entry, value in sorted(choice.value.items(), key=lambda item: item[0] == "*")[::-1]:
        rule: dict[str, Any] = {"kind": kind, "optional": True, "options": {option: value}}
        if entry != "*":
            rule |= (
                {"name": f"*{glob.escape(str(entry))}*"}
                if choice.key == "fuzzy_name"
                else {"where": {choice.key: entry}}
            )
        rules.append(rule)
    return rules
