"""Writes an ONNX repo from a float model by a `plan`, or from a finished checkpoint by `export`.

Both go through `repo`, which keeps a graph only if it passes `check`.
"""

from math import prod
from pathlib import Path

import torch

from hfquant.common.progress import track
from hfquant.formats import Matrix
from hfquant.hub.companions import companion_names, module_weights
from hfquant.hub.model_files import ModelFiles, locate
from hfquant.loader.float_weights import FloatWeights
from hfquant.loader.skeleton import build_skeleton, read_config
from hfquant.recipes.execute import encode_at_effort
from hfquant.recipes.schema import Recipe
from hfquant.report.results import Layer, Report
from hfquant.targets.base import Ladder, Target
from hfquant.targets.decoded.target import write_model
from hfquant.targets.ladders import GroupLadder, uniform_rungs
from hfquant.targets.onnx.calibration import graph_calibration
from hfquant.targets.onnx.export import export_onnx
from hfquant.targets.onnx.graph.trace import require_exportable
from hfquant.targets.onnx.graph.write import Choice
from hfquant.targets.onnx.plan import GraphPlan, exported_part, head_caveats, is_unused, plan_graph, source_bytes
from hfquant.targets.onnx.repo import float_layers, require_memory, write_repo
from hfquant.tasks import Batch, task_for
from hfquant.workbench.lineage import convert_command
from hfquant.workbench.source_model import SourceModel

ALL_DYNAMIC = "Fixed ranges are for convolutional networks, so this model's activations are rounded at run time."


class OnnxRepo(Target[Recipe]):
    def __init__(self, source: SourceModel, recipe: Recipe) -> None:
        super().__init__(exported_part(source), recipe)
        self.head_caveats = head_caveats(source)

    def plan(self, weights: FloatWeights) -> GraphPlan:
        return plan_graph(weights, self.source.task, self.recipe)

    def check(self) -> int:
        source = self.source
        if self.plan(source.outline()).needs_data:
            source.require_calibration(self.recipe.name)
        require_memory(source)
        return 2 * self.planned().weight_bytes  # the graph has two names

    @property
    def uses_calibration(self) -> bool:
        plan = self.plan(self.source.outline())
        return plan.needs_data or plan.calibrates_products

    def preview(self, report: Report) -> None:
        """The size is an estimate: it leaves out the graph's nodes, and does not know which constants get folded."""
        source, weights = self.source, self.source.outline()
        plan = self.plan(weights)
        self._describe(report, plan, weights)
        for jobs, label in ((plan.dynamic, "int8"), (plan.static, "int8-static"), (plan.int4, None)):
            for job in jobs:
                count, encoding = prod(job.weight.geometry.shape), job.encoding
                format, size = (label, count + 4 * encoding.rows) if label else (encoding.format.label, encoding.nbytes)
                report.layers.append(Layer(name=job.weight.name, format=format, weights=count, bytes=size))
        used = [names[0] for names in weights.groups if not is_unused(names[0], source.task)]
        in_float32 = 4 * sum(prod(weights.tensors[name].shape) for name in used) + source.module_bytes
        saved = sum(4 * layer.weights - layer.bytes for layer in report.layers)
        report.weight_bytes, report.is_estimate = in_float32 - saved + source.module_bytes, True

    @torch.inference_mode(False)  # calibration may take gradients
    def write(self, report: Report, folder: Path) -> None:
        source, weights = self.source, self.weights
        plan = self.plan(weights)
        weights.require_finite(weights.tensors)
        choices: dict[str, Choice] = {job.weight.name: "dynamic" for job in plan.dynamic}
        choices |= {job.weight.name: "static" for job in plan.static}
        choices |= self._encode_int4(plan)
        batches, report.calibration = self._calibration(plan)
        self._describe(report, plan, source.float_weights)
        report.command = convert_command(source, self.options(self.recipe.effort))
        write_repo(source, self.float_model, choices, batches, report, folder)

    def _calibration(self, plan: GraphPlan) -> tuple[list[Batch], str | None]:
        """The batches that the graph is calibrated on, and the name that the card gives all the data that shaped it."""
        source, tokens = self.source, self.recipe.calibration_tokens
        if plan.calibrates_products and (found := graph_calibration(source, source.calibration_samples, tokens)):
            return found
        batches = source.calibration(plan.calibration_tokens).batches if plan.static else []
        return batches, source.calibrated_on if plan.needs_data else None

    def _encode_int4(self, plan: GraphPlan) -> dict[str, Matrix]:
        encoded = encode_at_effort(plan.int4, lambda: self.calibration(plan.calibration_tokens), plan.effort)
        tracked = track(encoded, f"Quantizing {len(plan.int4)} layers", len(plan.int4)) if plan.int4 else ()
        return {job.weight.name: job.matrix(parts) for job, parts in tracked}

    def _describe(self, report: Report, plan: GraphPlan, weights: FloatWeights) -> None:
        lacks_static = self.recipe.method == "int8-static" and not plan.static
        report.caveats += [*self.head_caveats, *([ALL_DYNAMIC] if lacks_static else [])]
        report.source_bytes = source_bytes(self.source, weights)
        report.float_layers = float_layers(weights, plan.kept_float)

    def ladder(self, scratch: Path) -> Ladder:
        return GroupLadder(self, uniform_rungs(("int8", {})), {"linear"})

    @classmethod
    def check_export(cls, checkpoint: ModelFiles, trust_remote_code: bool) -> None:
        """Refuses a generative model before its weights are downloaded and decoded."""
        modules = [name for names in module_weights(checkpoint).values() for name in names]
        checkpoint.fetch([*companion_names(checkpoint, trust_remote_code), *modules])
        skeleton = build_skeleton(read_config(checkpoint.folder, trust_remote_code), trust_remote_code)
        require_exportable(skeleton, task_for(skeleton, checkpoint.folder, trust_remote_code))

    @classmethod
    def export(cls, checkpoint: ModelFiles, report: Report, folder: Path, trust_remote_code: bool) -> None:
        (decoded := folder.parent / "decoded").mkdir()
        write_model(checkpoint, report, decoded, trust_remote_code)
        export_onnx(checkpoint, SourceModel(locate(decoded), trust_remote_code), report, folder)


TARGET = OnnxRepo
