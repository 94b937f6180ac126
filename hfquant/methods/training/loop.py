"""The training loop behind a recipe's `finetune:`. It is seeded, resumable, and data-parallel under accelerate."""

import math
import random
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, distributed, nn

from hfquant.common.atomic import replacing
from hfquant.common.progress import log, track
from hfquant.common.ranks import Ranks
from hfquant.errors import HfquantError
from hfquant.methods.calibration.batches import Calibration
from hfquant.methods.training.noise import QuantNoise
from hfquant.methods.training.settings import Finetune
from hfquant.methods.training.stages import Stages
from hfquant.tasks import Batch
from hfquant.tasks.outputs import Outputs, divergence

SAVE_EVERY = 60.0  # seconds
WARM_UP = 10  # updates, at the start of each stage


def distillation_loss(teacher: Outputs, student: Outputs) -> Tensor:
    """Returns the outputs' divergence, plus the relative squared error of any hidden states that the task has."""
    loss = divergence(teacher, student)
    if teacher.states is None or student.states is None:
        return loss
    return loss + (student.states - teacher.states).square().mean() / teacher.states.square().mean()


@dataclass
class Training:
    """Trains a student, by distillation from the float model or on the task's own loss.

    The student stays in evaluation mode: dropout and batch statistics would only add differences from the teacher.
    The data's order and the noise depend only on the seed and the update's number, so a resumed run ends in the same
    weights as an uninterrupted one.
    """

    student: nn.Module
    teacher: Calibration  # the float model, and the batches to train on
    settings: Finetune
    ranks: Ranks
    state_file: Path | None  # where the first rank saves its progress, to resume from. It is deleted at the end
    stages: Stages | None = None
    noise: QuantNoise | None = None

    def run(self) -> None:
        batches, ranks = self.teacher.batches, self.ranks.count
        per_epoch = math.ceil(len(batches) / ranks)
        total = self.settings.updates or per_epoch * self.settings.budget
        optimizer = torch.optim.Adam([p for p in self.student.parameters() if p.requires_grad], betas=(0.9, 0.99))
        start, saved = self._resume(optimizer), time.monotonic()
        for update in track(range(start, total), f"Fine-tuning for {total} updates"):
            epoch, place = divmod(update, per_epoch)
            if self.stages and (self.settings.updates or place == 0):
                self.stages.tick()
            order = random.Random(self.settings.seed * 100_003 + epoch).sample(batches, len(batches))
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                torch.manual_seed((self.settings.seed * total + update) * ranks + self.ranks.index)
                loss = self._loss(order[(place * ranks + self.ranks.index) % len(order)])
                if not loss.isfinite():
                    raise HfquantError(f"The loss is not finite at update {update}. Lower the recipe's learning_rate.")
                self._step(optimizer, loss, self._rate(update, total))
            if self.state_file and time.monotonic() - saved >= SAVE_EVERY:
                self._save(self.state_file, optimizer, update + 1)
                saved = time.monotonic()
        if ranks > 1:
            distributed.barrier()
        if self.state_file:
            self.state_file.unlink(missing_ok=True)

    def _loss(self, batch: Batch) -> Tensor:
        task = self.teacher.task
        if self.settings.loss == "task":
            return task.loss(task.outputs(self.student, batch), batch)
        with torch.no_grad():
            expected = self.teacher.run(batch)
        return distillation_loss(expected, task.outputs(self.student, batch))

    def _rate(self, update: int, total: int) -> float:
        """Returns the learning rate: within each stage, a linear warm-up and then a linear decay to zero."""
        length = total / (len(self.stages.stages) if self.stages else 1)
        return self.settings.learning_rate * min((update % length + 1) / WARM_UP, 1 - update % length / length)

    def _step(self, optimizer: torch.optim.Optimizer, loss: Tensor, rate: float) -> None:
        group = optimizer.param_groups[0]
        if loss.requires_grad:
            loss.backward()
        # Gradients are averaged by hand. DDP needs every pass to go through the model's own `forward`, where tasks call
        # submodules, and each stage changes which parameters get a gradient.
        if self.ranks.count > 1:
            used = torch.tensor([float(p.grad is not None) for p in group["params"]], device=loss.device)
            distributed.all_reduce(used)
            for parameter, users in zip(group["params"], used.tolist(), strict=True):
                if users:
                    if parameter.grad is None:
                        parameter.grad = torch.zeros_like(parameter)
                    distributed.all_reduce(parameter.grad)
                    parameter.grad /= self.ranks.count
        torch.nn.utils.clip_grad_norm_(group["params"], 1.0)
        group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()

    def _save(self, path: Path, optimizer: torch.optim.Optimizer, update: int) -> None:
        state = {"update": update, "model": self.student.state_dict(), "optimizer": optimizer.state_dict()}
        state |= {
            "elapsed": self.stages.elapsed if self.stages else 0,
            "ranges": self.noise._ranges if self.noise else {},
        }
        with replacing(path) as partial:
            torch.save(state, partial)

    def _resume(self, optimizer: torch.optim.Optimizer) -> int:
        state = None
        if self.state_file and self.state_file.exists():
            state = torch.load(self.state_file, map_location="cpu", weights_only=True)
        if (state := self.ranks.from_first(state)) is None:  # ranks on other machines cannot see the file
            return 0
        self.student.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        if self.stages:
            self.stages.elapsed = state["elapsed"]
        if self.noise:
            self.noise._ranges = state["ranges"]
        log.info("Resuming from update %d", state["update"])
        return state["update"]
