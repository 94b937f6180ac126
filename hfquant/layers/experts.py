"""The stacked experts of a mixture, for any model that gives them transformers' standard interface."""

from typing import Any

from torch import Tensor, nn
from transformers.integrations import moe

from hfquant.kernels.base import Kernel
from hfquant.layers.base import QuantizedLayer


def has_standard_experts(module: nn.Module) -> bool:
    """Whether the module's `forward` is the one that transformers' `use_experts_implementation` gives it."""
    return getattr(getattr(type(module).forward, "__code__", None), "co_filename", None) == moe.__file__


def first_weight(experts: Any) -> str:
    return "gate_up_proj" if experts.has_gate else "up_proj"


class QuantizedExperts(QuantizedLayer):
    """Multiplies all tokens by their chosen experts in one call of the kernel for each of the two projections.

    Where that kernel does not apply, as on a GPU or for gradients, the model's own loop over the experts runs.
    """

    replaces_forward = True

    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        y = None
        if len(args) == 3 and not kwargs and len(self.encodings) == 2 and not self._is_expert_parallel:
            x, _, weights = args
            # Autograd must see the call for the tokens, the router's weights, or a float parameter such as a bias.
            if not any(map(self.needs_operator, (x, weights, *self.parameters()))):
                y = mix_experts(self, {name: self.kernel(name) for name in self.encodings}, *args)
        return super().forward(*args, **kwargs) if y is None else y


def mix_experts(experts: Any, kernels: dict[str, Kernel], x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor | None:
    """Computes a module of standard experts, given a kernel for each of its two weights, or returns None to decline."""

    def product(name: str, inputs: Tensor, ids: Tensor) -> Tensor | None:
        """Returns inputs[t] @ expert.T + bias for each ids[t, j], as [tokens * top_k, outputs]."""
        y = kernels[name].routed_linear(inputs, ids, experts.num_experts)
        return y if y is None or not experts.has_bias else y.add_(getattr(experts, f"{name}_bias")[ids.flatten()])

    if (up := product(first_weight(experts), x, chosen)) is None:
        return None
    hidden = experts._apply_gate(up) if experts.has_gate else experts.act_fn(up)
    if (y := product("down_proj", hidden, chosen.reshape(-1, 1))) is None:
        return None
    y = experts._apply_post_expert_norm(y, chosen.flatten()) if experts.has_post_expert_norm else y
    return (weights.to(y.dtype)[:, None] @ y.unflatten(0, chosen.shape))[:, 0]
