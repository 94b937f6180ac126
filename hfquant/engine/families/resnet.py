"""ResNet, with basic or bottleneck layers."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndNoAttention, ImageClassifierOutputWithNoAttention

from hfquant.engine.activations import activation_of
from hfquant.engine.images import FLOATS, ImageGraph, Images, Readers, floats_of
from hfquant.engine.program import Program, Sizes
from hfquant.engine.runner import Runner

PIXELS_PER_THREAD = 1 << 16  # a batch runs in parts of about this size, so that their activations stay in the cache


class Network:
    """A ResNet's program. If it `keeps_states`, the stem and each stage also write floats, which are then outputs."""

    def __init__(self, resnet: Any, head: nn.Module | None, keeps_states: bool) -> None:
        stem, stages = resnet.embedder.embedder, resnet.encoder.stages
        self.graph = graph = ImageGraph(stem.convolution)
        layers = [(layer, i == 0) for stage in stages for i, layer in enumerate(stage.layers)]
        first, *readers = [*(readers_in(layer, keeps_states and is_first) for layer, is_first in layers), FLOATS]
        x = graph.convolve(
            graph.images, stem.convolution, stem.normalization, activation_of(stem.activation), None, first
        )
        x, states = graph.max_pool(x, resnet.embedder.pooler), []
        for (layer, is_first), following in zip(layers, readers, strict=True):
            states += [x] if keeps_states and is_first else []
            x = self.residual_layer(layer, x, following)
        self.states = [*states, x] if keeps_states or head is None else []
        pooled = graph.average_pool(x, graph.input("each_image"))
        outputs = {f"state {i}": floats_of(state) for i, state in enumerate(self.states)}
        outputs["head"] = pooled if head is None or type(head) is nn.Identity else graph.linear(pooled, head)
        self.program = Program(graph, outputs)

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

    def __call__(self, pixel_values: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Runs a batch in parts. Returns the head's [batch, width], and the states in the images' memory format."""
        self.graph.require_images(pixel_values)
        batch, _, height, width = pixel_values.shape
        count, parts = max(1, torch.get_num_threads() * PIXELS_PER_THREAD // (height * width)), []
        for images in pixel_values.split(count) if batch > count else [pixel_values]:
            inputs = self.graph.inputs_for(images)
            parts.append(self.program(**inputs, each_image=Sizes(images.shape[0], 1)))
        outputs = {name: torch.cat([part[name] for part in parts]) for name in parts[0]} if parts[1:] else parts[0]
        is_nchw = pixel_values.is_contiguous() or not pixel_values.is_contiguous(memory_format=torch.channels_last)
        states = []
        for i, state in enumerate(self.states):
            height, width, _ = inputs[self.graph.name_of(state.resolution.grid)]
            features = outputs[f"state {i}"].unflatten(1, (height, width)).permute(0, 3, 1, 2)
            states.append(features.contiguous() if is_nchw else features)
        return outputs["head"][:, 0], tuple(states)


def readers_in(layer: Any, is_kept: bool) -> Readers:
    """Returns what reads a residual layer's input: its first convolution, its shortcut, and perhaps the caller."""
    if type(layer.shortcut) is nn.Identity:
        return Readers([layer.layer[0].convolution], others=True)
    return Readers([layer.layer[0].convolution, layer.shortcut.convolution], others=is_kept)


class ResNetRunner(Runner):
    def __init__(self, resnet: Any, head: nn.Module | None = None) -> None:
        super().__init__(resnet)
        self.build = partial(Network, resnet, head)
        self.network = self.build(keeps_states=False)

    @cached_property
    def network_with_states(self) -> Network:
        return self.build(keeps_states=True)

    def probe(self) -> dict[str, Any]:
        shape = 1, self.config.num_channels, 40, 33
        return {"pixel_values": torch.randn(shape, generator=torch.Generator().manual_seed(0))}


class ResNet(ResNetRunner):
    def __call__(self, pixel_values: Any = None, output_hidden_states: Any = None) -> Any:
        wanted = self.wanted_states(output_hidden_states)
        pooled, states = (self.network_with_states if wanted else self.network)(pixel_values)
        return BaseModelOutputWithPoolingAndNoAttention(
            last_hidden_state=states[-1],
            pooler_output=pooled.view(len(pooled), -1, 1, 1),
            hidden_states=states if wanted else None,
        )


class ResNetClassifier(ResNetRunner):
    def __init__(self, model: Any) -> None:
        super().__init__(model.resnet, model.classifier[1])

    def __call__(self, pixel_values: Any = None, output_hidden_states: Any = None) -> Any:
        wanted = self.wanted_states(output_hidden_states)
        logits, states = (self.network_with_states if wanted else self.network)(pixel_values)
        return ImageClassifierOutputWithNoAttention(logits=logits, hidden_states=states if wanted else None)


RUNNERS = {"ResNetModel": ResNet, "ResNetForImageClassification": ResNetClassifier}
