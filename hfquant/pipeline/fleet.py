"""Reads a fleet file: the models to keep converted, their recipes, and the repos that they go to."""

import os
import string
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from hfquant.common.yaml_file import Settings, read_yaml
from hfquant.errors import InputError, describe_invalid, suggest
from hfquant.hub.publish import Destination
from hfquant.methods.calibration.effort import EffortName
from hfquant.pipeline.convert import Conversion
from hfquant.recipes.schema import BaseRecipe, OneOrMany, Requirements
from hfquant.targets import about
from hfquant.targets.recipes import load_for_target
from hfquant.workbench.source_model import DataOptions

PLACEHOLDERS = ("owner", "name", "recipe")
MAX_BYTES = 10_000_000
MAX_NODES = 500_000
MAX_MEMBERS = 20_000
MAX_REQUIREMENTS = 50  # for one entry, since those under `defaults` are parsed again for every entry


class Entry(Settings):
    """One item of a fleet file's `models:` list, with the file's defaults filled in."""

    source: str
    destination: str
    to: str | None = None
    recipes: Annotated[list[str], OneOrMany, Field(min_length=1)] = []  # empty for the target's default
    gguf_base: str | None = None
    effort: EffortName | None = None
    require: Annotated[Requirements, Field(max_length=MAX_REQUIREMENTS)] = []
    max_size: str | None = None
    revision: str | None = None
    calibration: str | None = None
    eval_data: str | None = None
    column: str | None = None
    label_column: str | None = None
    encoding: str | None = None
    trust_remote_code: bool = False
    install_line: str | None = None
    private: bool | None = None
    branch: str | None = None
    create_pr: bool = False


class FleetFile(Settings):
    """The YAML file that lists a fleet: the models to keep converted, and their shared defaults."""

    defaults: dict[str, Any] = {}
    models: Annotated[list[dict[str, Any] | str], Field(min_length=1)]


@dataclass(frozen=True)
class Overrides:
    """Options for the whole fleet. The requirements add to each entry's own; the others replace them if given."""

    require: Sequence[str] = ()
    max_size: str | None = None
    install_line: str | None = None
    private: bool | None = None
    branch: str | None = None
    create_pr: bool = False

    def applied_to(self, entry: Entry) -> Entry:
        return entry.model_copy(
            update={
                "install_line": self.install_line or entry.install_line,
                "private": entry.private or (entry.private if self.private is None else self.private),
                "branch": self.branch or entry.branch,
                "create_pr": self.create_pr or entry.create_pr,
            }
        )


@dataclass(frozen=True)
class Member:
    """One model of the fleet: a source, one of its recipes, and the repo that the result goes to."""

    entry: Entry
    recipe: BaseRecipe
    repo: str
    folder: Path  # holds the fleet file, whose paths are relative to it

    @property
    def conversion(self) -> Conversion:
        entry = self.entry
        calibration, evaluation = (_beside(self.folder, name) for name in (entry.calibration, entry.eval_data))
        data = DataOptions(calibration, evaluation, entry.column, entry.label_column, entry.encoding)
        return Conversion(
            self.recipe,
            data,
            trust_remote_code=entry.trust_remote_code,
            install=entry.install_line,
            resumes_as=f"{self.repo}@{entry.branch}",
        )

    def destination(self) -> Destination:
        entry = self.entry
        return Destination(self.repo, entry.private, entry.branch, create_pr=entry.create_pr, only_measured=True)


def read_fleet(path: Path, only: str | None = None, overrides: Overrides | None = None) -> list[Member]:
    """The members that `only` names by source or destination, or all of them. The whole file is checked either way."""
    overrides = overrides or Overrides()
    members = _members(path, overrides)
    _refuse_shared_destinations(members, path.name)
    chosen = [member for member in members if not only or only in (member.repo, member.entry.source)]
    if not chosen:
        raise InputError(
            f"{path.name} has no source or destination {only}. {suggest(str(only), (m.repo for m in members))}"
        )
    if overrides.private is False and (private := [member.repo for member in chosen if member.entry.private]):
        raise InputError(f"{path.name} keeps {private[0]} private, and --public does not overrule that. Edit the file.")
    return chosen


def _members(path: Path, overrides: Overrides) -> list[Member]:
    data = read_yaml(path, MAX_BYTES, MAX_NODES)
    if not isinstance(data, dict | list):
        raise InputError(f"{path.name} must hold `models:`, a list.")
    try:
        fleet = FleetFile.model_validate({"models": data} if isinstance(data, list) else data)
    except ValidationError as error:
        raise InputError(f"{path.name} must hold `models:`, a list. {describe_invalid(error)}") from None
    folder = path.parent
    recipe_named = cache(lambda name, to, base: load_for_target(name, to, folder, gguf_base=_beside(folder, base)))

    members: list[Member] = []
    for number, own in enumerate(fleet.models, 1):
        try:
            entry = Entry.model_validate(fleet.defaults | ({"source": own} if isinstance(own, str) else own))
            named = [recipe_named(name, entry.to, entry.gguf_base) for name in entry.recipes or (None,)]
            recipes = [recipe.with_effort(entry.effort).requiring(entry.require, entry.max_size) for recipe in named]
        except (ValidationError, InputError) as error:
            cause = describe_invalid(error) if isinstance(error, ValidationError) else error
            advice = ". Put it in quotes." if str(cause).endswith("a valid string") else ""  # YAML took it for a number
            raise InputError(f"{path.name}, model {number}: {cause}{advice}") from None
        if len(members) + len(recipes) > MAX_MEMBERS:
            raise InputError(f"{path.name} lists more than the limit of {MAX_MEMBERS:,} destinations. Split it.")
        entry = overrides.applied_to(entry)
        for recipe in recipes:
            stricter = recipe.requiring(overrides.require, overrides.max_size)
            members.append(Member(entry, stricter, _repo(entry, recipe), folder))
    return members


def _refuse_shared_destinations(members: list[Member], file_name: str) -> None:
    taken = set()
    for member in members:
        place = (member.repo.casefold(), member.entry.branch or "main")
        if place in taken:
            together = " For several types in one repo, write `recipes: Q4_K_M,Q8_0`, with no brackets."
            raise InputError(
                f"{file_name} sends two models to {member.repo}. Put {{name}} and {{recipe}} in the destination."
                + (together if about(member.recipe.to).types else "")
            )
        taken.add(place)


def _repo(entry: Entry, recipe: BaseRecipe) -> str:
    owner, _, name = entry.source.rstrip("/").rpartition("/")
    try:
        fields = [part[1:] for part in string.Formatter().parse(entry.destination) if part[1] is not None]
        if all(field in PLACEHOLDERS and not spec and not conversion for field, spec, conversion in fields):
            return entry.destination.format(owner=owner, name=name, recipe=recipe.name)
    except ValueError:
        pass
    raise InputError(f"The destination {entry.destination} may use only {{owner}}, {{name}} and {{recipe}}.")


def _beside(folder: Path, name: str | None) -> str | None:
    """Returns the path of `name` in `folder` if it exists, or else `name`. `Path.exists` would raise on a long URL."""
    return str(folder / name) if name and os.path.exists(folder / name) else name  # noqa: PTH110
