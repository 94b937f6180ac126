"""Writes a checkpoint: a plan gives each weight a method, and the codes stream to disk a tensor at a time."""

from collections import deque
from functools import cache, cached_property, partial
from pathlib import Path

import torch

from hfquant.checkpoint.manifest import Manifest
from hfquant.checkpoint.reader import Stored
from hfquant.codec import fit_ranges
from hfquant.hub.companions import copy_companions, require_hfquant
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.calibration.needs import Work
from hfquant.recipes.execute import Encoded, encode
from hfquant.recipes.plan import Plan, make_plan
from hfquant.recipes.schema import Recipe
from hfquant.report.card import usage_snippet
from hfquant.report.inspection import describe_manifest, read_manifest
from hfquant.report.results import FloatLayer, Report
from hfquant.targets.base import Ladder, Target
from hfquant.targets.native.ladder import FormatLadder
from hfquant.targets.native.writer import check_written, write_config, write_weights
from hfquant.tasks.multimodal.image_text import ImageText
from hfquant.tasks.retrieval.embedding import Embedding
from hfquant.workbench.lineage import convert_command
from hfquant.workbench.sampled_text import require_real_images

RANGE_TOKENS = 32768  # calibration tokens for fitting the embedding ranges, unless the recipe sets a number


class Checkpoint(Target[Recipe]):
    @cached_property
    def rescaled(self) -> dict[str, Stored]:
        """They keep the source's dtypes, since those that stay float are saved as they are."""
        return {name: own.to(self.source.float_weights.tensors[name].dtype) for name, own in super().rescaled.items()}

    def plan(self, weights: FloatWeights) -> Plan:
        return make_plan(weights, self.recipe, self.source.data.calibration is not None)

    def check(self) -> int:
        plan = self.plan(self.source.outline())
        if plan.needs_data:
            require_real_images(plan, self.source.task, self.source.require_calibration(self.recipe.name))
        return self.nbytes(plan)

    def nbytes(self, plan: Plan) -> int:
        """The size of the plan's weight files."""
        return plan.nbytes

    @property
    def uses_calibration(self) -> bool:
        return self.plan(self.source.outline()).needs_data

    def work(self) -> Work | None:
        return self.plan(self.source.outline()).work

    def preview(self, report: Report) -> None:
        plan = self.plan(self.source.outline())
        manifest = plan.manifest(self.source.files.provenance)
        report.layers = describe_manifest(report.name, manifest, plan.float_weights.tensors, plan.nbytes).layers
        self._describe(report, plan, manifest)
        report.weight_bytes = plan.nbytes + self.source.module_bytes

    def plan_with_values(self) -> Plan:
        """The plan to encode, for which the weights may be read."""
        return self.plan(self.weights)

    def encode(self) -> tuple[Plan, Encoded]:
        weights = (plan := self.plan_with_values()).float_weights
        weights.require_finite(weights.tensors if plan.needs_data else plan.plain_tensors())
        return encode(plan, cache(partial(self.calibration, sampled=plan.samples_text)), self.float_model)

    def help(self, scratch: Path) -> None:
        encoded = self.encode()[1]
        deque(() if self.recipe.finetune else encoded, maxlen=0)  # after training, the first rank rounds alone

    def write(self, report: Report, folder: Path) -> None:
        source, (plan, encoded) = self.source, self.encode()
        write_weights(plan, encoded, folder)
        manifest = plan.manifest(source.files.provenance)
        write_config(source.raw_config, manifest, folder)
        copy_companions(source.files, folder, source.trust_remote_code)
        require_hfquant(folder)
        report.layers = check_written(plan, folder)
        self._describe(report, plan, manifest)
        report.count_weight_bytes(folder)
        report.calibration, report.only_ranges = source.calibrated_on if plan.needs_data else None, not plan.needs_data
        report.command = convert_command(
            source, self.options(plan.effort.name if plan.needs_data else self.recipe.effort)
        )
        report.usage = usage_snippet(source.task, None, source.trust_remote_code)

    def _describe(self, report: Report, plan: Plan, manifest: Manifest) -> None:
        tensors = plan.float_weights.tensors
        report.source, report.recipe, report.dropped = manifest.source, manifest.recipe, manifest.dropped
        report.float_layers = [
            FloatLayer(name=name, bytes=tensors[name].nbytes, reason=why) for name, why in plan.kept_float.items()
        ]

    def finishes(self, benchmark: bool) -> bool:
        """Whether the checkpoint gets the ranges that `EmbeddingCodec` needs to quantize an embedder's vectors."""
        wanted = benchmark or self.source.data.calibration is not None
        return wanted and type(self.source.task) in (Embedding, ImageText) and bool(self.source.calibration_samples)

    @torch.no_grad()
    def finish(self, report: Report, folder: Path) -> None:
        source, manifest = self.source, read_manifest(folder)
        model, task, samples = source.load(folder), source.task, source.require_calibration(self.recipe.name)
        batches = task.calibration_batches(samples, model, self.recipe.calibration_tokens or RANGE_TOKENS)
        vectors = torch.cat([task.outputs(model, batch).vectors for batch in batches])  # type: ignore[misc]
        manifest.embedding_ranges = fit_ranges(vectors, self.recipe.embedding_percentile)
        write_config(source.raw_config, manifest, folder)
        report.calibration = report.calibration or samples.name

    def ladder(self, scratch: Path) -> Ladder:
        return FormatLadder(self)


TARGET = Checkpoint
