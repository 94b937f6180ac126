"""Measures output Hessians, which say how errors in a layer's outputs add up or cancel in the model's divergence.

GPTQ counts every output of a layer alike. With G = E[g^T g] over the gradients g of the model's output with respect to
the layer's, the divergence from a weight error E is about trace(G E H E^T), as in YAQA (Tseng et al., 2025,
arXiv:2505.22988). Queries and keys gain most, since attention reads only a few directions of each head.
"""

import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from hfquant.checkpoint.reader import Stored, open_tensors
from hfquant.common.progress import log, track
from hfquant.layers.find import Weight
from hfquant.methods.calibration.batches import Calibration, observable, without_padding
from hfquant.methods.calibration.gradients import OutputGradients
from hfquant.methods.calibration.hessian import token_weights, within_memory
from hfquant.methods.calibration.tables import is_only_looked_up
from hfquant.methods.calibration.torch_state import without_autocast

BYTES_AT_ONCE = 1 << 31  # the most that one pass over the data accumulates; further weights take another pass
HEAVIEST_TOKEN = 8  # gradients have heavier tails than inputs, and a few tokens would make up most of G


def gains_from_output_hessian(weight: Weight) -> bool:
    """Whether an output Hessian helps this weight: it does in tables, attention, and layers that do not widen.

    A layer that widens has nearly independent outputs.
    """
    if is_only_looked_up(weight):
        return True
    if weight.kinds != {"linear"} or weight.uses[1:] or not observable(weight.uses[0]):
        return False
    return weight.geometry.rows <= weight.geometry.columns or re.search("attn|attention", weight.name) is not None


def output_hessians(weights: list[Weight], calibration: Calibration, scratch: Path) -> dict[str, Stored]:
    """Returns G of [outputs, outputs] by weight name, for each layer that affects the output. `scratch` holds them."""
    found: dict[str, Stored] = {}
    for number, group in enumerate(within_memory(weights, _outputs, BYTES_AT_ONCE)):
        try:
            hessians = _accumulate(group, calibration)
        except RuntimeError as error:  # a model that is made only for inference may overwrite what autograd needs
            log.info("The model gives no gradients (%r), so its rows are rounded independently.", str(error)[:100])
            break
        save_file(hessians, path := scratch / f"output-hessians-{number}.safetensors")
        found |= open_tensors([path])
    return found


def _outputs(weight: Weight) -> int:
    return weight.geometry.columns if weight.kinds == {"embedding"} else weight.geometry.rows


def _accumulate(weights: list[Weight], calibration: Calibration) -> dict[str, Tensor]:
    sums: dict[str, Tensor] = {}
    gradients = OutputGradients(calibration)

    @without_autocast()
    def add(name: str, gradient: Tensor) -> None:
        rows = without_padding(gradient, batch).float()
        rows = rows * token_weights(rows, HEAVIEST_TOKEN).sqrt()
        sums[name] = sums[name].addmm_(rows.T, rows) if name in sums else rows.T @ rows

    def watch(name: str, module: nn.Module, args: object, output: Tensor) -> Tensor:
        if not torch.is_grad_enabled():  # the model's own code has turned it off here
            return output
        return gradients.watch(output, partial(add, name))

    with ExitStack() as cleanup:
        for weight in weights:
            module = calibration.model.get_submodule(weight.layer)
            cleanup.enter_context(module.register_forward_hook(partial(watch, weight.name)))
        for batch in track(calibration.batches, "Measuring how each layer's errors reach the output"):
            gradients.run(batch)
    return {name: total.cpu() for name, total in sums.items() if total.isfinite().all() and total.any()}
