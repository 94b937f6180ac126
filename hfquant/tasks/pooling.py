"""Runs the modules that follow the transformer in a sentence-transformers repo, without importing that package."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hfquant.checkpoint.reader import open_tensors, read_json, sentence_modules, weight_files

Step = Callable[[Tensor], Tensor]

TOKENS, SENTENCES = "token_embeddings", "sentence_embedding"  # the features that a module may read and write
ELEMENTWISE = ("Identity", "Tanh", "Sigmoid", "ReLU", "LeakyReLU", "GELU", "SiLU", "ELU", "Mish", "Softplus")
OLD_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


def pool(mode: str, states: Tensor, mask: Tensor) -> Tensor:
    """[batch, tokens, width] to [batch, width]"""
    positions = torch.arange(1, mask.shape[1] + 1, device=mask.device)
    if mode in ("cls", "lasttoken"):
        return states[torch.arange(len(states)), (mask * (positions if mode == "lasttoken" else 1)).argmax(1)]
    if mode == "max":
        return states.masked_fill(~mask[..., None], -torch.inf).amax(1)
    weights = (mask * (positions if mode == "weightedmean" else 1)).to(states.dtype)[..., None]
    total = weights.sum(1).clamp(min=1e-9)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class UnknownModuleError(Exception):
    """The repo's vectors come from a step that is not reproduced here. The message names that step."""


class SentenceHead:
    """Token states to sentence vectors, as the repo's modules.json makes them. With no folder, mean pooling alone.

    No module is ever skipped, since the card would then measure vectors that no user gets.
    """

    def __init__(self, folder: Path | None) -> None:
        self.token_steps: list[Step] = []
        self.modes = [] if folder else ["mean"]
        self.sentence_steps: list[Step] = []
        if folder is None:
            return
        packages = [str(module.get("type")).partition(".")[0] for module in read_json(folder / "modules.json", list)]
        for package, (kind, path) in zip(packages, sentence_modules(folder), strict=True):
            if package != "sentence_transformers":
                raise UnknownModuleError(f"{kind} module of {package}")
            self._add(kind, folder / path)
        if not self.modes:
            raise UnknownModuleError("vector for each token")
        if width := read_settings(folder / "config_sentence_transformers.json").get("truncate_dim"):
            self.sentence_steps.append(lambda vectors: vectors[:, :width])

    def _add(self, kind: str, folder: Path) -> None:
        if kind in ("Transformer", "Dropout"):
            return
        config = read_settings(folder / "config.json")
        reads = config.get("module_input_name", SENTENCES)
        in_place = (config.get("module_output_name") or reads) == reads
        if kind == "Pooling" and not self.modes:
            modes = config.get("pooling_mode") or [mode for mode, flag in OLD_FLAGS.items() if config.get(flag)]
            self.modes = [modes] if isinstance(modes, str) else modes or ["mean"]
            if unknown := [mode for mode in self.modes if mode not in OLD_FLAGS]:
                raise UnknownModuleError(f"pooling mode {unknown[0]}")
        elif kind in STEPS and in_place and reads == (SENTENCES if self.modes else TOKENS):
            (self.sentence_steps if self.modes else self.token_steps).append(STEPS[kind](config, folder))
        else:
            raise UnknownModuleError(f"{kind} module")

    def __call__(self, states: Tensor, mask: Tensor) -> Tensor:
        for step in self.token_steps:
            states = step(states)
        vectors = torch.cat([pool(mode, states, mask) for mode in self.modes], 1)
        for step in self.sentence_steps:
            vectors = step(vectors)
        return vectors


def read_settings(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _weights(folder: Path) -> dict[str, Tensor]:
    return {name: stored.load().float() for name, stored in open_tensors(weight_files(folder)).items()}


def _dense(config: dict[str, Any], folder: Path) -> Step:
    path = str(config.get("activation_function", "torch.nn.Tanh"))
    name, weights = path.rpartition(".")[2], _weights(folder)
    if not path.startswith("torch.nn.") or name not in ELEMENTWISE:
        raise UnknownModuleError(f"activation {path}")
    activation = getattr(nn, name)()

    def dense(x: Tensor) -> Tensor:
        y = x @ weights["linear.weight"].to(x).T
        y = activation(y + weights["linear.bias"].to(x) if "linear.bias" in weights else y)
        if config.get("use_residual"):
            return y + (x @ weights["residual.weight"].to(x).T if "residual.weight" in weights else x)
        return y

    return dense


def _layer_norm(config: dict[str, Any], folder: Path) -> Step:
    weights = _weights(folder)
    return lambda x: nn.functional.layer_norm(x, x.shape[-1:], weights["norm.weight"].to(x), weights["norm.bias"].to(x))


STEPS: dict[str, Callable[[dict[str, Any], Path], Step]] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": lambda config, folder: partial(nn.functional.normalize, dim=-1),
}
