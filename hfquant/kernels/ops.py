"""The kernels as torch operators, for autograd, `torch.compile` and tracing. Plain inference skips them."""

from typing import Any

import torch
from torch import Tensor

from hfquant.formats import Matrix, parse_format
from hfquant.kernels import bind


def _matrix(format_json: str, rows: int, columns: int, parts: list[Tensor]) -> Matrix:
    format = parse_format(format_json)
    return Matrix(format, rows, columns, dict(zip(format.layout(rows, columns), parts, strict=True)))


@torch.library.custom_op("hfquant::linear", mutates_args=())
def linear(x: Tensor, bias: Tensor | None, format_json: str, rows: int, columns: int, parts: list[Tensor]) -> Tensor:
    return bind(_matrix(format_json, rows, columns, parts), bias).linear(x).contiguous()


@linear.register_fake
def _(x: Tensor, bias: Tensor | None, format_json: str, rows: int, columns: int, parts: list[Tensor]) -> Tensor:
    return x.new_empty(*x.shape[:-1], rows)


@torch.library.custom_op("hfquant::lookup", mutates_args=())
def lookup(ids: Tensor, format_json: str, rows: int, columns: int, parts: list[Tensor]) -> Tensor:
    return bind(_matrix(format_json, rows, columns, parts)).lookup(ids)


@lookup.register_fake
def _(ids: Tensor, format_json: str, rows: int, columns: int, parts: list[Tensor]) -> Tensor:
    return ids.new_empty(*ids.shape, columns, dtype=torch.float32)


def _keep_matrix(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, bias, *ctx.description, parts = inputs
    ctx.has_bias = bias is not None
    ctx.save_for_backward(*parts)


def _straight_through(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    """Returns the float product's gradients: a straight-through estimator for the rounding of activations."""
    format_json, rows, columns = ctx.description
    parts = list(ctx.saved_tensors)
    weight = lookup(torch.arange(rows, device=grad.device), format_json, rows, columns, parts)
    grad_bias = grad.reshape(-1, rows).sum(0) if ctx.has_bias else None
    return grad @ weight.to(grad.dtype), grad_bias, None, None, None, [None] * len(parts)


linear.register_autograd(_straight_through, setup_context=_keep_matrix)
