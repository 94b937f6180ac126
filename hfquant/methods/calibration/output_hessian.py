"""Measures output Hessians, which say how errors in a layer's outputs add up or cancel in the model's divergence.

GPTQ counts every output of a layer alike. With G = E[g^T g] over the gradients g of the model's output with respect to
the layer's, the divergence from a weight error E is about trace(G E H E^T), as in YAQA (Tseng et al., 2025,
arXiv:2505.22988). Queries and keys gain most, since attention reads only a few directions of each head.

A backward pass reaches all layers at once, and all their G would not fit in memory. So each layer's gradients go to a
file, as bfloat16, and its G is formed when the layer is rounded.
"""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from hfquant.architectures import architectures
from hfquant.common.devices import release_memory, work_device
from hfquant.common.progress import log, track
from hfquant.common.ranks import Ranks
from hfquant.layers.find import Weight
from hfquant.methods.calibration.batches import Calibration, observable, without_padding
from hfquant.methods.calibration.gradients import OutputGradients
from hfquant.methods.calibration.hessian import token_weights
from hfquant.methods.calibration.journal import naming_a_full_disk
from hfquant.methods.calibration.products import square_of
from hfquant.methods.calibration.tables import is_only_looked_up
from hfquant.methods.calibration.torch_state import without_autocast
from hfquant.methods.two_sided import OutputHessian

HEAVIEST_TOKEN = 8  # gradients have heavier tails than inputs, and a few tokens would make up most of G
# As in Ledoit and Wolf's shrinkage (2004), the damping grows with noise / signal in G's entries off the diagonal. This
# line comes within about 2% of the best one on other text, from 0.1 for keys to 8 for values on few tokens.
LEAST_DAMPING, DAMPING_PER_NOISE, MOST_NOISE = 0.1, 2.0, 8.0
# Each head's queries meet only its own keys. So G's entries between heads are mostly noise, and keep this share.
ACROSS_HEADS = 0.4
FINISHED = "finished"  # an empty file, written last

FormHessian = Callable[[], OutputHessian]


def gains_from_output_hessian(weight: Weight) -> bool:
    """Whether an output Hessian helps this weight: it does in tables, attention, and layers that do not widen.

    The gradients of a layer that widens are too few for its outputs. See mlp_hessian.py for those.
    """
    if is_only_looked_up(weight):
        return True
    if weight.kinds != {"linear"} or weight.uses[1:] or not observable(weight.uses[0]):
        return False
    return weight.geometry.rows <= weight.geometry.columns or weight.in_attention


def output_hessians(weights: list[Weight], calibration: Calibration, scratch: Path) -> dict[str, FormHessian]:
    """Returns what forms G of [outputs, outputs], by weight name, for each layer that affects the output.

    The gradients are kept with the calibration's saved progress, or else in `scratch`. Ranks form a G together.
    """
    ranks = calibration.ranks
    folder = calibration.folder_for(("gradients", ranks.index, [weight.name for weight in weights]))
    folder = folder or scratch / "gradients"
    files = {weight.name: folder / str(number) for number, weight in enumerate(weights)}
    if folder.parent == scratch or not (folder / FINISHED).exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        try:
            _save_gradients(weights, calibration, files)
        except RuntimeError as error:  # a model that is made only for inference may overwrite what autograd needs
            log.info("The model gives no gradients (%r), so its rows are rounded independently.", str(error)[:100])
            for file in files.values():
                file.unlink(missing_ok=True)
        (folder / FINISHED).touch()
        release_memory()
    reached = {name for own in ranks.gather([name for name in files if files[name].exists()]) for name in own}
    return {
        weight.name: partial(_form, files[weight.name], outputs_of(weight), ranks, _head_dim(weight, calibration.model))
        for weight in weights
        if weight.name in reached
    }


def outputs_of(weight: Weight) -> int:
    return weight.geometry.columns if weight.kinds == {"embedding"} else weight.geometry.rows


def _head_dim(weight: Weight, model: nn.Module) -> int | None:
    """Returns the width of the heads of a layer that gives queries or keys, and None for any other layer."""
    blocks = [family.block for family in architectures().values()]
    paths = tuple(f".{path}" for block in blocks for role, path in block.items() if role in ("query", "key"))
    head_dim = getattr(model.get_submodule(weight.layer.rpartition(".")[0]), "head_dim", None)
    return head_dim if weight.layer.endswith(paths) and isinstance(head_dim, int) else None


def _save_gradients(weights: list[Weight], calibration: Calibration, files: dict[str, Path]) -> None:
    gradients = OutputGradients(calibration)

    @without_autocast()
    def append(file: Path, gradient: Tensor) -> None:
        rows = without_padding(gradient, batch).float()
        if rows.isfinite().all() and rows.any():
            rows = (rows * token_weights(rows, HEAVIEST_TOKEN).sqrt()).bfloat16().cpu().contiguous()
            with naming_a_full_disk(file.parent), file.open("ab") as opened:
                opened.write(rows.view(torch.uint8).numpy().data)

    def watch(file: Path, module: nn.Module, args: object, output: Tensor) -> Tensor:
        if not torch.is_grad_enabled():  # the model's own code has turned it off here
            return output
        return gradients.watch(output, partial(append, file))

    with ExitStack() as cleanup:
        for weight in weights:
            module = calibration.model.get_submodule(weight.layer)
            cleanup.enter_context(module.register_forward_hook(partial(watch, files[weight.name])))
        for batch in track(calibration.own_batches, "Measuring how each layer's errors reach the output"):
            gradients.run(batch)


@without_autocast()
def _form(file: Path, outputs: int, ranks: Ranks, head_dim: int | None = None) -> OutputHessian:
    """Sums each half of the tokens apart, since their difference is as large as the noise in their sum."""
    gradients = torch.zeros(0, outputs, dtype=torch.bfloat16)
    if file.exists():
        gradients = torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.bfloat16).view(-1, outputs)
    halves = (half.to(work_device(), torch.float32) for half in gradients.tensor_split(2))
    first, second = (ranks.sum(square_of(half, may_round=True)) for half in halves)
    assert first is not None and second is not None
    total = first + second
    size = total.diagonal().max()
    noise, whole = ((x / size).fill_diagonal_(0).square_().sum().item() for x in (first.sub_(second), total))
    noise_per_signal = noise / (whole - noise) if noise < MOST_NOISE * (whole - noise) else MOST_NOISE
    if head_dim:
        heads = torch.arange(outputs, device=total.device) // head_dim
        total = torch.where(heads[:, None] == heads, total, ACROSS_HEADS * total)
    return OutputHessian(total, LEAST_DAMPING + DAMPING_PER_NOISE * noise_per_signal)
