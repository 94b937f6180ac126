"""The states of recurrent layers, which are the ordinary tensors of a `DynamicCache`'s linear attention layers.

An op reads a state and writes the next one to a spare tensor. The two change places only once the whole call has
succeeded, so a call that fails or is interrupted leaves the cache as it was.
"""

from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from hfquant.engine import ops
from hfquant.engine.errors import UnsupportedError
from hfquant.engine.graph import Graph
from hfquant.engine.program import Sizes
from hfquant.kernels.cpu.native import is_plain

Kind = Literal["conv_states", "recurrent_states"]  # the attributes of transformers' layer
NO_STATE = ops.State(ops.NONE, ops.NONE)

# By cache, its states of the call before. transformers would have overwritten them, and fresh memory is slow to touch.
_spares: WeakKeyDictionary[Any, dict["StateInput", Tensor]] = WeakKeyDictionary()


class StateInput(NamedTuple):
    """One state of a graph, with the names of the inputs that it is read from and written to."""

    layer: int
    kind: Kind
    shape: tuple[int, ...]  # for one sequence
    before: str
    after: str


class StateLayout:
    """The states that a graph carries from call to call."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.states: list[StateInput] = []

    def add(self, layer: int, kind: Kind, shape: tuple[int, ...]) -> ops.State:
        names = f"{kind} {layer} before", f"{kind} {layer} after"
        self.states.append(StateInput(layer, kind, shape, *names))
        return ops.State(*(self.graph.input(name, dtype=torch.float32).slot for name in names))


class States:
    """The states of a DynamicCache that holds `past` tokens, opened for one call. `inputs` are the layout's."""

    def __init__(self, cache: Any, layout: StateLayout, batch: int, past: int) -> None:
        self.cache, self.inputs = cache, dict[str, Sizes]()
        self.layers = {index: _checked_layer(cache, index, past) for index in {state.layer for state in layout.states}}
        self.before: dict[StateInput, Tensor] = {}
        self.after: dict[StateInput, Tensor] = {}
        spares = _spares.get(cache, {})
        for state in layout.states:
            shape, before, after = (batch, *state.shape), None, spares.get(state)
            if past:
                before = getattr(self.layers[state.layer], state.kind)[0]
                if not is_plain(before) or before.shape != shape or before.requires_grad:
                    raise UnsupportedError("its cache holds states of another shape or kind")
                before = self.before[state] = before.contiguous()
            if after is None or after.shape != shape or (before is not None and after.is_set_to(before)):
                with torch.inference_mode(False):  # so that the plain layers can update it in and out of that mode
                    after = torch.empty(shape, dtype=torch.float32, device="cpu")
            self.after[state] = after
            self.inputs[state.before], self.inputs[state.after] = Sizes(batch, 1, before), Sizes(batch, 1, after)

    def commit(self, length: int) -> None:
        """Puts the new states in the cache, which then holds `length` tokens."""
        for state, after in self.after.items():
            layer = self.layers[state.layer]
            getattr(layer, state.kind)[0] = after
            if state not in self.before:
                getattr(layer, f"is_{state.kind}_initialized")[0] = layer.has_previous_state[0] = True
                layer.dtype, layer.device = after.dtype, after.device
                if state.kind == "conv_states":
                    layer.conv_kernel_size[0] = state.shape[-1]
        with torch.inference_mode(False):
            counters = torch.full((len(self.layers),), length, device="cpu").unbind()
        for layer, counter in zip(self.layers.values(), counters, strict=True):
            layer.cumulative_length_linear = counter
        _spares[self.cache] = self.before


def _checked_layer(cache: Any, index: int, past: int) -> Any:
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    if type(layer) is not LinearAttentionLayer:
        raise UnsupportedError("its cache has no place for the model's states. Pass DynamicCache(config=model.config)")
    if layer.record_past:
        raise UnsupportedError("its cache keeps earlier states, as assisted decoding needs. Generate without a draft")
    if layer.cumulative_length_linear.item() != past or layer.has_previous_state[0] != bool(past):
        raise UnsupportedError("the layers of its cache differ in length")
    return layer
