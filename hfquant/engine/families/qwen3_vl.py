"""Runs the language model of Qwen3-VL, which adds more of the tower's features after each of its first blocks."""

from typing import Any

import torch

from hfquant.engine.errors import UnsupportedError
from hfquant.engine.families.decoder import Call, DecoderGraph
from hfquant.engine.families.llama import Llama
from hfquant.engine.nodes import Value


class Qwen3VL(Llama):
    own_arguments = ("visual_pos_masks", "deepstack_visual_embeds")

    def optional_inputs(self, call: Call) -> dict[str, Any]:
        """Returns the features that each block's input gains, which are zeros at the tokens of text."""
        features = call.arguments.get("deepstack_visual_embeds", ())
        if len(features) >= self.config.num_hidden_layers:
            raise UnsupportedError("it adds an image's features after its last block")
        inputs = {}
        for index, rows in enumerate(features, 1):
            inputs[f"features {index}"] = addend = rows.new_zeros(call.batch, call.length, self.config.hidden_size)
            addend[call.arguments["visual_pos_masks"]] = rows
        return inputs

    def block(self, graph: DecoderGraph, block: Any, x: Value) -> Value:
        if (name := f"features {block.self_attn.layer_idx}") in graph.variant.optional_inputs:
            x = graph.elementwise(x, residual=graph.input(name, x.width, torch.float32))
        return super().block(graph, block, x)


RUNNERS = dict.fromkeys(("Qwen3VLTextModel", "Qwen3VLMoeTextModel"), Qwen3VL)
