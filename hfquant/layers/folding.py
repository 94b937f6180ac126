"""Batch norms that have become part of the convolution before them."""

from typing import Any

import torch
from torch import nn

FOLDED = "_folded_norm"  # on the identity that stands for a norm: that norm, and whether the convolution had a bias
HOLDS_NORM = "_holds_norm"  # on the convolution: the name of the norm that is part of it


def remove_folded_norms(model: nn.Module, folded: dict[str, str]) -> None:
    """Each norm gives way to an identity, and its convolution gains a bias for the caller to fill."""
    for convolution_name, norm_name in folded.items():
        convolution, norm = model.get_submodule(convolution_name), model.get_submodule(norm_name)
        if not (hasattr(norm, "running_var") and isinstance(convolution, nn.Conv1d | nn.Conv2d)):
            raise AttributeError(f"{convolution_name} and {norm_name} are not a convolution and a batch norm")
        identity = nn.Identity().train(convolution.training)
        vars(identity)[FOLDED] = norm, convolution.bias is not None
        vars(convolution)[HOLDS_NORM] = norm_name
        if convolution.bias is None:
            weight = convolution.weight
            zeros = torch.zeros(convolution.out_channels, dtype=weight.dtype, device=weight.device)
            convolution.bias = nn.Parameter(zeros)
        model.set_submodule(norm_name, identity)


@torch.no_grad()
def restore_folded_norms(model: nn.Module, folded: dict[str, str]) -> None:
    """Puts the norms back, so that the model has its class's own tensors. Their statistics stay in the convolutions.

    Each norm computes x - running_mean. That adds the bias, for a convolution that has no place for one.
    """
    for convolution_name, norm_name in folded.items():
        convolution: Any = model.get_submodule(convolution_name)
        identity, bias = model.get_submodule(norm_name), convolution.bias
        norm, had_bias = vars(identity)[FOLDED]
        vars(convolution).pop(HOLDS_NORM, None)
        norm.to_empty(device=bias.device).to(bias.dtype).train(identity.training)
        for name, tensor in norm.state_dict().items():
            tensor.fill_({"weight": 1, "running_var": 1 - getattr(norm, "eps", 1e-5)}.get(name, 0))
        if not had_bias:
            norm.running_mean -= bias
            convolution.bias = None
        model.set_submodule(norm_name, norm)
