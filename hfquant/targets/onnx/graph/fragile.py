"""Finds the layers whose rounding would ruin a few of a text encoder's tokens.

Encoders turn some tokens into attention sinks, with activations a hundred times the others' (Sun et al., 2024,
arXiv:2402.17762). Ordinary rounding noise tips over a token that is on the verge of becoming one. Its vector is then
unrelated to the source's, though the mean cosine hardly moves. That noise comes from many layers, and no finer 8-bit
step removes enough of it.

So the float model is run with more noise than int8 adds. The gradients of the worst tokens say how much of their
noise comes from each layer. Layers are spared, those with the most noise for their size first, until what is left
would keep those tokens.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import mean
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, normalize
from torch.utils._pytree import tree_map_only

from hfquant.targets.onnx.graph.products import LEVELS, rotate
from hfquant.tasks import Batch

LEAST_COSINE = 0.97  # a token that is further than this from the source's is lost
# Noise is added to activations alone, at this many times their step. The excess stands for the weights' error, and for
# the texts that calibration did not see.
MARGIN = 1.5
# Where tokens are lost at all, other texts hold worse ones than calibration found. So the variance of the worst tokens'
# noise is brought this many times under what would lose them.
SAFETY = 3
TRACED_TOKENS = 8  # each is the worst of its text, and takes a backward pass
LEAST_LEFT = 0.01  # of their noise's variance. The spared layers' 10-bit weights add about as much


class Reference(NamedTuple):
    """A calibration batch, and the float encoder's vectors for it, of [texts, tokens, hidden]."""

    batch: Batch
    states: Tensor


class WorstToken(NamedTuple):
    """The token of one text that noise moved furthest."""

    cosine: float
    batch: Batch
    row: int
    position: int
    error: Tensor  # [hidden]: the direction in which its normalised vector moved


@dataclass(frozen=True)
class NoisyEncoder:
    """A float encoder whose linear `layers`, named by their weights, can be given rounding noise."""

    encoder: nn.Module
    layers: dict[str, nn.Linear]
    gains: dict[str, Tensor]
    references: list[Reference]

    def keeps_tokens(self, ranges: dict[str, float]) -> bool:
        """Whether no token is lost when every layer is rounded, some of them with these fixed ranges."""
        return not any(token.cosine < LEAST_COSINE for token in self._worst_tokens(ranges))

    def fragile_layers(self) -> set[str]:
        """The layers that must be multiplied in float, when each token has its own step in all the others."""
        worst = sorted(self._worst_tokens({}), key=lambda token: token.cosine)[:TRACED_TOKENS]
        excess = SAFETY * mean(_noise_to_signal(token.cosine) for token in worst) / _noise_to_signal(LEAST_COSINE)
        if not excess > 1:
            return set()
        shares = torch.stack([(1 - token.cosine) * self._noise_shares(token) for token in worst])
        shares = normalize(shares.sum(0), p=1, dim=0)
        order = (shares / torch.tensor([layer.weight.numel() for layer in self.layers.values()])).argsort(stable=True)
        names = list(self.layers)
        return {names[i] for i in order[shares[order].cumsum(0) > max(1 / excess, LEAST_LEFT)]}

    def _worst_tokens(self, ranges: dict[str, float]) -> Iterator[WorstToken]:
        """Runs the references with noise, a batch at a time as their tokens are asked for."""
        generator = torch.Generator().manual_seed(0)

        def uniform(name: str, x: Tensor) -> Tensor:
            return torch.empty_like(x).uniform_(-MARGIN / 2, MARGIN / 2, generator=generator)

        for batch, expected in self.references:
            with torch.no_grad(), self._adding(uniform, ranges):
                found = batch.run(self.encoder)[0]
            is_compared = expected.any(-1) & (batch.masks[0] if batch.masks else True)
            cosines = cosine_similarity(found, expected, dim=-1).where(is_compared, 1)
            for row, (cosine, position) in enumerate(zip(*cosines.min(1), strict=True)):
                moved = normalize(found[row, position], dim=0) - normalize(expected[row, position], dim=0)
                yield WorstToken(float(cosine), batch, row, int(position), normalize(moved, dim=0))

    def _noise_shares(self, token: WorstToken) -> Tensor:
        """[layers]: the share of the token's variance along its error that comes from rounding each layer's inputs.

        To first order, that variance is the squared gradient with respect to the inputs, measured in steps.
        """
        calls: list[tuple[str, Tensor]] = []

        def zeros(name: str, x: Tensor) -> Tensor:
            calls.append((name, torch.zeros_like(x, requires_grad=True)))
            return calls[-1][1]

        batch = token.batch
        text = Batch(*tree_map_only(Tensor, lambda x: x[token.row, None], (batch.arguments, batch.positional)))
        with torch.enable_grad(), self._adding(zeros, {}):
            along = normalize(text.run(self.encoder)[0][0, token.position], dim=0) @ token.error
            gradients = torch.autograd.grad(along, [noise for _, noise in calls], materialize_grads=True)
        variances = dict.fromkeys(self.layers, 0.0)
        for (name, _), gradient in zip(calls, gradients, strict=True):
            variances[name] += float(gradient.square().sum())
        return normalize(torch.tensor(list(variances.values())), p=1, dim=0, eps=1e-30)

    @contextmanager
    def _adding(self, noise: Callable[[str, Tensor], Tensor], ranges: dict[str, float]) -> Iterator[None]:
        """Adds `noise(name, x)` to each layer's input x, in units of the step that the graph rounds it by."""

        def add(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            (x,), gain = inputs, self.gains.get(name, 1.0)
            peaks = ranges.get(name) or rotate(x.detach() * gain).abs().amax(-1, keepdim=True)
            return x + noise(name, x) * (peaks / LEVELS / gain)

        with ExitStack() as hooks:
            for name, layer in self.layers.items():
                hooks.enter_context(layer.register_forward_pre_hook(partial(add, name)))
            yield


def _noise_to_signal(cosine: float) -> float:
    """The variance of the noise that turns a unit vector this far. It is huge for a token that was tipped over."""
    return 1 / max(cosine, 0.01) ** 2 - 1
