"""One recipe on one model, from the plan to a finished folder: weights, files, measurements and card."""

from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import torch
import yaml
from transformers import PreTrainedModel

from hfquant.checkpoint.manifest import Manifest
from hfquant.codec import EmbeddingCodec, fit_ranges
from hfquant.common.progress import log
from hfquant.common.resources import built_in_recipes
from hfquant.errors import HfquantError
from hfquant.hub.companions import copy_companions, require_hfquant
from hfquant.pipeline.gates import check_gates
from hfquant.pipeline.lineage import convert_command, inherited_metadata
from hfquant.pipeline.sampled_text import require_real_images
from hfquant.pipeline.source_model import HEADROOM, SourceModel
from hfquant.pipeline.stream_to_disk import check_written, require_finite_source, write_config, write_weights
from hfquant.recipes.execute import Encoded, encode
from hfquant.recipes.figures import SIZES, SPEEDS
from hfquant.recipes.load import load_for_target
from hfquant.recipes.plan import Plan, make_plan
from hfquant.recipes.schema import Recipe
from hfquant.report.bench import free_memory
from hfquant.report.card import usage_snippet, write_card
from hfquant.report.inherit import install_line
from hfquant.report.inspection import describe_manifest, read_manifest
from hfquant.report.results import RECIPE_FILE, FloatLayer, Report, weight_bytes
from hfquant.tasks.multimodal.image_text import ImageText
from hfquant.tasks.retrieval.embedding import Embedding

RANGE_TOKENS = 32768  # calibration tokens for fitting the embedding ranges, unless the recipe sets a number


