"""Iterative PQ (Stock et al., "And the Bit Goes Down"): quantize some layers, fine-tune, and go on to the next.

Once a stage is quantized its codes are fixed. Its centroids, and the layers that are still float, train to make up
for the error before the next stage is quantized. This module keeps that schedule; a training loop drives it.
"""

from collections.abc import Callable
from dataclasses import astuple, replace
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.utils.hooks import RemovableHandle

from hfquant.checkpoint.reader import Stored
from hfquant.common.progress import log
from hfquant.common.ranks import Ranks
from hfquant.errors import InputError
from hfquant.formats import Parts
from hfquant.methods.base import Job
from hfquant.methods.calibration.batches import Calibration, evaluating
from hfquant.methods.calibration.effort import EFFORTS
from hfquant.methods.calibration.sequential import encode_jobs
from hfquant.methods.training.centroids import TrainableWeight
from hfquant.methods.training.hooks import transform_weight
from hfquant.methods.training.settings import Finetune

ATTRIBUTE = "hfquant_stages"


class _Holder(nn.ModuleList):
    """Makes the trainable weights a part of the model, so that optimizers and checkpoints find them."""

    def forward(self, x: object) -> object:
        """Returns its input, because a model that is an nn.Sequential calls every submodule, this one included."""
        return x


class Stages:
    """Quantizes a model's weights on schedule, and keeps them trainable until `finish`.

    The layers keep their classes. Hooks make each compute with its `TrainableWeight` once its stage is reached. Those
    are held by one added submodule, which `finish` removes along with the hooks.
    """

    def __init__(
        self,
        model: nn.Module,
        jobs: list[Job],
        settings: Finetune,
        calibration: Callable[[], Calibration],
        trains_centroids: bool = True,
    ) -> None:
        if any(job.method.observes == "ranges" for job in jobs):
            raise InputError("Fixed ranges cannot be quantized in stages. Leave `stages` out of the recipe.")
        self.model, self.settings, self.calibration, self.jobs = model, settings, calibration, jobs
        self.stages, self.elapsed = settings.divide(jobs), 0
        self.weights = {job.weight.name: TrainableWeight(job.encoding, trains_centroids) for job in jobs}
        model.add_module(ATTRIBUTE, _Holder(self.weights.values()).to(next(model.parameters()).device))
        self.handles = [handle for job in jobs for handle in self._attach(job)]

    def _attach(self, job: Job) -> list[RemovableHandle]:
        trainable, handles = self.weights[job.weight.name], []

        def decoded(own: Tensor) -> Tensor:
            return job.encoding.from_matrix(trainable()).to(own.dtype) if trainable.is_set else own

        def looked_up(module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor) -> Tensor:
            ids = next(iter((*args, *kwargs.values())))
            return trainable(ids.flatten()).view_as(output).to(output.dtype) if trainable.is_set else output

        for use in job.weight.uses:
            module = self.model.get_submodule(use.layer)
            if type(module).forward is nn.Embedding.forward:  # decode only the rows that are looked up
                handles.append(module.register_forward_hook(looked_up, with_kwargs=True))
            elif use.parameter == "weight":
                handles += transform_weight(module, decoded)
        return handles

    def tick(self) -> None:
        """Quantizes any stage that is due. Call it before each update or epoch: stages get equal shares of those."""
        self.reach(min(len(self.stages), self.elapsed * len(self.stages) // self.settings.budget + 1))
        self.elapsed += 1

    def reach(self, count: int) -> None:
        """Quantizes those of the first `count` stages that are still float."""
        for number, stage in enumerate(self.stages[:count], 1):
            if not self.weights[stage[0].weight.name].is_set:
                self._quantize(stage)
                log.info(
                    "Stage %d of %d: %d layers, and the model is now %.2f MB",
                    number,
                    len(self.stages),
                    len(stage),
                    self.nbytes / 1e6,
                )

    @torch.no_grad()
    def _quantize(self, stage: list[Job]) -> None:
        """Quantizes the weights as trained so far. Each rank takes some of them, and all gather the results."""
        rank, ranks = astuple(Ranks.current())
        own = [replace(job, stored=Stored.of(self.model.get_parameter(job.weight.name))) for job in stage[rank::ranks]]
        with evaluating(self.model):
            effort = replace(EFFORTS["high"], weighs_sinks=False)  # favouring them left the trained model worse
            shares = [{job.weight.name: parts for job, parts in encode_jobs(own, self.calibration, effort)}] * ranks
        if ranks > 1:
            distributed.all_gather_object(shares, shares[0])
        for name, parts in (item for share in shares for item in share.items()):
            self.adopt(name, parts)

    @torch.no_grad()
    def adopt(self, name: str, parts: Parts) -> None:
        """Makes the model compute with these parts for the weight."""
        trainable = self.weights[name]
        trainable.set(parts)
        # Some modules read a child's weight without calling the child, which bypasses the hooks.
        self.model.get_parameter(name).copy_(trainable.encoding.from_matrix(trainable()))

    @property
    def nbytes(self) -> int:
        """The size of the model's parameters, with the stages reached so far in their quantized formats."""
        own = sum(tensor.nbytes for name, tensor in self.model.named_parameters() if not name.startswith(ATTRIBUTE))
        done = {name: weight for name, weight in self.weights.items() if weight.is_set}
        saved = sum(self.model.get_parameter(name).nbytes - weight.encoding.nbytes for name, weight in done.items())
        return own - saved

    def state_dict(self) -> dict[str, Any]:
        return {"elapsed": self.elapsed, "weights": self.model.get_submodule(ATTRIBUTE).state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.get_submodule(ATTRIBUTE).load_state_dict(state["weights"])
        self.elapsed = state["elapsed"]

    def finish(self) -> list[tuple[Job, Parts]]:
        """Quantizes any stages that are left, removes the hooks, and returns every weight's final parts."""
        self.reach(len(self.stages))
        self.detach()
        return [(job, self.weights[job.weight.name].final()) for job in self.jobs]

    def detach(self) -> None:
        while self.handles:
            self.handles.pop().remove()
        self.model._modules.pop(ATTRIBUTE, None)
