"""ResNet, with basic or bottleneck layers."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndNoAttention, ImageClassifierOutputWithNoAttention

from hfquant.engine.activations import activation_of
from hfquant.engine.images import FLOATS, ImageGraph, Images, Readers
from hfquant.engine.program import Program, Sizes
from hfquant.engine.runner import Runner

PIXELS_PER_THREAD = 1 << 16  # a batch runs in parts of about this size, so that their activations stay in the cache


class ResNetRunner(Runner):
    def __init__(self, resnet: Any) -> None:
        super().__init__(resnet)
        stem, layers = resnet.embedder.embedder, [layer for stage in resnet.encoder.stages for layer in stage.layers]
        self.graph = graph = ImageGraph(stem.convolution)
        first, *readers = [*map(readers_in, layers), FLOATS]
        x = graph.convolve(
            graph.images, stem.convolution, stem.normalization, activation_of(stem.activation), None, first
        )
        x = graph.max_pool(x, resnet.embedder.pooler)
        for layer, following in zip(layers, readers, strict=True):
            x = self.residual_layer(layer, x, following)
        self.features, self.pooled = x, graph.average_pool(x, graph.input("each_image"))
        self.program: Program

    def residual_layer(self, layer: Any, x: Images, readers: Readers) -> Images:
        graph, residual = self.graph, x
        if type(layer.shortcut) is not nn.Identity:
            residual = graph.convolve(x, layer.shortcut.convolution, layer.shortcut.normalization)
        for part, following in zip(layer.layer, layer.layer[1:], strict=False):
            activation, inner = activation_of(part.activation), Readers([following.convolution])
            x = graph.convolve(x, part.convolution, part.normalization, activation, None, inner)
        last = layer.layer[-1]
        return graph.convolve(
            x, last.convolution, last.normalization, activation_of(layer.activation), residual, readers
        )

    def run(self, pixel_values: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Runs a batch in parts. Returns the outputs for the whole batch, and the last part's inputs."""
        self.graph.require_images(pixel_values)
        batch, _, height, width = pixel_values.shape
        count, parts = max(1, torch.get_num_threads() * PIXELS_PER_THREAD // (height * width)), []
        for images in pixel_values.split(count) if batch > count else [pixel_values]:
            inputs = self.graph.inputs_for(images)
            parts.append(self.program(**inputs, each_image=Sizes(images.shape[0], 1)))
        outputs = {name: torch.cat([part[name] for part in parts]) for name in parts[0]} if parts[1:] else parts[0]
        return outputs, inputs

    def probe(self) -> dict[str, Any]:
        shape = 1, self.config.num_channels, 40, 33
        return {"pixel_values": torch.randn(shape, generator=torch.Generator().manual_seed(0))}


def readers_in(layer: Any) -> Readers:
    """Returns what reads a residual layer's input: its first convolution, and its shortcut."""
    if type(layer.shortcut) is nn.Identity:
        return Readers([layer.layer[0].convolution], others=True)
    return Readers([layer.layer[0].convolution, layer.shortcut.convolution])


class ResNet(ResNetRunner):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        assert self.features.floats
        self.program = Program(self.graph, {"features": self.features.floats, "pooled": self.pooled})

    def __call__(self, pixel_values: Any = None) -> Any:
        outputs, inputs = self.run(pixel_values)
        height, width, _ = inputs[self.graph.name_of(self.features.resolution.grid)]
        features = outputs["features"].unflatten(1, (height, width)).permute(0, 3, 1, 2)
        is_nchw = pixel_values.is_contiguous() or not pixel_values.is_contiguous(memory_format=torch.channels_last)
        return BaseModelOutputWithPoolingAndNoAttention(
            last_hidden_state=features.contiguous() if is_nchw else features,
            pooler_output=outputs["pooled"].view(len(features), -1, 1, 1),
        )


class ResNetClassifier(ResNetRunner):
    def __init__(self, model: Any) -> None:
        super().__init__(model.resnet)
        head = model.classifier[1]
        logits = self.pooled if type(head) is nn.Identity else self.graph.linear(self.pooled, head)
        self.program = Program(self.graph, {"logits": logits})

    def __call__(self, pixel_values: Any = None) -> Any:
        return ImageClassifierOutputWithNoAttention(logits=self.run(pixel_values)[0]["logits"][:, 0])


RUNNERS = {"ResNetModel": ResNet, "ResNetForImageClassification": ResNetClassifier}
