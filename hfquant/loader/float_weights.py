"""The float model that is to be quantized: its modules, and a way to read each of its tensors."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import _lru_cache_wrapper, lru_cache
from math import prod

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hfquant.checkpoint.reader import Stored
from hfquant.checkpoint.verify import first_not_finite
from hfquant.errors import InputError, some
from hfquant.layers.find import distinct, tied_groups
from hfquant.layers.lazy import LazyTensor
from hfquant.layers.swap import quantized_weights
from hfquant.loader import internals
from hfquant.loader.naming import under_model_names

# Buffers that older versions of transformers saved, and that today's classes compute.
OBSOLETE = re.compile(r"(^|\.)(inv_freq|position_ids|masked_bias|_float_tensor|(cos|sin)_cached)$")


@dataclass
class FloatWeights:
    """A float model's modules, and a lazy handle on each of its tensors, whether in memory or on disk."""

    model: nn.Module
    tensors: dict[str, Stored]  # tied tensors once, under their first name; includes those the model has no place for
    groups: list[list[str]]  # for each of the model's tensors, all the names that it is tied under
    dropped: list[str] = field(default_factory=list)  # stored buffers that the model now computes itself
    missing: list[str] = field(default_factory=list)  # the head's tensors that the files lack
    folded: dict[str, str] = field(default_factory=dict)  # convolution -> the batch norm folded into it
    dtype: str = ""  # the dtype that most of the source's weights are stored in

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def __post_init__(self) -> None:
        self.dtype = self.dtype or self.commonest_dtype()

    def commonest_dtype(self) -> str:
        counts = dict.fromkeys(("float32", "float16", "bfloat16"), 0)
        for tensor in self.tensors.values():
            if (name := str(tensor.dtype).removeprefix("torch.")) in counts:
                counts[name] += prod(tensor.shape)
        return max(counts, key=counts.__getitem__)

    @classmethod
    def in_memory(cls, model: nn.Module) -> "FloatWeights":
        if not isinstance(model, nn.Module):
            raise InputError(f"hfquant quantizes a torch.nn.Module, not a {type(model).__name__}.")
        if any(quantized_weights(model)):
            raise InputError("This model is already quantized. Start from its float source.")
        state = {name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
        if absent := [name for name, tensor in state.items() if tensor.is_meta]:
            raise InputError(f"{some(absent)} is offloaded or was never loaded. For large models, use hfquant.convert.")
        groups = [names for names in distinct(tied_groups(model)) if names[0] in state]
        return cls(model, {names[0]: Stored.of(state[names[0]]) for names in groups}, groups)

    @classmethod
    def on_disk(cls, skeleton: PreTrainedModel, stored: dict[str, Stored], compare: bool = True) -> "FloatWeights":
        """Matches the tensors of a model's files to the parameters of its skeleton.

        A file may store both sides of a tie. With `compare`, both are read, and stay separate if they differ. Without
        it they are assumed equal, and no values are read.
        """
        named, expected = under_model_names(skeleton, stored), skeleton.state_dict()
        float_weights, missing = cls(skeleton, {}, []), []
        for names in distinct(tied_groups(skeleton)):
            present = {name: named.pop(name) for name in names if name in named}
            if not present:
                missing += [name for name in names[:1] if expected[name].is_meta]
                continue
            first = next(iter(present.values()))
            untied = [
                name for name, other in present.items() if compare and other is not first and _differ(first, other)
            ]
            for group in ([name for name in names if name not in untied], *([name] for name in untied)):
                float_weights.groups.append(group)
                float_weights.tensors[group[0]] = tensor = present.get(group[0], first)
                if tensor.shape != expected[group[0]].shape:
                    raise InputError(
                        f"{group[0]} is {list(tensor.shape)} in the weights, but config.json makes it "
                        f"{list(expected[group[0]].shape)}. The two files do not belong together."
                    )
        float_weights.missing = _missing_from_head(skeleton, missing)

        computed = {name for name, _ in skeleton.named_buffers()} - expected.keys()
        for name, tensor in named.items():
            is_mask = len(tensor.shape) == 4 and tensor.shape[:2] == (1, 1) and name.endswith((".bias", "mask"))
            if is_mask or OBSOLETE.search(name) or {name, f"{skeleton.base_model_prefix}.{name}"} & computed:
                float_weights.dropped.append(name)
            else:
                float_weights.tensors[name] = tensor
        float_weights.dtype = float_weights.commonest_dtype()
        return float_weights

    def require_finite(self, names: Iterable[str]) -> None:
        """Raises if one of these tensors holds NaN or infinity, which the loader would refuse later."""
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        if name := first_not_finite({name: self.tensors[name] for name in names}, parameters):
            raise InputError(f"{name} holds NaN or infinity, so the source model is broken. Check how it was saved.")

    def fill(self, skeleton: nn.Module, device: torch.device) -> None:
        """Makes a skeleton runnable. Matrices stay on disk, and are read when an operation needs them."""
        read = lru_cache(maxsize=3)(Stored.load)  # every batch starts with the same few embeddings
        for names in self.groups:
            stored, value = self.tensors[names[0]], None
            for name in names:
                path, _, attribute = name.rpartition(".")
                module = skeleton.get_submodule(path)
                if attribute in module._buffers:
                    module._buffers[attribute] = stored.load().to(getattr(module, attribute).dtype)
                elif (empty := module._parameters.get(attribute)) is not None and empty.is_meta:
                    if value is None and len(stored.shape) > 1:
                        value = LazyTensor(stored.shape, empty.dtype, device, _CachedRead(read, stored))
                    elif value is None:
                        value = nn.Parameter(stored.load().to(device, empty.dtype), requires_grad=False)
                    module._parameters[attribute] = value
        for module in skeleton.modules():  # zeros for what the checkpoint lacks, such as an unused pooler
            for attribute, empty in module._parameters.items():
                if empty is not None and empty.is_meta:
                    zeros = torch.zeros_like(empty, device=device)
                    module._parameters[attribute] = nn.Parameter(zeros, requires_grad=False)
            module._buffers.update({name: b.to(device) for name, b in module._buffers.items() if b is not None})


@dataclass(frozen=True)
class _CachedRead:
    read: "_lru_cache_wrapper[Tensor]"  # one for the whole model
    stored: Stored

    def __call__(self) -> Tensor:
        return self.read(self.stored)


def forget_reads(model: nn.Module) -> None:
    """Frees the matrices that a filled skeleton read last. Its table and its head can be gigabytes each."""
    for parameter in model.parameters():
        if isinstance(parameter, LazyTensor) and isinstance(parameter.produce, _CachedRead):
            parameter.produce.read.cache_clear()


def _differ(a: Stored, b: Stored) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return True
    return not all(torch.equal(x, y) for x, y in zip(a.pieces(), b.pieces(), strict=True))


def _missing_from_head(model: PreTrainedModel, missing: list[str]) -> list[str]:
    """Raises if the files lack a tensor of the base model, and returns those that they lack of the head.

    transformers initialises missing tensors at random. That is normal for a head that is yet to be trained, or an
    unused pooler. Anywhere else, the model would load and compute garbage.
    """
    optional = [*internals.optional_patterns(model), r"(^|\.)pooler\.", "masked_spec_embed"]
    missing = [name for name in missing if not any(re.search(pattern, name) for pattern in optional)]
    in_base = [name for name in missing if model.base_model is model or name.startswith(f"{model.base_model_prefix}.")]
    if in_base:
        raise InputError(f"The weights lack {some(in_base)}, which {type(model).__name__} needs.")
    return missing
