"""One GGUF recipe on one model, from the plans to a finished folder: a file for each type, measurements and card."""

import math
import re
import shutil
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import yaml

from hfquant.common.progress import log
from hfquant.errors import InputError, some
from hfquant.exports.gguf.base_file import layout_from_base
from hfquant.exports.gguf.client_settings import with_client_settings
from hfquant.exports.gguf.describe import describe
from hfquant.exports.gguf.layout import Layout
from hfquant.hub.licences import copy_licences
from hfquant.loader.float_weights import FloatWeights
from hfquant.pipeline.auto.goals import Goals
from hfquant.pipeline.gates import check_gates
from hfquant.pipeline.gguf.embedding_probe import EmbeddingProbe
from hfquant.pipeline.gguf.fidelity import Probe
from hfquant.pipeline.gguf.measure import GgufBench, lead_with_recommended, pooling_options, probe_for
from hfquant.pipeline.gguf.plan import FilePlan, plan_mix
from hfquant.pipeline.gguf.search import search, smallest_bytes
from hfquant.pipeline.gguf.speed import BASELINE
from hfquant.pipeline.gguf.write import write_files
from hfquant.pipeline.lineage import convert_command, inherited_metadata
from hfquant.pipeline.source_model import SourceModel
from hfquant.recipes.figures import PART_FIDELITY, SIZES, SPEEDS
from hfquant.recipes.gguf import GgufRecipe
from hfquant.report.card import gguf_usage, write_card
from hfquant.report.results import RECIPE_FILE, Layer, Report, Variant
from hfquant.report.variants import recommend


