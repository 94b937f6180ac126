"""Recipes: from YAML to validated objects, and from a weight to the method that it gets."""

import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from hfquant.errors import InputError, describe_invalid, suggest
from hfquant.methods import METHODS, Method
from hfquant.requirements import Requirement
from hfquant.resources import built_in_recipes
from hfquant.training import fairseq
from hfquant.training.settings import Finetune
from hfquant.yaml_file import Settings, read_yaml

DEFAULT_RECIPE = "int8-dynamic"


def _known_method(name: str) -> str:
    if name not in METHODS:
        raise ValueError(f"unknown method {name!r}. {suggest(name, METHODS)}")
    return name


OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
MethodName = Annotated[str, AfterValidator(_known_method)]
Requirements = Annotated[list[Annotated[str, AfterValidator(lambda text: str(Requirement.parse(text)))]], OneOrMany]
RuleKind = Literal["linear", "embedding", "conv", "experts", "recurrent", "head"]


class Traits(NamedTuple):
    """What a rule can ask about a weight."""

    names: Collection[str]
    kinds: Collection[str]
    size: int
    model_size: int  # of all the matrices that could be quantized
    attributes: Mapping[str, Any]  # of its layer


class Rule(Settings):
    """Which weights, and what to do with them. A weight must meet every condition that is given."""

    name: Annotated[list[Annotated[str, Field(min_length=1, max_length=300)]], OneOrMany] = []
    kind: Annotated[list[RuleKind], OneOrMany] = []
    smaller_than: int | Annotated[str, Field(pattern=r"^\d+(\.\d+)?%$")] | None = None
    where: dict[str, int | str | list[int]] = {}  # the layer's attributes, such as in_features
    optional: bool = False

    skip: bool = False
    method: MethodName | None = None
    options: dict[str, Any] = {}

    @model_validator(mode="after")
    def _complete(self) -> "Rule":
        if not (self.name or self.kind or self.smaller_than or self.where):
            raise ValueError("a rule needs a name, a kind, smaller_than or where, to say which layers it is for")
        if self.skip == bool(self.method or self.options):
            raise ValueError("a rule needs either skip: true, or a method or options")
        return self

    def matches(self, weight: Traits) -> bool:
        names, kinds, size, model_size, attributes = weight
        given = self.smaller_than
        limit = float(given[:-1]) / 100 * model_size if isinstance(given, str) else given
        return (
            (not self.name or any(name_matches(name, pattern) for pattern in self.name for name in names))
            and (not self.kind or any(kind in kinds for kind in self.kind))
            and (limit is None or size < limit)
            and all(_words(attributes.get(key)) == _words(value) for key, value in self.where.items())
        )


def _words(value: object) -> list[str]:
    """So that (3, 3), "(3,3)" and [3, 3] are one."""
    return re.findall(r"\w+", str(value))


def name_matches(name: str, pattern: str) -> bool:
    """A pattern stands for whole dotted pieces, anywhere in the name, or at its start if it begins with ^."""
    start = "." if pattern.startswith("^") else "*."
    return fnmatchcase(f".{name}.", f"{start}{pattern.removeprefix('^')}.*")


class Recipe(Settings):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")] = "custom"
    description: str = ""
    method: MethodName
    options: dict[str, Any] = {}
    rules: list[Rule] = []
    search: bool = False  # for the formats that best meet `require`
    finetune: Finetune | None = None
    calibration_tokens: Annotated[int, Field(ge=1)] | None = None  # None goes by the widest layer
    embedding_percentile: Annotated[float, Field(gt=50, le=100)] = 100.0

    require: Requirements = []
    expect: Requirements = []  # these warn and block a push, and count only where the model has the figure
    source: str | None = None
    revision: str | None = None
    destination: str | None = None

    @model_validator(mode="after")
    def _valid_options(self) -> "Recipe":
        build_method(self.method, self.options)
        if self.search and (self.finetune or not all(rule.skip for rule in self.rules)):
            raise ValueError("a recipe that searches cannot fine-tune, and its rules can only skip")
        for rule in self.rules:
            build_method(rule.method or self.method, rule.options)
        return self

    def method_for(self, weight: Traits) -> Method | None:
        """Rules apply in order. Options add to those before, unless the method changes. None is to stay float."""
        method, options, skip = self.method, self.options, False
        for rule in self.rules:
            if rule.matches(weight):
                skip = rule.skip
                if not skip and (wanted := rule.method or self.method) != method:
                    method, options = wanted, self.options if wanted == self.method else {}
                options = options | rule.options
        return None if skip else build_method(method, options)

    def resolved(self) -> dict[str, Any]:
        """What decides the weights, with every default written out. It is itself a recipe."""
        rules = [rule.model_dump(mode="json", exclude_defaults=True) for rule in self.rules]
        options = build_method(self.method, self.options).model_dump(mode="json")
        deciding = {"finetune", "calibration_tokens", "embedding_percentile"}
        settings = self.model_dump(mode="json", include=deciding, exclude_none=True)
        settings |= {"search": True} if self.search else {}
        return {"name": self.name, "method": self.method, "options": options, "rules": rules, **settings}


def build_method(name: str, options: dict[str, Any]) -> Method:
    try:
        return METHODS[name].model_validate(options)
    except ValidationError as error:
        raise InputError(f"in the options of {name}: {describe_invalid(error)}") from None


def load_recipe(recipe: "str | PathLike[str] | dict[str, Any] | Recipe") -> Recipe:
    """From a built-in name, a file, or the mapping that a file would hold."""
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, dict):
        return _validate(recipe, "The recipe")
    built_in = built_in_recipes()
    path = built_in.get(str(recipe).lower()) or Path(recipe).expanduser()
    if not path.exists() or path.is_dir():
        raise InputError(f"{recipe} is neither a recipe file nor a built-in recipe. {suggest(path.stem, built_in)}")
    data = read_yaml(path)
    if not isinstance(data, dict):
        raise InputError(f"{path.name} must hold keys and values, such as `method: int8`.")
    name = "".join(letter if letter.isascii() and letter.isalnum() else "-" for letter in path.stem)[:64]
    return _validate({"name": name.strip("-") or "custom", **data}, path.name)


def _validate(data: dict[str, Any], label: str) -> Recipe:
    try:
        return Recipe.model_validate(_extended(fairseq.as_recipe(data) if fairseq.is_config(data) else data, label))
    except ValidationError as error:
        raise InputError(f"{label}: {describe_invalid(error)}") from None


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
