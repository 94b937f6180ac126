"""Routes a quantized model's attention to the C kernel. With its layers in int8, attention can be 40% of the time.

transformers finds its attention functions in a registry. The entry for `sdpa` is wrapped, and runs as before for any
module that is not marked here. For one that is, it runs too, so that masks and caches stay transformers' own business,
and only its call to torch is replaced.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface

from hfquant.kernels.cpu.attention import attention_kernel
from hfquant.kernels.cpu.native import is_plain
from hfquant.layers.base import QuantizedLayer

MARK = "_attends_natively"
FEWEST_QUERIES, FEWEST_VALUES = 8, 1 << 15  # below these, lanes are wasted or the detour costs more than it saves


def route_attention(model: nn.Module) -> None:
    for module in model.modules():
        if any(isinstance(child, QuantizedLayer) for child in module.children()):
            vars(module)[MARK] = True
    _wrap_registry()


@cache
def _wrap_registry() -> None:
    usual = AttentionInterface()["sdpa"]

    @wraps(usual)
    def sdpa(module: nn.Module, query: Tensor, *args: Any, **kwargs: Any) -> Any:
        if _is_served(module, query) and (kernel := attention_kernel()):
            with _Replacing(kernel):
                return usual(module, query, *args, **kwargs)
        return usual(module, query, *args, **kwargs)

    AttentionInterface.register("sdpa", sdpa)


def _is_served(module: nn.Module, query: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or MARK not in getattr(module, "__dict__", ()):
        return False
    is_eager = is_plain(query) and not (torch._C._is_tracing() or torch.is_autocast_enabled("cpu"))
    return is_eager and query.shape[-2] >= FEWEST_QUERIES and query.numel() >= FEWEST_VALUES


class _Replacing(TorchFunctionMode):
    def __init__(self, kernel: Callable[..., Tensor]) -> None:
        super().__init__()
        self.kernel = kernel

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.kernel if function is scaled_dot_product_attention else function)(*args, **kwargs or {})
