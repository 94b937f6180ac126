"""Finds the batch norms that can be folded into a convolution, by watching the model run once."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from hfquant.methods.calibration.batches import Calibration


class _Readers(TorchFunctionMode):
    """Records every torch operation's use of a convolution's output, and whether it happened inside a batch norm."""

    def __init__(self) -> None:
        super().__init__()
        self.outputs: dict[int, tuple[str, Tensor]] = {}  # by id; the tensor is held so that its id is not reused
        # Each convolution's readers, and each norm's sources. None stands for any other operation.
        self.readers: dict[str, set[str | None]] = defaultdict(set)
        self.sources: dict[str, set[str | None]] = defaultdict(set)
        self.inside: str | None = None  # the norm that is running

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):  # reading only the shape does not count
            for leaf in tree_leaves((args, kwargs)):
                if id(leaf) in self.outputs:
                    self.readers[self.outputs[id(leaf)][0]].add(self.inside)
        return result

    def made(self, name: str, output: Tensor) -> None:
        self.outputs[id(output)] = name, output

    def enter(self, name: str, x: Tensor) -> None:
        self.inside = name
        self.sources[name].add(self.outputs.get(id(x), (None,))[0])


@torch.no_grad()
def find_folds(calibration: Calibration, convolutions: list[str]) -> dict[str, str]:
    """Maps each convolution to the batch norm that can be folded into it.

    The norm must be the only reader of the convolution's output, read nothing else, and be affine.
    """
    model, mode = calibration.model, _Readers()
    norms = {name: module for name, module in model.named_modules() if module._buffers.get("running_var") is not None}
    names = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    norms = {name: norm for name, norm in norms.items() if names[norm] == 1}  # it would live on under its other name
    if not (norms and convolutions):
        return {}
    with ExitStack() as cleanup:
        for name in convolutions:
            convolution = model.get_submodule(name)
            cleanup.enter_context(convolution.register_forward_hook(lambda _, __, y, name=name: mode.made(name, y)))
        for name, norm in norms.items():
            cleanup.enter_context(norm.register_forward_pre_hook(lambda _, args, name=name: mode.enter(name, args[0])))
            cleanup.enter_context(norm.register_forward_hook(lambda *_: setattr(mode, "inside", None)))
        with mode:
            calibration.run(calibration.batches[0])
    pairs = ((name, next(iter(readers))) for name, readers in mode.readers.items() if len(readers) == 1)
    return {n: norm for n, norm in pairs if norm and mode.sources[norm] == {n} and scale_and_shift(model, n, norm)}


@torch.no_grad()
def scale_and_shift(model: nn.Module, convolution: str, norm: str) -> tuple[Tensor, Tensor] | None:
    """Returns the [channels] scale and shift with norm(x) = scale * x + shift, or None if the norm is not affine.

    They come from running it on four constant inputs, not from its parameters. That handles frozen batch norms of any
    class, and detects those with a built-in activation.
    """
    module, axes = model.get_submodule(norm), len(model.get_submodule(convolution).kernel_size)  # type: ignore[arg-type]
    variance = module.get_buffer("running_var")
    points = torch.tensor([0.0, 1024.0, -1024.0, 1.0]).to(variance)
    probes = points.view(4, 1, *[1] * axes).repeat(1, len(variance), *[1] * axes)
    shift, high, low, one = module(probes).flatten(1).float().cpu()
    scale = (high - low) / 2048
    is_symmetric = torch.allclose(high + low, 2 * shift, atol=1e-2 * float(high.abs().max()))
    is_straight = torch.allclose(one, scale + shift, rtol=1e-2, atol=1e-2 * float(shift.abs().max()) + 1e-6)
    return (scale, shift) if is_symmetric and is_straight else None
