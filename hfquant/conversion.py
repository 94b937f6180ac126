"""The pipeline: find the source, check all that can be checked, build the folder, gate it, and push it."""

import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from hfquant.building import Build
from hfquant.checkpoint.staging import require_space, staged
from hfquant.errors import InputError, RequirementError, some
from hfquant.hub.adapters import base_of, is_adapter, merge_adapter
from hfquant.hub.publish import Destination
from hfquant.hub.source import Source, locate
from hfquant.output import check_output
from hfquant.plan import make_plan
from hfquant.progress import log
from hfquant.recipe import DEFAULT_RECIPE, Recipe, load_recipe
from hfquant.report.inspection import describe_manifest
from hfquant.report.results import Report
from hfquant.requirements import Requirement, size_limit
from hfquant.searching import Search
from hfquant.subject import Data, Subject

FILES_BESIDE_WEIGHTS = 30_000_000  # bytes, generously


@dataclass(frozen=True)
class Result:
    folder: Path
    figures: dict[str, float]
    repo: str | None = None
    commit: str | None = None


def convert(
    source: str | PathLike[str] | None = None,
    recipe: str | PathLike[str] | dict[str, Any] = DEFAULT_RECIPE,
    output: str | PathLike[str] | None = None,
    *,
    revision: str | None = None,
    push: str | None = None,
    private: bool | None = None,
    calibration: Any = None,
    eval_data: Any = None,
    column: str | None = None,
    label_column: str | None = None,
    require: str | Iterable[str] = (),
    max_size: str | int | None = None,
    benchmark: bool = True,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> Result:
    """Does what `hfquant convert` does. On a RequirementError the folder is kept, and nothing is pushed."""
    chosen = with_requirements(load_recipe(recipe), [require] if isinstance(require, str) else require, max_size)
    data = Data(calibration, eval_data, column, label_column)
    conversion = Conversion(chosen, data, benchmark, overwrite, trust_remote_code)
    found, repo = conversion.locate(source, revision), push or chosen.destination
    if chosen.finetune and is_helper_rank():
        conversion.assist(found)
        return Result(conversion.place(found, output), {})
    destination = Destination(repo, private).check(found.origin) if repo else None
    folder, report = conversion.run(found, output)
    enforce(report, folder)
    return Result(folder, report.figures, repo, destination.publish(folder).commit if destination else None)


@dataclass(frozen=True)
class Conversion:
    recipe: Recipe
    data: Data = Data()
    benchmark: bool = True
    overwrite: bool = False
    trust_remote_code: bool = False
    install: str | None = None

    def locate(self, source: str | PathLike[str] | None, revision: str | None) -> Source:
        if not (source or self.recipe.source):
            raise InputError("Name the model to convert, on the command line or as `source:` in the recipe.")
        is_own_source = not source or str(source) == self.recipe.source
        return locate(source or str(self.recipe.source), revision or (self.recipe.revision if is_own_source else None))

    def place(self, source: Source, output: str | PathLike[str] | None) -> Path:
        return Path(output or f"{source.name}-{self.recipe.name}").expanduser().resolve()

    def run(self, source: Source, output: str | PathLike[str] | None) -> tuple[Path, Report]:
        place = self.place(source, output)
        with staged(place, lambda: check_output(place, self.overwrite, source.folder)) as folder:
            subject = open_subject(source, folder.parent, self.data, self.trust_remote_code)
            build = builder(subject, self.recipe, self.benchmark, self.install)
            require_space(folder, build.check() + FILES_BESIDE_WEIGHTS, "the result")
            return place, build.run(folder)

    def assist(self, source: Source) -> None:
        """On a rank other than the first: shares the training, and writes nothing."""
        if self.recipe.finetune:
            with tempfile.TemporaryDirectory() as scratch:
                build = Build(open_subject(source, Path(scratch), self.data, self.trust_remote_code), self.recipe)
                build.check()
                build.encode()

    def preview(self, source: Source) -> Report:
        """What a run would write. An adapter's plan is its base model's."""
        if self.recipe.search:
            raise InputError(f"Recipe {self.recipe.name} makes its plan from the weights, so it has no dry run.")
        subject = Subject(base_of(source) if is_adapter(source) else source, self.trust_remote_code)
        plan = make_plan(subject.outline(), self.recipe, self.data.calibration is not None)
        report = describe_manifest(source.name, plan.manifest(source.origin), plan.original.tensors, plan.nbytes)
        report.source_bytes = plan.original.nbytes + subject.module_bytes
        report.weight_bytes += subject.module_bytes
        return report


def builder(subject: Subject, recipe: Recipe, benchmark: bool = True, install: str | None = None) -> Build | Search:
    build = Build(subject, recipe, benchmark, install)
    return Search(build) if recipe.search else build


def open_subject(source: Source, scratch: Path, data: Data, trust_remote_code: bool) -> Subject:
    log.info("Reading %s", source.origin.id or source.name)
    if is_adapter(source):
        source = merge_adapter(source, scratch, trust_remote_code)
    subject = Subject(source, trust_remote_code)
    subject.read_data(data)
    return subject


def is_helper_rank() -> bool:
    """By what torchrun and the MPI launchers set."""
    return any(os.environ.get(name, "0") != "0" for name in ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK"))


def with_requirements(recipe: Recipe, require: Iterable[str], max_size: str | int | None = None) -> Recipe:
    added = [*map(Requirement.parse, require), *([] if max_size is None else [size_limit(max_size)])]
    return recipe.model_copy(update={"require": [*recipe.require, *map(str, added)]})


def enforce(report: Report, folder: Path) -> None:
    for miss in report.misses:
        if not miss.explicit:
            log.warning("The model may be ruined: it misses the recipe's default requirement %s.", miss)
    if missed := [miss for miss in report.misses if miss.explicit]:
        raise RequirementError(f"The model misses {some(missed)}. It is kept in {folder}. Try another recipe.")
