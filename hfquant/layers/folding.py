"""Batch norms that have become part of the convolution before them."""

import torch
from torch import nn


def remove_folded_norms(model: nn.Module, folded: dict[str, str]) -> None:
    """Each norm gives way to an identity, and its convolution gains a bias for the caller to fill."""
    for convolution_name, norm_name in folded.items():
        convolution = model.get_submodule(convolution_name)
        is_norm = hasattr(model.get_submodule(norm_name), "running_var")
        if not (is_norm and isinstance(convolution, nn.Conv1d | nn.Conv2d)):
            raise AttributeError(f"{convolution_name} and {norm_name} are not a convolution and a batch norm")
        if convolution.bias is None:
            weight = convolution.weight
            zeros = torch.zeros(convolution.out_channels, dtype=weight.dtype, device=weight.device)
            convolution.bias = nn.Parameter(zeros)
        model.set_submodule(norm_name, nn.Identity().train(convolution.training))
