"""The stacked experts of a mixture, for any model that gives them transformers' standard interface."""

from typing import Any

from torch import Tensor, nn
from transformers.integrations import moe

from hfquant.layers.base import QuantizedLayer


def has_standard_experts(module: nn.Module) -> bool:
    """Whether the module's `forward` is the one that transformers' `use_experts_implementation` gives it."""
    return getattr(getattr(type(module).forward, "__code__", None), "co_filename", None) == moe.__file__


class QuantizedExperts(QuantizedLayer):
    """Multiplies all tokens by their chosen experts in one call of the kernel for each of the two projections.

    Where that kernel does not apply, as on a GPU or for gradients, the model's own loop over the experts runs.
    """

    replaces_forward = True

    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) == 3 and not kwargs and not self.needs_operator(args[0]) and not self._trains(args[2]):
            x, chosen, weights = args
            up = self._routed_product("gate_up_proj" if self.has_gate else "up_proj", x, chosen)
            if up is not None:
                hidden = self._apply_gate(up) if self.has_gate else self.act_fn(up)
                if (y := self._routed_product("down_proj", hidden, chosen.reshape(-1, 1))) is not None:
                    y = self._apply_post_expert_norm(y, chosen.flatten()) if self.has_post_expert_norm else y
                    return (weights.to(y.dtype)[:, None] @ y.unflatten(0, chosen.shape))[:, 0]
        return super().forward(*args, **kwargs)

    def _trains(self, weights: Tensor) -> bool:
        """Whether autograd must see the call, for the router's weights or for a float parameter such as a bias."""
        return self.needs_operator(weights) or any(self.needs_operator(x) for x in self.parameters())

    def _routed_product(self: Any, name: str, x: Tensor, chosen: Tensor) -> Tensor | None:
        """Returns x[t] @ expert.T + bias for each chosen[t, j], as [tokens * top_k, outputs], or None to decline."""
        if name not in self.encodings or self._is_expert_parallel:
            return None
        y = self.kernel(name).routed_linear(x, chosen, self.num_experts)
        return y if y is None or not self.has_bias else y.add_(getattr(self, f"{name}_bias")[chosen.flatten()])
