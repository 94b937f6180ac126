"""What each target provides: a `Target` that writes its files, a `Runtime` that runs them, and perhaps a `Ladder`."""

from abc import ABC, abstractmethod
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import numpy as np
from transformers import PreTrainedModel

from hfquant.checkpoint.reader import Stored
from hfquant.common.resources import built_in_recipes
from hfquant.errors import InputError
from hfquant.hub.model_files import ModelFiles
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.allocation import Allocator
from hfquant.methods.calibration.batches import Calibration
from hfquant.methods.calibration.needs import Work
from hfquant.methods.rescaling import rescale
from hfquant.methods.rescaling.head import RoundInputs
from hfquant.recipes.load import built_in_recipe
from hfquant.recipes.schema import BaseRecipe
from hfquant.report.results import RECIPE_FILE, Report
from hfquant.targets import runtime_class
from hfquant.workbench.source_model import SourceModel

CHANNEL_TOKENS = 3072

OwnRecipe = TypeVar("OwnRecipe", bound=BaseRecipe)


class Runtime(ABC):
    """Runs a target's files beside their source. `scratch` is a folder for its own use."""

    has_gpu = False  # whether `time_on_gpu` works

    def __init__(self, source: SourceModel, scratch: Path) -> None:
        self.source, self.scratch = source, scratch

    @property
    def figures(self) -> tuple[str, ...]:
        """Those that it can measure, apart from the sizes, and from the task's metrics and parts."""
        return ("speedup", *self.source.task.figures)

    def check(self, required: set[str], measures: bool) -> None:  # noqa: B027
        """Raises, before the conversion, for a `required` figure or for data that could not be measured after it."""

    def obstacle(self, report: Report) -> str | None:
        """Why the files that `report` describes cannot be run on this machine, if they cannot."""
        return None

    @abstractmethod
    def measure(self, report: Report, result: ModelFiles, speed: bool) -> None:
        """Gives `report` the measurements of the files as they are now."""

    def quality(self, report: Report, folder: Path, parts: bool) -> dict[str, float]:
        """Fidelity and the task's metrics alone, for a search. Without `parts`, `code_kl` may be left out."""
        raise NotImplementedError

    def time_on_gpu(self, report: Report, result: ModelFiles) -> None:
        """Adds a timing on the GPU to the report's measurements."""
        raise NotImplementedError


