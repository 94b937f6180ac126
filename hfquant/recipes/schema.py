"""What a recipe may say, and which method it gives each weight."""

import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from hfquant.common.yaml_file import Settings
from hfquant.errors import InputError, describe_invalid, suggest
from hfquant.methods import METHODS, Method
from hfquant.methods.calibration.effort import EFFORTS, EffortName
from hfquant.methods.training.settings import Finetune
from hfquant.recipes.requirements import Requirement, size_limit


def _known_method(name: str) -> str:
    if name not in METHODS:
        raise ValueError(f"unknown method {name!r}. {suggest(name, METHODS)}")
    return name


OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
MethodName = Annotated[str, AfterValidator(_known_method)]
Requirements = Annotated[list[Annotated[str, AfterValidator(lambda text: str(Requirement.parse(text)))]], OneOrMany]
RuleKind = Literal["linear", "embedding", "conv", "experts", "recurrent", "head", "patches"]
SameRecipe = TypeVar("SameRecipe", bound="BaseRecipe")


class Traits(NamedTuple):
    """The facts about a weight that a rule can match on. A tied weight has several names and kinds."""

    names: Collection[str]
    kinds: Collection[str]
    size: int
    model_size: int  # the number of weights in all the matrices that could be quantized
    attributes: Mapping[str, Any]  # the attributes of its module, such as in_features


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
    """Normalises an attribute for comparison, so that (3, 3), "(3,3)" and [3, 3] are equal."""
    return re.findall(r"\w+", str(value))


def name_matches(name: str, pattern: str) -> bool:
    """Whether a glob matches whole dot-separated parts of the name: anywhere, or at its start if it begins with ^."""
    start = "." if pattern.startswith("^") else "*."
    return fnmatchcase(f".{name}.", f"{start}{pattern.removeprefix('^')}.*")


class BaseRecipe(Settings):
    """The keys that a recipe for any target may have. docs/recipes.md explains each."""

    name: Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")] = "custom"
    description: str = ""
    to: str | None = None  # the runtime to write for; None is hfquant's own checkpoint
    rescale_weights: bool = False  # whether the weights may leave the source's basis: see methods/rescaling
    calibration_tokens: Annotated[int, Field(ge=1)] | None = None  # None lets the effort decide
    effort: EffortName | None = None  # None chooses by the model's size and the machine
    sampled_text: bool = True  # whether a language model also calibrates on text that it writes itself

    require: Requirements = []
    expect: Requirements = []  # as `require`, but a figure that was not measured is ignored
    source: str | None = None
    revision: str | None = None
    destination: str | None = None

    def requiring(self: SameRecipe, require: Iterable[str], max_size: str | int | None = None) -> SameRecipe:
        """A copy with the requirements of `--require` and `--max-size` added to its own."""
        added = [*map(Requirement.parse, require), *([] if max_size is None else [size_limit(max_size)])]
        return self.model_copy(update={"require": [*self.require, *map(str, added)]})

    def sampling_text(self: SameRecipe, allowed: bool) -> SameRecipe:
        """Returns the recipe, with `sampled_text` turned off unless it is `allowed`."""
        return self if allowed else self.model_copy(update={"sampled_text": False})

    def with_effort(self: SameRecipe, effort: str | None) -> SameRecipe:
        """Returns the recipe, with this effort in place of its own if one is given."""
        if effort is not None and effort not in EFFORTS:
            raise InputError(f"{effort!r} is not an effort. {suggest(str(effort), EFFORTS)}")
        return self.model_copy(update={"effort": effort}) if effort else self

    @property
    def searches(self) -> bool:
        """Whether a search chooses each weight's format, as for `auto`."""
        return False

    @property
    def input_files(self) -> dict[str, str]:
        """The files besides the source and the data that the result depends on, by the key that names each."""
        return {}

    def variant_files(self, model: str) -> dict[str, str]:
        """For a recipe that makes several files of the whole model, each one's name by its type."""
        return {}

    @property
    def required_figures(self) -> set[str]:
        return {Requirement.parse(text).figure for text in self.require}

    def resolved(self) -> dict[str, Any]:
        """The keys that affect the weights, with every default written out. The result is itself a valid recipe."""
        raise NotImplementedError

    def _calibration_keys(self) -> dict[str, Any]:
        keys = {"rescale_weights", "calibration_tokens", "effort", "sampled_text"}
        return self.model_dump(mode="json", include=keys, exclude_defaults=True)


class Recipe(BaseRecipe):
    """A recipe in hfquant's own formats. With `to`, its checkpoint is then exported."""

    method: MethodName
    options: dict[str, Any] = {}
    rules: list[Rule] = []
    search: bool = False  # choose each layer's format to meet `require`, as `auto` does
    finetune: Finetune | None = None
    embedding_percentile: Annotated[float, Field(gt=50, le=100)] = 100.0

    @model_validator(mode="after")
    def _valid_options(self) -> "Recipe":
        build_method(self.method, self.options)
        if self.search and (self.finetune or not all(rule.skip for rule in self.rules)):
            raise ValueError("a recipe that searches cannot fine-tune, and its rules can only skip")
        for rule in self.rules:
            build_method(rule.method or self.method, rule.options)
        for name in (self.method, *filter(None, (rule.method for rule in self.rules))):
            if (target := METHODS[name].only_for) and target != self.to:
                raise ValueError(f"only {target} files hold method {name}. Give it `to: {target}`, or --to {target}")
            if target and self.finetune:
                raise ValueError(f"method {name} cannot be fine-tuned")
        return self

    @property
    def searches(self) -> bool:
        return self.search

    def method_for(self, weight: Traits) -> Method | None:
        """The weight's method, or None if it stays float.

        Rules apply in order. A rule's options add to those before it, unless it changes the method.
        """
        method, options, skip = self.method, self.options, False
        for rule in self.rules:
            if rule.matches(weight):
                skip = rule.skip
                if not skip and (wanted := rule.method or self.method) != method:
                    method, options = wanted, self.options if wanted == self.method else {}
                options = options | rule.options
        return None if skip else build_method(method, options)

    def resolved(self) -> dict[str, Any]:
        rules = [rule.model_dump(mode="json", exclude_defaults=True) for rule in self.rules]
        options = build_method(self.method, self.options).model_dump(mode="json")
        settings = self.model_dump(mode="json", include={"to", "finetune", "embedding_percentile"}, exclude_none=True)
        settings |= self._calibration_keys() | ({"search": True} if self.search else {})
        return {"name": self.name, "method": self.method, "options": options, "rules": rules, **settings}


def build_method(name: str, options: dict[str, Any]) -> Method:
    try:
        return METHODS[name].model_validate(options)
    except ValidationError as error:
        raise InputError(f"in the options of {name}: {describe_invalid(error)}") from None
