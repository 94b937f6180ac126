"""ModernBERT: norms before each block, GeGLU, and local and global layers, each kind with its own rotary base."""

from typing import Any

from torch import Tensor, nn

from hfquant.engine.activations import activation_of
from hfquant.engine.errors import UnsupportedError
from hfquant.engine.families.encoder import EncoderGraph, runners
from hfquant.engine.families.text_encoder import PositionRange, TextEncoder
from hfquant.engine.graph import UNLIMITED
from hfquant.engine.nodes import Value
from hfquant.engine.program import Sizes
from hfquant.engine.weights import matrix_of


class ModernBert(TextEncoder):
    def __init__(self, model: Any, **head: Any) -> None:
        super().__init__(model, **head)
        self.positions = PositionRange(0, self.config.max_position_embeddings)
        self.averages_tokens = head.get("head") is sequence_logits and self.config.classifier_pooling == "mean"

    def body(self, graph: EncoderGraph) -> Value:
        embeddings, positions = self.base.embeddings, graph.input("position_ids")
        x = graph.layer_norm(graph.lookup(embeddings.tok_embeddings, graph.input("input_ids")), embeddings.norm)
        angles = {kind: self.angles(graph, positions, kind) for kind in dict.fromkeys(self.config.layer_types)}
        radii = {"full_attention": UNLIMITED, "sliding_attention": self.config.sliding_window}
        for layer in self.base.layers:
            kind, x = layer.attention_type, graph.record(x)
            normed = x if isinstance(layer.attn_norm, nn.Identity) else graph.layer_norm(x, layer.attn_norm)
            x = self.attention(graph, layer.attn, normed, angles[kind], radii[kind], residual=x)
            x = self.mlp(graph, layer.mlp, graph.layer_norm(x, layer.mlp_norm), residual=x)
        return graph.record(graph.layer_norm(x, self.base.final_norm))

    def angles(self, graph: EncoderGraph, positions: Value, kind: str) -> Value:
        rotary = self.base.rotary_emb
        if "dynamic" in rotary.rope_type[kind] or rotary.rope_type[kind] == "longrope":
            raise UnsupportedError("its rotary frequencies change with the length")
        return graph.angles(
            positions, getattr(rotary, f"{kind}_inv_freq"), getattr(rotary, f"{kind}_attention_scaling")
        )

    def attention(
        self, graph: EncoderGraph, attention: Any, x: Value, angles: Value, radius: int, residual: Value
    ) -> Value:
        head_dim = attention.head_dim
        queries, keys, values = (graph.linear(x, attention.Wqkv, rows) for rows in _parts(attention.Wqkv, 3))
        queries, keys = graph.rope(queries, angles, head_dim), graph.rope(keys, angles, head_dim)
        attended = graph.self_attention(queries, keys, values, head_dim, head_dim**-0.5, before=radius, after=radius)
        return graph.linear(attended, attention.Wo, residual=residual)

    def mlp(self, graph: EncoderGraph, mlp: Any, x: Value, residual: Value) -> Value:
        activated_rows, plain_rows = _parts(mlp.Wi, 2)
        activated = graph.linear(x, mlp.Wi, activated_rows, activation=activation_of(mlp.act))
        return graph.linear(graph.linear(x, mlp.Wi, plain_rows, factor=activated), mlp.Wo, residual=residual)

    def default_positions(self, input_ids: Tensor, batch: int, length: int) -> Tensor | Sizes:
        return self.positions.up_to(length)

    def extra_inputs(
        self, batch: int, length: int, mask: Tensor | None, types: Tensor | None, positions: Tensor | None
    ) -> dict[str, Tensor | Sizes]:
        """Adds no inputs, but declines a mask with which the engine's mean pooling would differ from the model's."""
        if self.averages_tokens and mask is not None and not ((mask == mask.bool()).all() and mask.any(1).all()):
            raise UnsupportedError("the mask to average by has an empty row, or values other than 0 and 1")
        return {}


def _parts(layer: Any, count: int) -> list[slice]:
    """Returns the row ranges of the `count` equal projections that are fused in `layer`."""
    size = matrix_of(layer).rows // count
    return [slice(part * size, (part + 1) * size) for part in range(count)]


def _transformed(graph: EncoderGraph, head: Any, x: Value) -> Value:
    return graph.layer_norm(graph.linear(x, head.dense, activation=activation_of(head.act)), head.norm)


def token_logits(graph: EncoderGraph, model: Any, x: Value) -> Value:
    return graph.linear(_transformed(graph, model.head, x), model.classifier)


def word_logits(graph: EncoderGraph, model: Any, x: Value) -> Value:
    return graph.linear(_transformed(graph, model.head, x), model.decoder)


def sequence_logits(graph: EncoderGraph, model: Any, x: Value) -> Value:
    pooled, pooling = graph.first_token(x), model.config.classifier_pooling
    if pooling == "mean":  # a query of zeros attends to all unmasked tokens equally, which gives their mean
        pooled = graph.self_attention(graph.elementwise(pooled, gain=0.0), x, x, x.width, scale=1.0)
    elif pooling != "cls":
        raise UnsupportedError(f"it has no op for the pooling {pooling}")
    return token_logits(graph, model, pooled)


RUNNERS = runners(
    "ModernBert",
    ModernBert,
    ForSequenceClassification=sequence_logits,
    ForTokenClassification=token_logits,
    ForQuestionAnswering=token_logits,
    ForMaskedLM=word_logits,
)
