"""Maps the tensor names in a file to the parameter names in a model, as transformers does when it loads."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial

from torch import Tensor
from transformers import PreTrainedModel

from hfquant.checkpoint.reader import Stored
from hfquant.loader import internals


class Renamer:
    """Applies transformers' renaming rules to one key at a time, and adds or strips the base model's prefix."""

    def __init__(self, model: PreTrainedModel, transforms: Iterable[internals.Transform]) -> None:
        self.renamings, self.converters = internals.split_transforms(transforms)
        self.prefix, self.targets = model.base_model_prefix, model.state_dict()

    def __call__(self, key: str) -> tuple[str, str | None]:
        """Returns the key's name in the model, and the pattern of the converter that it goes through, if any."""
        name, pattern = internals.rename_key(key, self.renamings, self.converters, self.prefix, self.targets)
        if name not in self.targets and key in self.targets:
            return key, None
        return name, pattern


def under_model_names(model: PreTrainedModel, tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Returns a file's tensors under the model's names, fused or split where layouts differ. No values are read."""
    rename = Renamer(model, internals.default_transforms(model))
    converters = {pattern: converter for converter in rename.converters for pattern in converter.source_patterns}
    named: dict[str, Stored] = {}
    inputs: dict[str, list[tuple[str, str]]] = {}
    for key in internals.in_loading_order(tensors):
        name, pattern = rename(key)
        if pattern is not None and name in rename.targets:
            inputs.setdefault(name, []).append((key, pattern))
        else:
            named[key if pattern is not None or name in named else name] = tensors[key]

    def convert(first: str, fetch: Callable[[Stored], Tensor]) -> dict[str, Tensor]:
        converter = deepcopy(converters[inputs[first][0][1]])
        for key, pattern in inputs[first]:
            converter.add_tensor(first, key, pattern, partial(fetch, tensors[key]))
        results = converter.convert(first, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    def read(first: str, name: str, rows: slice) -> Tensor:
        if first not in latest:  # a fused tensor is read in many slices, and is built once for them all
            latest.clear()
            latest[first] = convert(first, Stored.load)
        return Stored.of(latest[first][name]).read(rows)

    latest: dict[str, dict[str, Tensor]] = {}
    for first in inputs:
        for name, result in convert(first, Stored.on_meta).items():
            named[name] = Stored(tuple(result.shape), result.dtype, partial(read, first, name))
    return named