@dataclass(frozen=True)
class Build:
    """One recipe applied to one source model. `check` finds mistakes early, and `run` fills the output folder."""

    source: SourceModel
    recipe: Recipe
    benchmark: bool = True
    install: str | None = None
    inputs: dict[str, str] = field(default_factory=dict)

    def check(self) -> int:
        """Raises any error that can be found before the weights are downloaded. Returns the output size in bytes."""
        source, task = self.source, self.source.task
        plan = make_plan(source.outline(), self.recipe, source.data.calibration is not None)
        if plan.needs_data:
            require_real_images(plan, task, source.require_calibration(self.recipe.name))
        elif source.data.calibration is not None and not (self.fits_embedding_ranges or self.recipe.search):
            log.warning("Recipe %s has no use for calibration data.", self.recipe.name)
        self.check_requirements((*SIZES, "memory_megabytes", "speedup", *task.figures))
        return plan.nbytes

    def check_requirements(self, possible: tuple[str, ...]) -> None:
        """Raises for a required figure that is not among the `possible` ones, or that lacks its data."""
        check_gates(self.source, self.recipe.require, possible, f"A model for {self.source.task.name}")

    def preview(self) -> Report:
        source, files = self.source, self.source.files
        plan = make_plan(source.outline(), self.recipe, source.data.calibration is not None)
        report = describe_manifest(files.name, plan.manifest(files.provenance), plan.float_weights.tensors, plan.nbytes)
        report.source_bytes = plan.float_weights.nbytes + source.module_bytes
        report.weight_bytes += source.module_bytes
        return report

    @property
    def fits_embedding_ranges(self) -> bool:
        """Whether the checkpoint gets the ranges that `EmbeddingCodec` needs to quantize output vectors."""
        wanted = self.benchmark or self.source.data.calibration is not None
        embeds = type(self.source.task) in (Embedding, ImageText)
        return wanted and embeds and self.source.calibration_samples is not None

    def run(self, folder: Path) -> Report:
        return self.finish(self.write(folder), folder)

    def encode(self) -> tuple[Plan, Encoded]:
        source = self.source
        plan = make_plan(source.float_weights, self.recipe, source.data.calibration is not None)
        weights = plan.float_weights
        require_finite_source(weights, weights.tensors if plan.needs_data else plan.plain_tensors())
        calibrate = cache(partial(source.calibration, sampled=plan.samples_text))
        return encode(plan, calibrate, lambda: source.load(source.files.folder))

    def write(self, folder: Path) -> Report:
        """Writes and verifies the checkpoint. The report has no measurements until `finish`."""
        source, (plan, encoded) = self.source, self.encode()
        write_weights(plan, encoded, folder)
        manifest = plan.manifest(source.files.provenance)
        write_config(source.raw_config, manifest, folder)
        copy_companions(source.files, folder, source.trust_remote_code)
        require_hfquant(folder)
        (folder / RECIPE_FILE).write_text(yaml.safe_dump(self.recipe.resolved(), sort_keys=False), encoding="utf-8")

        report = self.describe(plan, manifest, folder)
        report.layers = check_written(plan, folder)
        return report

    def finish(self, report: Report, folder: Path) -> Report:
        self.measure(report, read_manifest(folder), folder)
        write_card(report, folder)
        return report

    def measure(self, report: Report, manifest: Manifest, folder: Path) -> None:
        """Reloads the checkpoint from disk, fits its embedding ranges, and adds its measurements to `report`."""
        source, figures = self.source, self.recipe.required_figures
        measures = self.benchmark or bool(figures - set(SIZES))
        report.unmeasured = "" if measures else "the conversion ran with --no-benchmark"
        if not (measures or self.fits_embedding_ranges):
            return
        if HEADROOM * report.weight_bytes > free_memory():
            report.unmeasured = "the quantized model does not fit in the memory of the machine that converted it"
            log.warning("Nothing is measured, because %s.", report.unmeasured)
            return
        log.info("Reloading the checkpoint")
        model, speed = source.load(folder), self.benchmark or bool(figures & set(SPEEDS))
        try:
            if self.fits_embedding_ranges:
                manifest.embedding_ranges = self.embedding_ranges(model)
                write_config(source.raw_config, manifest, folder)
            if measures:
                codec = EmbeddingCodec(manifest.embedding_ranges) if manifest.embedding_ranges else None
                report.measurements = source.bench.measure(model, speed, codec)
        except (HfquantError, OSError):
            raise
        except Exception as error:
            if not (failure := source.bench.source_failure()):
                raise HfquantError(
                    f"The quantized model fails where its source runs, so it was not kept: {error!r}"
                ) from error
            report.unmeasured = f"hfquant cannot feed this kind of model (the source too raises {failure})"
            log.warning("Nothing is measured, because %s.", report.unmeasured)

    @torch.no_grad()
    def embedding_ranges(self, model: PreTrainedModel) -> tuple[list[float], list[float]]:
        task, samples = self.source.task, self.source.require_calibration(self.recipe.name)
        batches = task.calibration_batches(samples, model, self.recipe.calibration_tokens or RANGE_TOKENS)
        vectors = torch.cat([task.outputs(model, batch).vectors for batch in batches])  # type: ignore[misc]
        return fit_ranges(vectors, self.recipe.embedding_percentile)

    def describe(self, plan: Plan, manifest: Manifest, folder: Path) -> Report:
        source, files = self.source, self.source.files
        samples = source.calibration_samples
        ranges_from = samples.name if samples and self.fits_embedding_ranges else None
        caveats = source.caveats(plan.float_weights)
        for caveat in caveats:
            log.warning("%s", caveat)
        return Report(
            name=files.name,
            source=manifest.source,
            recipe=manifest.recipe,
            command=self.command(plan),
            caveats=caveats,
            calibration=source.calibrated_on if plan.needs_data else ranges_from,
            only_ranges=not plan.needs_data,
            metadata=inherited_metadata(source),
            usage=usage_snippet(source.task, None, source.trust_remote_code),
            install=install_line(self.install),
            source_bytes=source.float_weights.nbytes + source.module_bytes,
            weight_bytes=weight_bytes(folder),
            float_layers=float_layers(plan),
            dropped=manifest.dropped,
            require=self.recipe.require,
            expect=self.recipe.expect,
            inputs=self.inputs,
        )

    def command(self, plan: Plan | None = None) -> list[str]:
        """The command line that reproduces this build, for the card."""
        name, to = self.recipe.name, self.recipe.to
        built_in = load_for_target(name, to).with_effort(self.recipe.effort) if name in built_in_recipes() else None
        is_built_in = built_in is not None and built_in.resolved() == self.recipe.resolved()
        effort = plan.effort.name if plan and plan.needs_data else self.recipe.effort  # another machine's may differ
        options = [*(["--to", to] if to else []), "--recipe", name if is_built_in else RECIPE_FILE]
        options += ["--effort", effort] if effort else []
        return convert_command(self.source, options)


def float_layers(plan: Plan) -> list[FloatLayer]:
    tensors = plan.float_weights.tensors
    return [FloatLayer(name=name, bytes=tensors[name].nbytes, reason=why) for name, why in plan.kept_float.items()]
