"""What text encoders share: their arguments, and their default positions.

Default positions reach C as the start of a longer tensor. On a short text, even slicing would cost more than the
lookup.
"""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from hfquant.architectures.base import Architecture
from hfquant.architectures.bert import BERT
from hfquant.engine.activations import activation_of
from hfquant.engine.errors import UnsupportedError
from hfquant.engine.families.encoder import Encoder, EncoderGraph
from hfquant.engine.nodes import Value
from hfquant.engine.program import Sizes
from hfquant.engine.runner import batch_and_length, key_mask, per_token


class TextEncoder(Encoder):
    """Runs an encoder whose graph has the inputs `input_ids` and `position_ids`."""

    @abstractmethod
    def default_positions(self, input_ids: Tensor, batch: int, length: int) -> Tensor | Sizes: ...

    def __call__(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        output_hidden_states: Any = None,
    ) -> ModelOutput:
        """Runs the model. A family without token types ignores `token_type_ids`, which tokenizers still pass."""
        batch, length = batch_and_length(input_ids)
        assert input_ids is not None
        return self.run(
            batch,
            output_hidden_states,
            input_ids=input_ids,
            attention_mask=key_mask(attention_mask, batch, length),
            position_ids=(
                self.default_positions(input_ids, batch, length)
                if position_ids is None
                else per_token(position_ids, "position_ids", batch, length)
            ),
            **self.extra_inputs(batch, length, attention_mask, token_type_ids, position_ids),
        )

    def extra_inputs(
        self, batch: int, length: int, mask: Tensor | None, types: Tensor | None, positions: Tensor | None
    ) -> dict[str, Tensor | Sizes]:
        """Returns the values of any further graph inputs, given the call's own arguments."""
        return {}

    def probe(self) -> dict[str, Any]:
        """Returns a probe between BOS and EOS tokens. Without them, a trained model can magnify rounding errors."""
        arguments = super().probe()
        for place, name in ((0, "bos_token_id"), (-1, "eos_token_id")):
            if isinstance(token := getattr(self.config, name, None), int) and 0 <= token < self.config.vocab_size:
                arguments["input_ids"][0, place] = token
        return arguments


def embedded(graph: EncoderGraph, base: Any, family: Architecture = BERT, has_types: bool = False) -> Value:
    """Adds the ops of BERT's embeddings: words, any token types and positions, summed and normalized."""
    x = graph.lookup(family.outer(base, "embedding"), graph.input("input_ids"))
    if has_types:
        x = graph.lookup(family.outer(base, "token_type_embedding"), graph.input("token_type_ids"), addend=x)
    x = graph.lookup(family.outer(base, "position_embedding"), graph.input("position_ids"), addend=x)
    return graph.record(graph.layer_norm(x, family.outer(base, "embedding_norm")))


def feed_forward(graph: EncoderGraph, block: Any, x: Value, family: Architecture = BERT) -> Value:
    """Adds the ops of a BERT block's MLP, with its residual and its layer norm."""
    up, down, norm = family.modules(block, "up", "down", "mlp_sum_norm")
    hidden = graph.linear(x, up, activation=activation_of(family.parent(block, "up").intermediate_act_fn))
    return graph.layer_norm(graph.linear(hidden, down, residual=x), norm)


def start_of(buffer: Tensor, length: int) -> Sizes:
    """Returns `buffer[:, :length]` as a program's input, without slicing. `buffer` is one row of int64 ids."""
    shape = buffer.shape
    is_row = len(shape) == 2 and shape[0] == 1 and buffer.is_contiguous()
    if not (is_row and length <= shape[1] and buffer.dtype is torch.int64 and buffer.is_cpu):
        raise UnsupportedError(f"the model has no default positions or token types for {length} tokens")
    return Sizes(1, length, buffer)


class PositionRange:
    """Supplies the position ids `first`, `first` + 1 and so on. The first `cached` of them are made only once."""

    def __init__(self, first: int, cached: int) -> None:
        self.first, self.cached = first, cached
        self.positions = torch.arange(first, first + cached, device="cpu")

    def up_to(self, length: int) -> Tensor | Sizes:
        if length <= self.cached:
            return Sizes(1, length, self.positions)
        return torch.arange(self.first, self.first + length)[None]

    def skipping_padding(self, input_ids: Tensor, batch: int, length: int) -> Tensor | Sizes:
        """Returns RoBERTa's positions: padding is at the position of its own id, and the text counts on from there."""
        padding = self.first - 1
        if batch == 1 and input_ids.is_cpu and padding not in input_ids.tolist()[0]:
            return self.up_to(length)
        is_text = input_ids != padding
        return is_text.cumsum(1) * is_text + padding
