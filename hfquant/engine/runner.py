"""The base of the families' runners, which take a model's own arguments and return its own kind of output."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from hfquant.engine.errors import UnsupportedError
from hfquant.engine.program import Sizes
from hfquant.kernels.base import PLAIN_TENSORS

PROBE_TOKENS = 9
KV_CACHE_BITS = "kv_cache_bits"  # the attribute in which a model keeps that setting


class Runner(ABC):
    """Runs one model in the engine. It may raise UnsupportedError when built, or in a call that has changed nothing.

    A runner is built only for a model that is as transformers makes it from its config, and is dropped when any
    attribute or tensor is replaced. It must not keep values that it derived from the tensors, which may be edited in
    place.
    """

    # Submodules that the runner calls, and so runs as they are. Changes to them need no new runner.
    delegated: Sequence[nn.Module] = ()

    def __init__(self, model: PreTrainedModel) -> None:
        self.config = model.config
        self.kv_bits: int = getattr(model, KV_CACHE_BITS, 16)

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> ModelOutput: ...

    @property
    def arguments(self) -> frozenset[str]:
        """The names of the arguments that the engine understands."""
        return frozenset(inspect.signature(self).parameters)

    def probe(self) -> dict[str, Any]:
        """Returns the arguments of a small call, on which the runner must agree with the plain layers before use."""
        ids = torch.arange(PROBE_TOKENS)[None] * 37 % (self.config.vocab_size - 5) + 5
        return {"input_ids": ids[:, : getattr(self.config, "max_position_embeddings", None)]}

    def miniature(self) -> PreTrainedModel | None:
        """Returns a model with the same layers to probe instead, if this model takes no small input."""
        return None

    def twin(self) -> "Runner | None":
        """Returns a runner of the same ops whose last bits differ, if there is one."""
        return None

    def as_tuple(self, result: ModelOutput) -> tuple[Any, ...]:
        """Returns the output as the model gives it with `return_dict=False`."""
        return result.to_tuple()

    def wanted_states(self, output_hidden_states: Any) -> Any:
        """Returns the hidden states that a call asks for, by its argument or else by the config."""
        wanted = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        if wanted and getattr(self.config, "tie_last_hidden_states", None) is not None:
            raise UnsupportedError("config.tie_last_hidden_states is set")
        return wanted

    @property
    def is_eager(self) -> bool:
        return self.config._attn_implementation == "eager"


def batch_and_length(x: Tensor | None, name: str = "input_ids") -> tuple[int, int]:
    if not isinstance(x, Tensor) or x.ndim != 2 or not x.numel():
        raise UnsupportedError(f"{name} is not a tensor of [batch, length]")
    return x.shape[0], x.shape[1]


def key_mask(mask: Tensor | None, batch: int, keys: int) -> Tensor | Sizes:
    """Returns a padding mask of [batch, keys] as attention's input. As in transformers, only a zero hides a key."""
    if mask is None:
        return Sizes(batch, keys)
    if type(mask) not in PLAIN_TENSORS or mask.shape != (batch, keys):
        found = f"of {list(mask.shape)}" if type(mask) in PLAIN_TENSORS else f"a {type(mask).__name__}"
        raise UnsupportedError(f"the attention mask is {found}. Pass a tensor of [batch, keys], here {[batch, keys]}")
    return mask if mask.dtype is torch.int64 else mask.bool().long()


def require_unpacked(position_ids: Tensor) -> None:
    """Declines positions that jump. With no mask and no cache, transformers reads them as packed sequences."""
    if (position_ids.diff() != 1).any():
        raise UnsupportedError("its positions jump, as those of packed sequences do. Pad them, with an attention mask")


def per_token(ids: Tensor, name: str, batch: int, length: int) -> Tensor:
    """Checks that positions or token types are [batch, length] or [1, length], and returns them."""
    if batch_and_length(ids, name) not in ((batch, length), (1, length)):
        raise UnsupportedError(f"{name} has the shape {list(ids.shape)}")
    return ids
