"""`--to gguf --recipe auto`: a type for each tensor, by its measured sensitivity, within a size or a fidelity."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hfquant.common.progress import log
from hfquant.exports.gguf.layout import FileTensor, Layout
from hfquant.exports.gguf.mixes import MIXES, fitting_type, is_quantizable, tensor_bytes, types_of
from hfquant.formats.ggml import GGML_FORMATS, SUPER_BLOCK
from hfquant.methods.base import Job
from hfquant.methods.calibration.effort import TOKENS_PER_BATCH
from hfquant.methods.calibration.sensitivity import measure_sensitivity
from hfquant.methods.ggml import relative_error
from hfquant.pipeline.auto.allocation import Allocator
from hfquant.pipeline.auto.goals import Goals
from hfquant.pipeline.gguf.plan import FilePlan, plan_mix
from hfquant.pipeline.gguf.write import Encoder
from hfquant.pipeline.source_model import SourceModel
from hfquant.recipes.gguf import GgufRecipe
from hfquant.report.results import Layer

SEARCH_BATCHES = 16  # of the calibration data, to measure sensitivity on
LADDER = (*GGML_FORMATS, "F16")  # a type that a matrix's rows do not fit stands for its fallback


@dataclass(frozen=True)
class Trial:
    path: Path
    plan: FilePlan
    layers: list[Layer]
    figures: dict[str, float]

    @property
    def nbytes(self) -> int:
        return self.plan.nbytes


def smallest_bytes(layout: Layout) -> int:
    """The size of the smallest file, without reading the weights."""
    smallest = {t.name: fitting_type(LADDER[0], t.shape[-1]) for t in layout.tensors if is_quantizable(t)}
    return FilePlan("auto", MIXES[-1], layout, types_of(layout, MIXES[-1]) | smallest).nbytes


def search(
    source: SourceModel, recipe: GgufRecipe, layout: Layout, scratch: Path, measure: Callable[[Path], dict[str, float]]
) -> tuple[Path, FilePlan, list[Layer]]:
    """Writes the best file for the recipe's goals in `scratch`. `measure` gives a file's fidelity figures."""
    goals, encoder = Goals.of(recipe.require), Encoder(source, recipe, layout, scratch)
    cut_from: dict[str, list[FileTensor]] = defaultdict(list)
    for tensor in filter(is_quantizable, layout.tensors):
        if tensor.source in encoder.weights:
            cut_from[str(tensor.source)].append(tensor)
    allocator, trials = _allocator(encoder, cut_from), dict[bytes, Trial]()
    fixed, sizes_of_mixes = types_of(layout, MIXES[-1]), {mix: plan_mix(layout, mix).nbytes for mix in MIXES}

    def plan(choice: np.ndarray) -> FilePlan:
        chosen = zip(cut_from.values(), choice, strict=True)
        types = fixed | {t.name: fitting_type(LADDER[rung], t.shape[-1]) for tensors, rung in chosen for t in tensors}
        unnamed = FilePlan("auto", "F16", layout, types)
        size = unnamed.nbytes
        return replace(unnamed, label=min(MIXES, key=lambda mix: abs(sizes_of_mixes[mix] - size)))

    def attempt(choice: np.ndarray) -> Trial:
        if (key := choice.tobytes()) not in trials:
            path, planned = scratch / f"trial-{len(trials)}.gguf", plan(choice)
            layers = encoder.write(planned, path)
            trials[key] = Trial(path, planned, layers, measure(path) if goals.max_size is None else {})
            aims = {goal.figure for goal in goals.fidelity}
            shown = "".join(f", {name} {value:.4g}" for name, value in trials[key].figures.items() if name in aims)
            log.info("Tried %.1f MB%s", planned.nbytes / 1e6, shown)
        return trials[key]

    if goals.max_size is None:
        best, _ = goals.smallest_passing(allocator, attempt, LADDER.index("Q5_0"))
    else:
        best = attempt(allocator.fit(goals.max_size, lambda choice: plan(choice).nbytes))
    return best.path, best.plan, best.layers


def _allocator(encoder: Encoder, cut_from: dict[str, list[FileTensor]]) -> Allocator:
    """Without a rotation, matrices differ in how heavy their tails are. So each type's error is measured on each."""
    encoder.effort.announce_search(list(encoder.weights.values()), encoder.tokens, SEARCH_BATCHES * TOKENS_PER_BATCH)
    floats = encoder.to_round
    jobs: list[Job] = [encoder.job(name, "Q8_0", floats, calibrates=True) for name in cut_from]
    sensitivity = measure_sensitivity(jobs, encoder.calibration(floats).thinned(SEARCH_BATCHES))
    sizes, losses = np.zeros((2, len(jobs), len(LADDER)))
    for i, (job, tensors) in enumerate(zip(jobs, cut_from.values(), strict=True)):
        types = [fitting_type(wanted, tensors[0].shape[-1]) for wanted in LADDER]
        sample, own = tensors[0].read(floats.tensors).flatten(0, -2), sensitivity[job.weight.name]
        errors = {type: relative_error(GGML_FORMATS[type], sample) for type in set(types) - {"F16"}}
        if job.weight.name == encoder.head:
            for type in (type for type in errors if GGML_FORMATS[type].super_block == SUPER_BLOCK):
                errors[type] += encoder.head_noise
        sizes[i] = [sum(tensor_bytes(tensor.shape, type) for tensor in tensors) for type in types]
        factor = own.rounded if "embedding" in job.weight.kinds else own.with_gptq
        losses[i] = [errors.get(type, 0) * factor for type in types]
    return Allocator(jobs, sizes, losses)
