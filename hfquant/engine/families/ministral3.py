"""Runs Ministral 3, which is Mistral with queries that grow with the logarithm of their position."""

from typing import Any

import torch
from torch import Tensor

from hfquant.engine.families.decoder import DecoderGraph
from hfquant.engine.families.llama import HEADS, Llama
from hfquant.engine.nodes import Value


class Ministral3(Llama):
    def extra_inputs(self, position_ids: Tensor) -> dict[str, Tensor]:
        options, width = self.config.rope_parameters, self.config.num_attention_heads * self.config.head_dim
        spans = position_ids[..., None] // options["original_max_position_embeddings"]
        gains = 1 + options["llama_4_scaling_beta"] * (1 + spans).double().log()
        return super().extra_inputs(position_ids) | {"query_gains": gains.float().expand(-1, -1, width)}

    def rotated_queries(self, graph: DecoderGraph, block: Any, queries: Value) -> Value:
        gains = graph.input("query_gains", queries.width, torch.float32)
        return graph.elementwise(super().rotated_queries(graph, block, queries), factor=gains)


def runner_named(name: str) -> type[Ministral3] | None:
    return Ministral3 if name.endswith(HEADS) else None
