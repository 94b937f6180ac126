"""`convert --to onnx`: one recipe on one float model, from the plan to a measured folder."""

from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import torch
import yaml

from hfquant.common.progress import log, track
from hfquant.exports.onnx.write import Choice
from hfquant.formats import Matrix
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.calibration.sequential import encode_jobs
from hfquant.pipeline.build import Build
from hfquant.pipeline.lineage import inherited_metadata
from hfquant.pipeline.onnx.calibration import graph_calibration
from hfquant.pipeline.onnx.plan import GraphPlan, exported_part, head_caveats, is_unused, plan_graph, source_bytes
from hfquant.pipeline.onnx.repo import float_layers, require_memory, write_repo
from hfquant.pipeline.onnx.session import Session
from hfquant.pipeline.stream_to_disk import require_finite_source
from hfquant.recipes.figures import SIZES, SPEEDS
from hfquant.report.card import write_card
from hfquant.report.results import ONNX_FILE, RECIPE_FILE, Layer, Report
from hfquant.tasks import Batch

ALL_DYNAMIC = "Fixed ranges are for convolutional networks, so this model's activations are rounded at run time."


@dataclass(frozen=True)
class OnnxBuild:
    build: Build  # its source is the part that is exported
    caveats: list[str]

    @classmethod
    def of(cls, build: Build) -> "OnnxBuild":
        return cls(replace(build, source=exported_part(build.source)), head_caveats(build.source))

    def check(self) -> int:
        source, recipe = self.build.source, self.build.recipe
        plan = plan_graph(source.outline(), source.task, recipe)
        if plan.needs_data:
            source.require_calibration(recipe.name)
        elif source.data.calibration is not None and not plan.calibrates_products:
            log.warning("With --to onnx, recipe %s has no use for calibration data on this model.", recipe.name)
        self.build.check_requirements((*SIZES, "speedup", *source.task.figures))
        require_memory(source, source.outline())
        return 2 * self.preview().weight_bytes  # the graph has two names

    def preview(self) -> Report:
        """The size is an estimate: it leaves out the graph's nodes, and does not know which constants get folded."""
        source, weights = self.build.source, self.build.source.outline()
        plan = plan_graph(weights, source.task, self.build.recipe)
        report = self._describe(plan, weights)
        for job, kind in plan.int8:
            count, label = prod(job.weight.geometry.shape), "int8" if kind == "dynamic" else "int8-static"
            size = count + 4 * job.weight.geometry.rows
            report.layers.append(Layer(name=job.weight.name, format=label, weights=count, bytes=size))
        for job in plan.int4:
            count, label = prod(job.weight.geometry.shape), job.encoding.format.label
            report.layers.append(Layer(name=job.weight.name, format=label, weights=count, bytes=job.encoding.nbytes))
        used = [names[0] for names in weights.groups if not is_unused(names[0], source.task)]
        in_float32 = 4 * sum(prod(weights.tensors[name].shape) for name in used) + source.module_bytes
        saved = sum(4 * layer.weights - layer.bytes for layer in report.layers)
        report.weight_bytes = in_float32 - saved + source.module_bytes
        return report

    @torch.inference_mode(False)  # calibration may take gradients
    def run(self, folder: Path) -> Report:
        source, recipe = self.build.source, self.build.recipe
        weights = source.float_weights
        plan = plan_graph(weights, source.task, recipe)
        require_finite_source(weights, weights.tensors)
        choices: dict[str, Choice] = {job.weight.name: kind for job, kind in plan.int8}
        choices |= self._encode_int4(plan)
        batches, calibrated_on = self._calibration(plan)

        report = self._describe(plan, weights)
        report.command, report.metadata = self.build.command(), inherited_metadata(source)
        report.calibration = calibrated_on
        write_repo(source, choices, batches, report, folder)
        for caveat in report.caveats:
            log.warning("%s", caveat)
        (folder / RECIPE_FILE).write_text(yaml.safe_dump(recipe.resolved(), sort_keys=False), encoding="utf-8")

        figures = recipe.required_figures
        if self.build.benchmark or figures - set(SIZES):
            speed = self.build.benchmark or bool(figures & set(SPEEDS))
            report.measurements = source.bench.measure(Session(folder / ONNX_FILE, source.task), speed)
        else:
            report.unmeasured = "the conversion ran with --no-benchmark"
        write_card(report, folder)
        return report

    def _calibration(self, plan: GraphPlan) -> tuple[list[Batch], str | None]:
        """The batches that the graph is calibrated on, and for the card, all the data that shaped it."""
        source, tokens = self.build.source, self.build.recipe.calibration_tokens
        if plan.calibrates_products and (found := graph_calibration(source, source.calibration_samples, tokens)):
            return found
        batches = source.calibration(plan.calibration_tokens).batches if plan.has_static else []
        return batches, source.calibrated_on if plan.needs_data else None

    def _encode_int4(self, plan: GraphPlan) -> dict[str, Matrix]:
        if not plan.int4:
            return {}
        encoded = encode_jobs(plan.int4, lambda: self.build.source.calibration(plan.calibration_tokens))
        return {
            job.weight.name: Matrix(job.encoding.format, job.encoding.rows, job.encoding.columns, parts)
            for job, parts in track(encoded, f"Quantizing {len(plan.int4)} layers", len(plan.int4))
        }

    def _describe(self, plan: GraphPlan, weights: FloatWeights) -> Report:
        source, recipe = self.build.source, self.build.recipe
        lacks_static = recipe.method == "int8-static" and not plan.has_static
        return Report(
            name=source.files.name,
            source=source.files.provenance.model_copy(update={"dtype": weights.dtype}),
            recipe=recipe.resolved(),
            exported="onnx",
            caveats=[*self.caveats, *([ALL_DYNAMIC] if lacks_static else [])],
            source_bytes=source_bytes(source, weights),
            weight_bytes=0,
            float_layers=float_layers(weights, plan.kept_float),
            require=recipe.require,
            expect=recipe.expect,
            inputs=self.build.inputs,
        )
