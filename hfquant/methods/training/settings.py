"""The `finetune:` section of a recipe."""

import re
from math import prod
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, model_validator

from hfquant.common.yaml_file import Settings
from hfquant.errors import InputError, some
from hfquant.layers.find import Weight
from hfquant.methods.base import Job

Count = Annotated[int, Field(ge=1)]


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    return pattern


class Noise(Settings):
    """Quant-Noise's settings. `QuantNoise` documents each of them."""

    kind: Literal["scalar", "block"] = "scalar"
    p: Annotated[float, Field(ge=0, le=1)] = 0.2
    bits: Annotated[int, Field(ge=2, le=8)] = 8
    update_step: Count = 1000
    activations: bool = True
    block: Annotated[int, Field(ge=1, le=64)] = 4

    @model_validator(mode="after")
    def _keeps_something(self) -> "Noise":
        if self.kind == "block" and self.p == 1:
            raise ValueError("block noise with p = 1 would drop every weight")
        return self


class Finetune(Settings):
    """How long to train, on what loss, and when the layers are quantized.

    With `stages`, groups of layers are quantized one after another during training (iterative PQ). It is a number of
    groups, or a regular expression for each. Without it, the float model trains, under Quant-Noise if `noise` is
    given, and is quantized at the end.
    """

    updates: Count | None = None
    epochs: Count | None = None
    stages: Count | Annotated[list[Annotated[str, AfterValidator(_compiles)]], Field(min_length=1)] | None = None
    noise: Noise | None = None
    loss: Literal["distillation", "task"] = "distillation"
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 1e-4
    tokens: Count = 500_000  # the most training data to use
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0

    @model_validator(mode="after")
    def _consistent(self) -> "Finetune":
        if (self.updates is None) == (self.epochs is None):
            raise ValueError("give either updates or epochs, and not both")
        if self.noise and self.stages:
            raise ValueError("give either noise or stages, and not both")
        count = len(self.stages) if isinstance(self.stages, list) else self.stages or 1
        if self.budget < count:
            raise ValueError(f"{count} stages cannot share {self.budget} {'updates' if self.updates else 'epochs'}")
        return self

    @property
    def budget(self) -> int:
        """The length of training, in updates or in epochs, whichever was given."""
        return self.updates or self.epochs or 0

    def covers(self, weight: Weight) -> bool:
        """Whether the weight is to be quantized. One that matches none of the stages' patterns stays float."""
        return not isinstance(self.stages, list) or any(_matches(pattern, weight) for pattern in self.stages)

    def divide(self, jobs: list[Job]) -> list[list[Job]]:
        """Returns the jobs of each stage.

        Given patterns, a weight goes to the first that it matches. Given a number, the jobs are cut into that many
        consecutive runs of about equal size.
        """
        if not isinstance(self.stages, list):
            count, sizes = self.stages or 1, [prod(job.weight.geometry.shape) for job in jobs]
            stages: list[list[Job]] = [[] for _ in range(count)]
            for i, job in enumerate(jobs):
                stages[sum(sizes[:i]) * count // sum(sizes)].append(job)
            return [stage for stage in stages if stage]
        stages, left = [], jobs
        for number, pattern in enumerate(self.stages, 1):
            stages.append([job for job in left if _matches(pattern, job.weight)])
            left = [job for job in left if not _matches(pattern, job.weight)]
            if not stages[-1]:
                names = f" Layers are named like {some(job.weight.layer for job in left)}." if left else ""
                raise InputError(f"Stage {number} ({pattern}) matches no layer of its own.{names}")
        return stages


def _matches(pattern: str, weight: Weight) -> bool:
    """Matches the start of a layer's name, with or without the prefix (`bert.`) that a model with a head adds."""
    return any(re.match(pattern, name) for use in weight.uses for name in (use.layer, use.layer.partition(".")[2]))
