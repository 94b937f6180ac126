"""Removes batch norms that were folded into the convolution before them, and puts them back."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

FOLDED = "_folded_norm"  # on the identity that stands for a norm: that norm, and whether the convolution had a bias
HOLDS_NORM = "_holds_norm"  # on the convolution: the name of the norm that is part of it
# A folded norm keeps these, which are the spread and the mean of each channel of its output. Nothing reads them until
# the norm is put back, when they let it train.
KEPT = ("weight", "bias")


def remove_folded_norms(model: nn.Module, folded: dict[str, str], stored: Container[str] | None = None) -> None:
    """Replaces each folded norm with an identity, and gives its convolution a bias for the caller to fill.

    `stored` names the tensors of the checkpoint that is being loaded. An older checkpoint lacks those in `KEPT`.
    """
    for convolution_name, norm_name in folded.items():
        convolution, norm = model.get_submodule(convolution_name), model.get_submodule(norm_name)
        if not (hasattr(norm, "running_var") and isinstance(convolution, nn.Conv1d | nn.Conv2d)):
            raise AttributeError(f"{convolution_name} and {norm_name} are not a convolution and a batch norm")
        identity = nn.Identity().train(convolution.training)
        vars(identity)[FOLDED] = norm, convolution.bias is not None
        for name, tensor in norm.state_dict().items():
            if name in KEPT and (stored is None or f"{norm_name}.{name}" in stored):
                identity.register_buffer(name, tensor)
        vars(convolution)[HOLDS_NORM] = norm_name
        if convolution.bias is None:
            weight = convolution.weight
            zeros = torch.zeros(convolution.out_channels, dtype=weight.dtype, device=weight.device)
            convolution.bias = nn.Parameter(zeros)
        model.set_submodule(norm_name, identity)


@torch.no_grad()
def restore_folded_norms(model: nn.Module, folded: dict[str, str]) -> None:
    """Puts the norms back, so that the model has its class's own tensors. Their scales stay in the convolutions."""
    for convolution_name, norm_name in folded.items():
        convolution: Any = model.get_submodule(convolution_name)
        identity, bias = model.get_submodule(norm_name), convolution.bias
        norm, had_bias = vars(identity)[FOLDED]
        vars(convolution).pop(HOLDS_NORM, None)
        norm.to_empty(device=bias.device).to(bias.dtype).train(identity.training)
        norm.load_state_dict(pass_through_state(norm, dict(identity.named_buffers()), None if had_bias else bias))
        if not had_bias:
            convolution.bias = None
        model.set_submodule(norm_name, norm)


def pass_through_state(norm: nn.Module, kept: dict[str, Tensor], lost_bias: Tensor | None) -> dict[str, Tensor]:
    """Returns a state dict with which a restored norm leaves its input unchanged, in evaluation and in training.

    That input now has the mean `bias` and the spread |`weight`| that the norm used to give. So those become its running
    statistics, and it scales back to them. `lost_bias` is the folded bias of a convolution that has no place for one:
    the norm adds it, by a lower running mean.
    """
    state = {name: torch.zeros_like(tensor, device="cpu") for name, tensor in norm.state_dict().items()}
    eps, zeros = getattr(norm, "eps", 1e-5), state["running_mean"].float()
    variance = kept["weight"].cpu().float().square() if "weight" in kept else zeros + 1 - eps
    mean = kept.get("bias", zeros).cpu().float()
    values = {"weight": (variance + eps).sqrt(), "bias": mean, "running_var": variance}
    values["running_mean"] = mean if lost_bias is None else mean - lost_bias.cpu()
    return {name: values.get(name, tensor).to(tensor.dtype) for name, tensor in state.items()}