@dataclass(frozen=True)
class GgufBuild:
    """`check` finds mistakes early, `preview` is the dry run, and `run` fills the output folder."""

    source: SourceModel
    recipe: GgufRecipe
    benchmark: bool = True
    inputs: dict[str, str] = field(default_factory=dict)

    def check(self) -> int:
        """Raises any error that can be found before the weights are downloaded. Returns the disk space to allow."""
        layout = self.outline
        probe = probe_for(self.source, layout)
        self._check_figures(GgufBench(self.source, layout, probe, Path()))
        if self.measures:
            probe.describe()
        baseline = plan_mix(layout, BASELINE).nbytes
        if self.recipe.search:
            self._check_goal(layout)
            return 3 * baseline  # for its trials, and the baseline for speed
        plans = [plan_mix(layout, name) for name in self.recipe.types]
        if self.source.data.calibration is not None and not any(plan.needs_data for plan in plans):
            log.warning("%s has no use for calibration data.", " or ".join(self.recipe.types))
        return sum(plan.nbytes for plan in plans) + (
            baseline if self.times and BASELINE not in self.recipe.types else 0
        )

    def _check_figures(self, bench: GgufBench) -> None:
        figures, possible = self.recipe.required_figures, (*SIZES, *bench.probe.figures)
        check_gates(self.source, self.recipe.require, possible, "A GGUF file of this model")
        if (speeds := sorted(figures & set(SPEEDS))) and (reason := bench.cannot_time()):
            raise InputError(f"{some(speeds)} cannot be measured, because {reason}.")

    def _check_goal(self, layout: Layout) -> None:
        goals = Goals.of(self.recipe.require)
        if goals.max_size is None and not goals.fidelity:
            raise InputError("Recipe auto needs a goal: --max-size 90MB, or a fidelity such as --require 'kl<=0.05'.")
        least = smallest_bytes(layout)
        if goals.max_size is not None and least > goals.max_size:
            raise InputError(
                f"No mix of types is that small. The nearest is --max-size {math.ceil(least / 1e4) / 100:g}MB."
            )

    @property
    def measures(self) -> bool:
        return self.benchmark or self.recipe.search or bool(self.recipe.required_figures - set(SIZES))

    @property
    def times(self) -> bool:
        return self.benchmark or bool(self.recipe.required_figures & set(SPEEDS))

    @cached_property
    def _headers(self) -> FloatWeights:
        return self.source.outline()

    @cached_property
    def outline(self) -> Layout:
        """The layout, before the download. A base file is compared with the weights, so that fetches them."""
        if self.recipe.gguf_base is None:
            return describe(self._headers, self.source.client, self.source.files.name)
        base = Path(self.recipe.gguf_base).expanduser()
        if not base.is_file():
            raise InputError(f"--gguf-base {base} is not a file. Give the path of a float GGUF of the same model.")
        layout = layout_from_base(base, self.source.float_weights)
        return with_client_settings(layout, self.source.skeleton, self.source.client)

    @cached_property
    def layout(self) -> Layout:
        """The layout, from the weights themselves. Unlike their headers, they tell whether a head is really tied."""
        weights, headers = self.source.float_weights, self._headers
        is_same = weights.groups == headers.groups and weights.tensors.keys() == headers.tensors.keys()
        if is_same or self.recipe.gguf_base is not None:
            return self.outline
        return describe(weights, self.source.client, self.source.files.name)

    def preview(self) -> Report:
        plans = [plan_mix(self.outline, name) for name in self.recipe.types]
        return self._report([self._variant(plan, plan.nbytes, plan.layers()) for plan in plans])

    def run(self, folder: Path) -> Report:
        probe = probe_for(self.source, self.layout)
        bench = GgufBench(self.source, self.layout, probe, folder.parent)
        written = [self._search(folder, bench)] if self.recipe.search else self._write(folder)
        sizes = [(folder / self._file_name(plan)).stat().st_size for plan, _ in written]
        report = self._report(
            [self._variant(plan, size, layers) for (plan, layers), size in zip(written, sizes, strict=True)]
        )
        report.calibration = self.source.calibrated_on if any(plan.needs_data for plan, _ in written) else None
        report.caveats += [*self.source.files.caveats, *self.layout.caveats, *self.recipe.caveats]
        for caveat in report.caveats:
            log.warning("%s", caveat)
        report.command, report.metadata = self._command(), self._metadata(probe)
        copy_licences(self.source.files, folder)
        (folder / RECIPE_FILE).write_text(yaml.safe_dump(self.recipe.resolved(), sort_keys=False), encoding="utf-8")

        report.unmeasured = "the conversion ran with --no-benchmark"
        if self.measures:
            bench.measure(report, folder, None if self.times else "of --no-benchmark")
        report.usage = usage(report, self.layout, probe)
        write_card(report, folder)
        return report

    def _write(self, folder: Path) -> list[tuple[FilePlan, list[Layer]]]:
        plans = [plan_mix(self.layout, name) for name in self.recipe.types]
        places = {folder / self._file_name(plan): plan for plan in plans}
        layers = write_files(self.source, self.recipe, places)
        return [(plan, layers[path]) for path, plan in places.items()]

    def _search(self, folder: Path, bench: GgufBench) -> tuple[FilePlan, list[Layer]]:
        measure = partial(bench.figures, parts=not self.recipe.required_figures.isdisjoint(PART_FIDELITY))
        path, plan, layers = search(self.source, self.recipe, self.layout, folder.parent, measure)
        shutil.move(path, folder / self._file_name(plan))
        return plan, layers

    def _file_name(self, plan: FilePlan) -> str:
        """Only characters that are safe in a URL and in the card's commands, whatever a local folder is called."""
        model = re.sub(r"[^A-Za-z0-9_.]+", "-", self.source.files.name)[:100].strip("-.") or "model"
        return f"{model}-{plan.label}.gguf"

    def _variant(self, plan: FilePlan, size: int, layers: list[Layer]) -> Variant:
        expect, file = self.recipe.default_expectations(plan.name), self._file_name(plan)
        return Variant(name=plan.name, label=plan.label, file=file, bytes=size, layers=layers, expect=expect)

    def _report(self, variants: list[Variant]) -> Report:
        files, float_weights = self.source.files, self.source.outline()
        report = Report(
            name=files.name,
            source=files.provenance.model_copy(update={"dtype": float_weights.dtype}),
            recipe=self.recipe.resolved(),
            exported=self.recipe.to,
            source_bytes=float_weights.nbytes,
            weight_bytes=variants[0].bytes,
            variants=variants,
            require=self.recipe.require,
            expect=self.recipe.expect,
            inputs=self.inputs,
        )
        lead_with_recommended(report)
        return report

    def _metadata(self, probe: Probe) -> dict[str, str | list[str]]:
        metadata = inherited_metadata(self.source)
        if isinstance(probe, EmbeddingProbe) and metadata.get("pipeline_tag") != "sentence-similarity":
            metadata["pipeline_tag"] = "feature-extraction"
        return metadata

    def _command(self) -> list[str]:
        recipe = self.recipe
        needs_file = recipe.calibration_tokens or recipe.rescale_weights
        options = ["--to", "gguf", "--recipe", RECIPE_FILE if needs_file else ",".join(recipe.types)]
        options += [word for goal in recipe.require for word in ("--require", goal)] if recipe.search else []
        options += ["--effort", recipe.effort] if recipe.effort else []
        options += [] if recipe.sampled_text else ["--no-sampled-text"]
        options += ["--gguf-base", Path(recipe.gguf_base).name] if recipe.gguf_base else []
        return convert_command(self.source, options)


def usage(report: Report, layout: Layout, probe: Probe) -> str:
    """The card's commands, for the file that it recommends."""
    embeds, chats = isinstance(probe, EmbeddingProbe), "tokenizer.chat_template" in layout.metadata
    return gguf_usage(recommend(report).variant, embeds, chats, pooling_options(layout))