class Target(ABC, Generic[OwnRecipe]):
    """One recipe on one source model, for one runtime."""

    subject = ""  # what an error calls the result, if not by the source's task
    round_inputs: RoundInputs | None = None  # what the runtime does to a head's inputs, for `rescale_weights`

    def __init__(self, source: SourceModel, recipe: OwnRecipe) -> None:
        self.source, self.recipe = source, recipe

    def with_recipe(self, recipe: OwnRecipe) -> Self:
        """A trial of this target's search. It shares what has been worked out, such as the rescaled weights."""
        trial = copy(self)
        trial.recipe = recipe
        return trial

    @cached_property
    def smoothing(self) -> float:
        """SmoothQuant's alpha, if its scales have to be folded into the weights. Otherwise zero."""
        return 0.0

    @property
    def rescales(self) -> bool:
        return self.recipe.rescale_weights or bool(self.smoothing)

    @cached_property
    def rescaled(self) -> dict[str, Stored]:
        """The tensors that `rescale_weights` or `smoothing` changes."""
        if not self.rescales:
            return {}
        return rescale(self.source.float_weights, self.brief_calibration, self.round_inputs, self.smoothing)

    @property
    def weights(self) -> FloatWeights:
        """The float weights to round."""
        own = self.source.float_weights
        return replace(own, tensors=own.tensors | self.rescaled)

    def float_model(self) -> PreTrainedModel:
        """A float32 model with `weights`, wholly in memory."""
        model = self.source.load(self.source.files.folder)
        for name, stored in self.rescaled.items():
            model.get_parameter(name).detach().copy_(stored.load())
        return model

    def calibration(self, tokens: int, sampled: bool = False) -> Calibration:
        return self.source.calibration(tokens, sampled, self.weights)

    def brief_calibration(self, weights: FloatWeights) -> Calibration:
        """A calibration on little text, which is enough to measure the channels' sizes."""
        tokens = min(CHANNEL_TOKENS, self.recipe.calibration_tokens or CHANNEL_TOKENS)
        return self.source.calibration(tokens, False, weights)

    @abstractmethod
    def check(self) -> int:
        """Raises any error that can be found before the weights are downloaded. Returns the disk space to allow."""

    @property
    @abstractmethod
    def uses_calibration(self) -> bool:
        """Whether the user's calibration data would change the weights."""

    def work(self) -> Work | None:
        """The calibration by GPTQ that `write` would do, if any, worked out without the weights."""
        return None

    @abstractmethod
    def preview(self, report: Report) -> None:
        """Gives `report` the layers and sizes that `write` would, worked out without the weights."""

    def planned(self) -> Report:
        """A report with only what `preview` gives."""
        self.preview(report := Report.unnamed())
        return report

    @abstractmethod
    def write(self, report: Report, folder: Path) -> None:
        """Calibrates, rounds, writes and verifies the files, and describes them in `report`.

        The folder's parent is scratch space.
        """

    def help(self, scratch: Path) -> None:
        """Does the share of calibration and training that falls to a rank other than the first.

        It must take the same steps as `write`. A target with large files does so without writing them.
        """
        (folder := scratch / "unused").mkdir()
        self.write(Report.unnamed(), folder)

    def finishes(self, benchmark: bool) -> bool:
        """Whether `finish` has work to do."""
        return False

    def finish(self, report: Report, folder: Path) -> None:
        """Adds to the written files what can only be had by running them."""

    def runtime(self, scratch: Path) -> Runtime:
        return runtime_class(self.recipe.to)(self.source, scratch)

    def ladder(self, scratch: Path) -> "Ladder":
        """The formats that `auto` chooses among."""
        raise InputError(f"Recipe {self.recipe.name} chooses among formats that {self.recipe.to} lacks.")

    def options(self, effort: str | None) -> list[str]:
        """The command line's words for this recipe. They name the effort, since another machine's may differ."""
        name, to = self.recipe.name, self.recipe.to
        built_in = built_in_recipe(name).with_effort(self.recipe.effort) if name in built_in_recipes() else None
        is_built_in = built_in and built_in.model_copy(update={"to": to}).resolved() == self.recipe.resolved()
        options = [*(["--to", to] if to else []), "--recipe", name if is_built_in else RECIPE_FILE]
        return options + (["--effort", effort] if effort else [])

    @classmethod
    def check_export(cls, checkpoint: ModelFiles, trust_remote_code: bool) -> None:
        """Raises for a checkpoint that `export` cannot write, before its weights are downloaded."""

    @classmethod
    def export(cls, checkpoint: ModelFiles, report: Report, folder: Path, trust_remote_code: bool) -> None:
        """Writes a finished checkpoint out for this runtime, and makes its `report` that of the export."""
        raise NotImplementedError


class Ladder(ABC):
    """The formats that a target can give each weight, about from the smallest up. A *choice* holds each one's rung."""

    middling_rung: int  # of about five bits, where a search starts if its goal says nothing of the divergence

    @abstractmethod
    def smallest(self) -> Target[Any]:
        """What would write the smallest choice, worked out without the weights."""

    @property
    @abstractmethod
    def allocator(self) -> Allocator:
        """What each weight costs on each rung. Making it measures the weights' sensitivity."""

    @abstractmethod
    def target(self, choice: np.ndarray) -> Target[Any]:
        """What writes a choice."""

    def rivals(self, limit: int) -> list[tuple[Target[Any], float]]:
        """Plain recipes within a size, each with its predicted divergence, which a mix has to beat."""
        return []
