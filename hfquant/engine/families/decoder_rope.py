"""A decoder's rotary position embedding (RoPE), of any of transformers' types."""

from typing import Any

import torch
from torch import Tensor

from hfquant.engine.errors import UnsupportedError
from hfquant.engine.families.decoder import AXES, DecoderGraph
from hfquant.engine.nodes import Value


class Rotary:
    """Supplies the RoPE angles of a decoder's graph.

    Most RoPE types fix their frequencies at load, and the engine computes the angles. Dynamic scaling and LongRoPE
    choose frequencies by each call's last position, so the model's own module is called, and its angles are an input.
    Gemma 3 has frequencies for each layer type. The other families have one set, under the layer type None.
    In multimodal RoPE a token has a position on each of several axes, and each frequency takes one of them.
    """

    def __init__(self, module: Any) -> None:
        self.module = module
        types = module.rope_type if isinstance(module.rope_type, dict) else {None: module.rope_type}
        self.layer_types: list[str | None] = list(types)
        self.is_dynamic = any("dynamic" in rope_type for rope_type in types.values())
        self.is_delegated = self.is_dynamic or "longrope" in types.values()
        self.is_multimodal = hasattr(module, "mrope_section")

    def angles(self, graph: DecoderGraph) -> dict[str | None, Value]:
        angles = {}
        for layer_type in self.layer_types:
            frequencies = getattr(self.module, _named("inv_freq", layer_type))
            if self.is_delegated:
                angles[layer_type] = graph.input(_named("angles", layer_type), 2 * len(frequencies), torch.float32)
            else:
                gain = getattr(self.module, _named("attention_scaling", layer_type))
                axes = self.axes(len(frequencies)) if graph.variant.has_axes else None
                angles[layer_type] = graph.angles(graph.positions, frequencies, gain, axes)
        return angles

    def axes(self, count: int) -> Tensor:
        """Returns each frequency's axis, which the module chooses among numbers as it does among angles."""
        numbers = torch.arange(AXES).view(AXES, 1, 1, 1).repeat(1, 1, 1, count)
        return self.module.recomposition_frequencies(numbers).flatten()[:count]

    def inputs(self, position_ids: Tensor) -> dict[str, Tensor]:
        """Returns the angles that the model's own module computes for these positions, if the graph takes any.

        Falling back to the plain layers afterwards is safe: the same positions do not change the module twice.
        """
        if not self.is_delegated:
            return {}
        like = torch.empty(0, dtype=torch.float32, device="cpu")  # the module reads only its dtype and device
        inputs, positions = {}, position_ids.permute(2, 0, 1) if position_ids.ndim == 3 else position_ids
        for layer_type in self.layer_types:
            cos, sin = self.module(like, positions, *filter(None, [layer_type]))
            first, second = (torch.cat(halves, -1) for halves in zip(cos.chunk(2, -1), sin.chunk(2, -1), strict=True))
            if first.shape[:-1] != position_ids.shape[:2] or not torch.equal(first, second):
                raise UnsupportedError("its rotary embedding does not give one angle for each pair of values")
            inputs[_named("angles", layer_type)] = first
        return inputs

    def idle_positions(self, length: int) -> Tensor:
        """Returns probe positions that leave dynamic scaling unchanged, by ending at its longest context so far."""
        longest = max(int(value) for name, value in vars(self.module).items() if name.endswith("max_seq_len_cached"))
        return torch.arange(longest - length, longest)[None]


def _named(name: str, layer_type: str | None) -> str:
    return f"{layer_type}_{name}" if layer_type else name
