"""The tensor types that `auto` chooses among for a GGUF file, with each one's measured error."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from hfquant.formats.ggml import GGML_FORMATS, SUPER_BLOCK
from hfquant.methods.allocation import Allocator
from hfquant.methods.calibration.needs import TOKENS_PER_BATCH, Work
from hfquant.methods.calibration.sensitivity import measure_sensitivity
from hfquant.methods.ggml import relative_error
from hfquant.targets.base import Ladder, Target
from hfquant.targets.gguf.file.contents import Contents, FileTensor
from hfquant.targets.gguf.file.mixes import MIXES, fitting_type, is_quantizable, types_of
from hfquant.targets.gguf.file.reader import tensor_bytes
from hfquant.targets.gguf.plan import FilePlan, plan_mix
from hfquant.targets.gguf.write import Encoder
from hfquant.workbench.resources import announce_search

SEARCH_BATCHES = 16  # of the calibration data, to measure sensitivity on
LADDER = (*GGML_FORMATS, "F16")  # a type that a matrix's rows do not fit stands for its fallback


class TypeLadder(Ladder):
    """ggml's types, as rungs for each matrix. All trials share the encoder."""

    middling_rung = LADDER.index("Q5_0")

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder

    def smallest(self) -> Target[Any]:
        layout = self.encoder.target.outline
        return self._trial(layout, {tensor: 0 for tensor in layout.tensors if is_quantizable(tensor)})

    @cached_property
    def _cut_from(self) -> dict[str, list[FileTensor]]:
        """For each of the model's matrices, the file's tensors that hold its rows."""
        found, encoder = defaultdict(list), self.encoder
        for tensor in filter(is_quantizable, encoder.layout.tensors):
            if tensor.source in encoder.weights:
                found[str(tensor.source)].append(tensor)
        return found

    @cached_property
    def allocator(self) -> Allocator:
        return _allocator(self.encoder, self._cut_from)

    def target(self, choice: np.ndarray) -> Target[Any]:
        chosen = zip(self._cut_from.values(), choice, strict=True)
        return self._trial(self.encoder.layout, {tensor: rung for tensors, rung in chosen for tensor in tensors})

    def _trial(self, layout: Contents, rungs: dict[FileTensor, int]) -> Target[Any]:
        """The file is named after the mix of the nearest size."""
        types = {tensor.name: fitting_type(LADDER[rung], tensor.shape[-1]) for tensor, rung in rungs.items()}
        plan = FilePlan("auto", "F16", layout, types_of(layout, MIXES[-1]) | types)
        label = min(MIXES, key=lambda mix: abs(plan_mix(layout, mix).nbytes - plan.nbytes))
        return self.encoder.target.trial(self.encoder, replace(plan, label=label))


def _allocator(encoder: Encoder, cut_from: dict[str, list[FileTensor]]) -> Allocator:
    """What each matrix costs in each type.

    Without a rotation, matrices differ in how heavy their tails are. So each type's error is measured on each.
    """
    announce_search(
        Work(list(encoder.weights.values()), encoder.effort, encoder.tokens), SEARCH_BATCHES * TOKENS_PER_BATCH
    )
    floats = encoder.target.weights
    jobs = [encoder.job(name, "Q8_0", calibrates=True) for name in cut_from]
    sensitivity = measure_sensitivity(jobs, encoder.calibration.thinned(SEARCH_BATCHES))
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
    return Allocator(sizes, losses)
