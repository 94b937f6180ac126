"""One recipe on one model, for any target: check it, write its files or search for them, measure, write the card."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from hfquant.common.progress import log
from hfquant.errors import HfquantError
from hfquant.hub.model_files import locate
from hfquant.methods import rescaling
from hfquant.methods.calibration.needs import Work
from hfquant.pipeline.search import Search, check_search
from hfquant.recipes.figures import SIZES, SPEEDS
from hfquant.recipes.schema import BaseRecipe
from hfquant.report.card import write_card
from hfquant.report.inherit import install_line
from hfquant.report.results import RECIPE_FILE, Report
from hfquant.targets import target_class
from hfquant.targets.base import Runtime, Target
from hfquant.tasks.language.causal import CausalLanguage
from hfquant.tasks.multimodal.base import Multimodal
from hfquant.workbench.gates import check_gates
from hfquant.workbench.lineage import inherited_metadata
from hfquant.workbench.resources import announce, needs_of, require_memory
from hfquant.workbench.source_model import SourceModel


@dataclass(frozen=True)
class Build:
    """`check` finds mistakes early, `preview` is the dry run, and `run` fills the output folder."""

    source: SourceModel
    recipe: BaseRecipe
    benchmark: bool = True
    install: str | None = None
    inputs: dict[str, str] = field(default_factory=dict)

    @cached_property
    def target(self) -> Target[Any]:
        return target_class(self.recipe.to)(self.source, self.recipe)

    @property
    def measures(self) -> bool:
        """Under `--no-benchmark`, only what a requirement names is measured."""
        return self.benchmark or bool(self.recipe.required_figures - set(SIZES))

    @cached_property
    def work(self) -> Work | None:
        """The calibration by GPTQ that the recipe needs. For a search, that of its smallest mix."""
        target, task = self.target.ladder(Path()).smallest() if self.recipe.searches else self.target, self.source.task
        if (work := target.work()) is None:
            return None
        writes = isinstance(task.text_task if isinstance(task, Multimodal) else task, CausalLanguage)
        return replace(work, sampler=self.source.config if writes and self.recipe.sampled_text else None)

    def check(self) -> int:
        """Raises any error that can be found before the weights are downloaded. Returns the disk space to allow."""
        target, recipe = self.target, self.recipe
        size, runtime = target.check(), target.runtime(Path())
        check_gates(
            target.source,
            recipe.require,
            (*SIZES, *runtime.figures),
            target.subject or f"A model for {target.source.task.name}",
        )
        runtime.check(recipe.required_figures, self.measures or recipe.searches)
        if target.rescales:
            target.source.require_calibration(recipe.name)
        if self.work:
            require_memory(self.work)
        if recipe.searches:
            return check_search(target) * size
        uses_data = target.uses_calibration or target.rescales or target.finishes(True)
        if self.source.data.calibration is not None and not uses_data:
            log.warning("Recipe %s has no use for calibration data on this model.", recipe.name)
        return size

    def preview(self) -> Report:
        self.target.preview(report := self._blank_report())
        report.needs = needs_of(report, self.work)
        return report

    def run(self, folder: Path) -> Report:
        """Fills the folder with the model, its card and its report. The folder's parent is scratch space."""
        target, runtime = self.target, self.target.runtime(folder.parent)
        if self.recipe.searches:
            target, report = Search(target, runtime, self._write).run(folder)
        else:
            if self.work:
                announce(self.work, self.source.ranks.count)
            report = self._write(target, folder)
        for caveat in report.caveats:
            log.warning("%s", caveat)
        (folder / RECIPE_FILE).write_text(yaml.safe_dump(target.recipe.resolved(), sort_keys=False), encoding="utf-8")
        self._measure(target, runtime, report, folder)
        write_card(report, folder)
        return report

    def _write(self, target: Target[Any], folder: Path) -> Report:
        """`target` is this build's own, or a trial of its search."""
        report = self._blank_report()
        report.recipe, report.metadata = target.recipe.resolved(), inherited_metadata(target.source)
        report.install = None if self.recipe.to else install_line(self.install)
        if target.recipe is not self.recipe:
            report.asked = self.recipe.resolved() | {"require": self.recipe.require}
        target.write(report, folder)
        if target.rescaled:
            report.caveats.append(rescaling.SMOOTHING_CAVEAT if target.smoothing else rescaling.CAVEAT)
            report.calibration, report.only_ranges = report.calibration or target.source.calibrated_on, False
        report.caveats[:0] = target.source.caveats()
        return report

    def _blank_report(self) -> Report:
        files, recipe, weights = self.source.files, self.recipe, self.target.source.outline()
        return Report(
            name=files.name,
            source=files.provenance.model_copy(update={"dtype": weights.dtype}),
            recipe=recipe.resolved(),
            exported=recipe.to,
            source_bytes=self.target.source.nbytes,
            weight_bytes=0,
            require=recipe.require,
            expect=recipe.expect,
            inputs=self.inputs,
        )

    def _measure(self, target: Target[Any], runtime: Runtime, report: Report, folder: Path) -> None:
        """Runs the files as they are on disk. A model that hfquant cannot feed or hold is kept, unmeasured."""
        finishes = target.finishes(self.benchmark)
        report.unmeasured = "" if self.measures else "the conversion ran with --no-benchmark"
        if not (self.measures or finishes):
            return
        if not (obstacle := runtime.obstacle(report)):
            try:
                if finishes:
                    target.finish(report, folder)
                if self.measures:
                    speed = self.benchmark or bool(self.recipe.required_figures & set(SPEEDS))
                    runtime.measure(report, locate(folder), speed)
                return
            except (HfquantError, OSError):
                raise
            except Exception as error:
                if not (failure := target.source.bench.source_failure()):
                    raise HfquantError(
                        f"The quantized model fails where its source runs, so it was not kept: {error!r}"
                    ) from error
                obstacle = f"hfquant cannot feed this kind of model (the source too raises {failure})"
        report.unmeasured = obstacle
        log.warning("Nothing is measured, because %s.", obstacle)
