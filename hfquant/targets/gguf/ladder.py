"""The tensor types that `auto` chooses among for a GGUF file, with each one's measured error."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from hfquant.formats.blocks import SUPER_BLOCK
from hfquant.formats.ggml import GGML_FORMATS
from hfquant.methods.allocation import Allocator
from hfquant.methods.blocks import relative_error
from hfquant.targets.base import Ladder, Target
from hfquant.targets.gguf.file.contents import Contents, FileTensor
from hfquant.targets.gguf.file.mixes import MIXES, fitting_type, is_quantizable, types_of
from hfquant.targets.gguf.file.reader import tensor_bytes
from hfquant.targets.gguf.plan import FilePlan, plan_mix
from hfquant.targets.gguf.write import Encoder
from hfquant.targets.ladders import sensitivity_of

LADDER = (*GGML_FORMATS, "F16")  # a type that a matrix's rows do not fit stands for its fallback
UNMEASURED = "IQ2_M"  # the smallest mix, for tensors that calibration does not reach, such as a block that drafts
LABELS = [mix for mix in MIXES if mix not in ("BF16", "MXFP4")]  # those two would say what the file does not hold


class TypeLadder(Ladder):
    """ggml's types, as rungs for each matrix. All trials share the encoder."""

    middling_rung = LADDER.index("Q5_0")

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder

    def smallest(self) -> Target[Any]:
        layout = self.encoder.target.outline
        return self._trial(layout, {tensor: 0 for tensor in layout.tensors if is_quantizable(tensor)})

    @cached_property
    def _groups(self) -> list[list[FileTensor]]:
        """The file's tensors, in groups that take one type, since they are cut from one of the model's matrices."""
        found, encoder = defaultdict(list), self.encoder
        for tensor in filter(is_quantizable, encoder.layout.tensors):
            if all(map(encoder.shares_rows, tensor.leaves)):
                found[tensor.leaves[0].source].append(tensor)
        return list(found.values())

    @cached_property
    def allocator(self) -> Allocator:
        return _allocator(self.encoder, self._groups)

    def target(self, choice: np.ndarray) -> Target[Any]:
        chosen = zip(self._groups, choice, strict=True)
        return self._trial(self.encoder.layout, {tensor: rung for tensors, rung in chosen for tensor in tensors})

    def _trial(self, layout: Contents, rungs: dict[FileTensor, int]) -> Target[Any]:
        """The file is named after the mix of the nearest size."""
        types = {tensor.name: fitting_type(LADDER[rung], tensor.shape[-1]) for tensor, rung in rungs.items()}
        plan = FilePlan("auto", "F16", layout, types_of(layout, UNMEASURED) | types)
        label = min(LABELS, key=lambda mix: abs(plan_mix(layout, mix).nbytes - plan.nbytes))
        return self.encoder.target.trial(self.encoder, replace(plan, label=label))


def _allocator(encoder: Encoder, groups: list[list[FileTensor]]) -> Allocator:
    """What each group of tensors costs in each type.

    Without a rotation, matrices differ in how heavy their tails are. So each type's error is measured on each.
    """
    floats = encoder.target.weights
    sources = [[encoder.weights[str(leaf.source)] for leaf in tensors[0].leaves] for tensors in groups]
    jobs = [encoder.job(weight.name, "Q8_0", calibrates=True) for weights in sources for weight in weights]
    sensitivity = sensitivity_of(encoder.target, jobs, encoder.work(bits=math.inf))
    sizes, losses = np.zeros((2, len(groups), len(LADDER)))
    for i, (weights, tensors) in enumerate(zip(sources, groups, strict=True)):
        types = [fitting_type(wanted, tensors[0].shape[-1]) for wanted in LADDER]
        sample = tensors[0].read(floats.tensors).flatten(0, -2)
        errors = {type: relative_error(GGML_FORMATS[type], sample) for type in set(types) - {"F16"}}
        if weights[0].name == encoder.head:
            for type in (type for type in errors if GGML_FORMATS[type].super_block == SUPER_BLOCK):
                errors[type] += encoder.head_noise
        sizes[i] = [sum(tensor_bytes(tensor.shape, type) for tensor in tensors) for type in types]
        own = [(weight, sensitivity[weight.name]) for weight in weights]
        factor = sum(found.rounded if "embedding" in weight.kinds else found.with_gptq for weight, found in own)
        losses[i] = [errors.get(type, 0) * factor for type in types]
    return Allocator(sizes, losses)
