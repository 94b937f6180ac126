"""The tensor types that `auto` chooses among for a GGUF file, with each one's measured error."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from hfquant.formats.ggml import GGML_FORMATS, SUPER_BLOCK
from hfquant.methods.allocation import Allocator
from hfquant.methods.base import Job
from hfquant.methods.calibration.effort import TOKENS_PER_BATCH
from hfquant.methods.calibration.sensitivity import measure_sensitivity
from hfquant.methods.ggml import relative_error
from hfquant.targets.base import Ladder, Target
from hfquant.targets.gguf.file.contents import Contents, FileTensor
from hfquant.targets.gguf.file.mixes import MIXES, fitting_type, is_quantizable, tensor_bytes, types_of
from hfquant.targets.gguf.plan import FilePlan, plan_mix
from hfquant.targets.gguf.write import Encoder

SEARCH_BATCHES = 16  # of the calibration data, to measure sensitivity on
LADDER = (*GGML_FORMATS, "F16")  # a type that a matrix's rows do not fit stands for its fallback


class TypeLadder(Ladder):
    """ggml's types, as rungs for each matrix.

    `outline` serves before the download. `encoder` makes the one encoder that all trials share.
    """

    middling_rung = LADDER.index("Q5_0")

    def __init__(
        self, outline: Contents, encoder: Callable[[], Encoder], writer: Callable[[Encoder, FilePlan], Target[Any]]
    ) -> None:
        self.outline, self.encoder, self.writer = outline, cache(encoder), writer

    def smallest_bytes(self) -> int:
        layout = self.outline
        smallest = {t.name: fitting_type(LADDER[0], t.shape[-1]) for t in layout.tensors if is_quantizable(t)}
        return FilePlan("auto", MIXES[-1], layout, types_of(layout, MIXES[-1]) | smallest).nbytes

    @cached_property
    def _cut_from(self) -> dict[str, list[FileTensor]]:
        """For each of the model's matrices, the file's tensors that hold its rows."""
        found, encoder = defaultdict(list), self.encoder()
        for tensor in filter(is_quantizable, encoder.layout.tensors):
            if tensor.source in encoder.weights:
                found[str(tensor.source)].append(tensor)
        return found

    @cached_property
    def allocator(self) -> Allocator:
        return _allocator(self.encoder(), self._cut_from)

    def nbytes(self, choice: np.ndarray) -> int:
        return self._plan(choice).nbytes

    def target(self, choice: np.ndarray) -> Target[Any]:
        """What writes a choice. The file is named after the mix of the nearest size."""
        plan = self._plan(choice)
        size = plan.nbytes
        label = min(MIXES, key=lambda mix: abs(plan_mix(plan.layout, mix).nbytes - size))
        return self.writer(self.encoder(), replace(plan, label=label))

    def _plan(self, choice: np.ndarray) -> FilePlan:
        layout, chosen = self.encoder().layout, zip(self._cut_from.values(), choice, strict=True)
        types = {t.name: fitting_type(LADDER[rung], t.shape[-1]) for tensors, rung in chosen for t in tensors}
        return FilePlan("auto", "F16", layout, types_of(layout, MIXES[-1]) | types)


def _allocator(encoder: Encoder, cut_from: dict[str, list[FileTensor]]) -> Allocator:
    """What each matrix costs in each type.

    Without a rotation, matrices differ in how heavy their tails are. So each type's error is measured on each.
    """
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
