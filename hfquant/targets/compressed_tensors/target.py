"""Converts a float model to the compressed-tensors layout. Each weight is rounded once, on its scheme's own grid."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import get_args

import torch

from hfquant.formats.uniform_int4 import Group
from hfquant.hub.model_files import ModelFiles
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.base import Job
from hfquant.methods.rowwise import RoundRowInt8
from hfquant.methods.runtime_grids import IntegerGroups, RoundNvfp4
from hfquant.methods.uniform_int4 import RoundUniformInt4
from hfquant.recipes.plan import Plan, make_plan
from hfquant.report.results import Report
from hfquant.targets.base import Ladder
from hfquant.targets.compressed_tensors import vllm_rules
from hfquant.targets.compressed_tensors.activations import input_global_scales
from hfquant.targets.compressed_tensors.choice import choose, must_decode_on_load, scheme_for
from hfquant.targets.compressed_tensors.experts import is_stack
from hfquant.targets.compressed_tensors.export import export_checkpoint, present, rounding_to
from hfquant.targets.compressed_tensors.layout import compressed_layout
from hfquant.targets.compressed_tensors.schemes import NVFP4
from hfquant.targets.ladders import GroupLadder, uniform_rungs
from hfquant.targets.native.writer import portable
from hfquant.targets.repacked import Repacked, Repacking


class CompressedTensors(Repacked):
    def plan(self, weights: FloatWeights) -> Plan:
        plan, source = make_plan(weights, self.recipe), self.source
        in_float = vllm_rules.float_reasons(source.skeleton, (job.weight.layer for job in plan.jobs))
        jobs = _with_fitting_groups(plan.jobs, set(in_float), getattr(torch, weights.dtype))
        choice = choose({job.weight.name: job.encoding for job in jobs}, weights.tensors, source.skeleton, source.task)
        held = [
            job if encoding == job.encoding else replace(job, method=rounding_to(encoding.format))
            for job in jobs
            if (encoding := choice.encodings.get(job.weight.name))
        ]
        return replace(plan, jobs=held, kept_float=plan.kept_float | choice.kept_float, caveats=choice.caveats)

    def plan_with_values(self) -> Plan:
        """The layers that vLLM fuses share NVFP4's global scale, which just holds the largest of their weights."""
        plan, skeleton = super().plan_with_values(), self.source.skeleton
        peaks = {
            job.weight.name: max(float(rows.abs().max()) for rows in job.chunks())
            for job in plan.jobs
            if isinstance(job.method, RoundNvfp4)
        }
        for names in vllm_rules.fused_weights(skeleton):
            if names and names[0] in peaks and not is_stack(skeleton, names[0]):
                peaks |= dict.fromkeys(names, max(peaks[name] for name in names))
        jobs = [
            replace(job, method=job.method.up_to(peaks[job.weight.name])) if isinstance(job.method, RoundNvfp4) else job
            for job in plan.jobs
        ]
        return replace(plan, jobs=jobs)

    @cached_property
    def smoothing(self) -> float:
        """As in a checkpoint, W8A8 is smoothed if the user gave data. Here the scales go into the layers before."""
        if self.source.data.calibration is None or self.recipe.searches:
            return 0.0
        methods = (job.method for job in self.plan(self.source.outline()).jobs)
        return max((m.smoothing for m in methods if isinstance(m, RoundRowInt8) and not m.weight_only), default=0.0)

    def repacking(self, plan: Plan, to_write: bool) -> Repacking:
        source, floats, encodings = self.source, plan.float_weights, {j.weight.name: j.encoding for j in plan.jobs}
        input_scales = {}
        if to_write and (names := [name for name, encoding in encodings.items() if scheme_for(encoding) == NVFP4]):
            input_scales = input_global_scales(self.calibration(plan.calibration_tokens, plan.samples_text), names)
        config = portable(source.raw_config) | {"dtype": floats.dtype}
        return compressed_layout(config, floats.tensors, encodings, source.skeleton, source.task, input_scales)

    def present(self, report: Report, repacking: Repacking) -> None:
        present(report, repacking, self.source.skeleton, self.source.task, self.source.trust_remote_code)

    def ladder(self, scratch: Path) -> Ladder:
        def sharing_a_scheme(names: list[str]) -> list[list[str]]:
            needs_one = must_decode_on_load(self.source.skeleton, self.source.task, names)
            return [names] if needs_one else vllm_rules.fused_weights(self.source.skeleton)

        rungs = uniform_rungs(("row-int8", {"weight_only": True}))
        return GroupLadder(self, rungs, {"linear", "experts"}, sharing_a_scheme)

    @classmethod
    def export(cls, checkpoint: ModelFiles, report: Report, folder: Path, trust_remote_code: bool) -> None:
        export_checkpoint(checkpoint, report, folder, trust_remote_code)


def _with_fitting_groups(jobs: list[Job], float_layers: set[str], dtype: torch.dtype) -> list[Job]:
    """Narrows each size of group to the widest that divides all the layers which ask for it, so that they share one."""
    groups = sorted(get_args(Group))
    widths = {group: set[int]() for group in groups}
    for job in jobs:
        is_held = job.weight.kinds <= {"linear", "experts"} and job.weight.layer not in float_layers
        if (
            is_held
            and isinstance(job.method, IntegerGroups | RoundUniformInt4)
            and job.encoding.columns % groups[0] == 0
        ):
            widths[job.method.group].add(job.encoding.columns)
    fitting = {
        asked: max(group for group in groups if group <= asked and not any(width % group for width in own))
        for asked, own in widths.items()
    }

    def fitted(job: Job) -> Job:
        method = job.method.in_dtype(dtype) if isinstance(job.method, IntegerGroups) else job.method
        if isinstance(method, IntegerGroups | RoundUniformInt4):
            method = method.model_copy(update={"group": fitting[method.group]})
        return replace(job, method=method)

    return list(map(fitted, jobs))


TARGET = CompressedTensors
