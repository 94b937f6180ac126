"""ViT. One program projects the patches, torch adds the class token and the positions, and another runs the layers."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import ModelOutput

from hfquant.engine.activations import activation_of
from hfquant.engine.errors import UnsupportedError
from hfquant.engine.families.encoder import Encoder, EncoderGraph, runners
from hfquant.engine.graph import Graph
from hfquant.engine.nodes import Value
from hfquant.engine.program import Program
from hfquant.engine.runner import key_mask
from hfquant.engine.weights import in_place
from hfquant.kernels.base import PLAIN_TENSORS
from hfquant.layers.base import QuantizedLayer


class PatchProjection:
    """Runs the patch convolution as a matrix product, since torch's convolution rounds differently by batch size."""

    def __init__(self, convolution: Any) -> None:
        self.channels, (self.height, self.width) = convolution.in_channels, convolution.kernel_size
        # From [batch, channels, down, across, height, width] to the order of the matrix's columns.
        if isinstance(convolution, QuantizedLayer):
            layer, self.order = convolution, (0, 2, 3, 4, 5, 1)
        else:
            layer, self.order = _as_linear(convolution), (0, 2, 3, 1, 4, 5)
        graph = Graph()
        patches = graph.input("patches", self.channels * self.height * self.width, torch.float32)
        self.program = Program(graph, {"tokens": graph.linear(patches, layer)})

    def __call__(self, pixels: Tensor) -> Tensor:
        if pixels.shape[1] != self.channels or pixels.shape[2] < self.height or pixels.shape[3] < self.width:
            raise UnsupportedError(f"pixel_values has the shape {list(pixels.shape)}")
        patches = pixels.float().unfold(2, self.height, self.height).unfold(3, self.width, self.width)
        return self.program(patches=patches.permute(self.order).flatten(3).flatten(1, 2))["tokens"]


def _as_linear(convolution: Any) -> Any:
    """Returns a linear layer that shares a float convolution's weight and bias."""
    layer = nn.Module()
    layer.weight = nn.Parameter(in_place(convolution.weight).flatten(1), requires_grad=False)
    layer.bias = convolution.bias
    return layer


class ViT(Encoder):
    output_class = BaseModelOutputWithPooling

    def __init__(self, model: Any, **head: Any) -> None:
        super().__init__(model, **head)
        self.embeddings = self.base.embeddings
        self.project = PatchProjection(self.embeddings.patch_embeddings.projection)

    def body(self, graph: EncoderGraph) -> Value:
        x = graph.record(graph.input("tokens", self.config.hidden_size, torch.float32))
        for layer in self.base.layers:
            attention, mlp, normed = layer.attention, layer.mlp, graph.layer_norm(x, layer.layernorm_before)
            projections = attention.q_proj, attention.k_proj, attention.v_proj
            queries, keys, values = (graph.linear(normed, part) for part in projections)
            attended = graph.self_attention(queries, keys, values, attention.head_dim, attention.scaling)
            x = graph.linear(attended, attention.o_proj, residual=x)
            normed = graph.layer_norm(x, layer.layernorm_after)
            hidden = graph.linear(normed, mlp.fc1, activation=activation_of(mlp.activation_fn))
            x = graph.record(graph.linear(hidden, mlp.fc2, residual=x))
        return graph.layer_norm(x, self.base.layernorm)

    def __call__(
        self,
        pixel_values: Tensor | None = None,
        interpolate_pos_encoding: bool = False,
        attention_mask: Tensor | None = None,
        output_hidden_states: Any = None,
    ) -> ModelOutput:
        if pixel_values is None or type(pixel_values) not in PLAIN_TENSORS or pixel_values.ndim != 4:
            raise UnsupportedError("pixel_values is not a tensor of [batch, channels, height, width]")
        embeddings, (batch, _, height, width) = self.embeddings, pixel_values.shape
        if not interpolate_pos_encoding and (height, width) != tuple(embeddings.image_size):
            raise UnsupportedError(f"pixel_values has the shape {list(pixel_values.shape)}")
        tokens = torch.cat((embeddings.cls_token.expand(batch, -1, -1), self.project(pixel_values)), dim=1)
        if interpolate_pos_encoding:
            tokens += embeddings.interpolate_pos_encoding(tokens, height, width)
        else:
            tokens += embeddings.position_embeddings
        mask = key_mask(attention_mask, batch, tokens.shape[1])
        return self.run(batch, output_hidden_states, tokens=tokens, attention_mask=mask)

    def probe(self) -> dict[str, Any]:
        """Returns an image of 3 x 3 patches if the model can interpolate positions, since a whole image is slow."""
        is_square = isinstance(self.config.image_size, int) and isinstance(self.config.patch_size, int)
        size = (3 * self.config.patch_size,) * 2 if is_square else self.embeddings.image_size
        pixels = torch.randn(1, self.config.num_channels, *size, generator=torch.Generator().manual_seed(0))
        return {"pixel_values": pixels, "interpolate_pos_encoding": is_square}


def image_logits(graph: EncoderGraph, model: Any, x: Value) -> Value:
    first = graph.first_token(x)
    return first if isinstance(model.classifier, nn.Identity) else graph.linear(first, model.classifier)


RUNNERS = runners("ViT", ViT, ForImageClassification=image_logits)
