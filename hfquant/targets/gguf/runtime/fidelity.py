"""A GGUF file's fidelity to the float32 source: in llama.cpp, or else with its weights decoded into transformers.

Both ways score the same tokens or texts, so their figures can be compared.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from torch import nn

from hfquant.errors import InputError
from hfquant.tasks.inputs.modalities import Text
from hfquant.tasks.metrics.scores import Score
from hfquant.workbench.source_model import SourceModel


@dataclass(frozen=True)
class Quality:
    """What one file measured."""

    fidelity: dict[str, float]
    parts: dict[str, float] = field(default_factory=dict)  # such as `code_kl`
    scores: dict[str, Score] = field(default_factory=dict)  # paired with `Probe.source_scores`


class Probe(ABC):
    """The evaluation data for one kind of model, with the source's outputs on it, which all files share."""

    program: str  # of llama.cpp
    figures: tuple[str, ...]  # those a requirement may name, apart from the task's metrics and parts

    def __init__(self, source: SourceModel) -> None:
        if source.evaluation_samples is None:
            raise InputError(f"{source.files.name} cannot run in llama.cpp, because {source.task.inputs.missing}.")
        self.source, self.samples = source, source.evaluation_samples
        self.inputs = cast(Text, source.task.inputs)
        self.limit = self.inputs.limit  # the most tokens that the model is given

    @abstractmethod
    def describe(self) -> str:
        """The data, in words. Raises if it cannot be measured on. It needs no weights."""

    def shortened(self, text: str, share: float = 0.9) -> str:
        """The start of a text, within this share of the model's limit.

        llama.cpp does not truncate, so both sides get a text that fits, with room for tokenizers that differ.
        """
        room, text = share * self.limit, text[: 32 * self.limit]
        while text and (length := len(self.inputs.processor(text, verbose=False).input_ids)) > room:
            text = text[: int(len(text) * room / length)]
        return text

    def notes(self) -> list[str]:
        """Sentences for the card, on figures that are from other data than `describe` names."""
        return []

    @abstractmethod
    def source_scores(self) -> dict[str, Score]:
        """The task's metrics that the user's data can measure."""

    @abstractmethod
    def in_llama_cpp(self, path: Path, scratch: Path, parts: bool) -> Quality:
        """The file's quality in llama.cpp. Without `parts`, figures that need data of their own are left out."""

    @abstractmethod
    def in_transformers(self, model: nn.Module, parts: bool) -> Quality: ...

    def on_images(self, decoded: Callable[[], nn.Module]) -> dict[str, float]:
        """The figures of a model that takes images, from its files' weights decoded into transformers."""
        return {}
