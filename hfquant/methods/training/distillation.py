"""Distillation, the last step at high effort: with the codes fixed, it trains a model to match the float one.

The scales, offsets and outliers are trained, and so are the float biases and norms. Codebooks and grids stay: they are
small integers, and rounding them again would undo more than training gains.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hfquant.checkpoint.reader import Stored
from hfquant.common.progress import log
from hfquant.common.ranks import Ranks
from hfquant.errors import HfquantError
from hfquant.formats import Parts
from hfquant.methods.base import Job
from hfquant.methods.calibration.batches import Calibration
from hfquant.methods.training.loop import Training
from hfquant.methods.training.settings import Finetune
from hfquant.methods.training.stages import Stages
from hfquant.tasks import Batch
from hfquant.tasks.base import TOKENS_PER_SAMPLE
from hfquant.tasks.outputs import divergence

HELD_OUT = 12  # one batch in this many decides whether the result is kept
TOKENS_PER_UPDATE, MOST_EPOCHS = 512, 6
# The corrections that are needed are in proportion to the weights' errors, which go as the root of the divergence.
RATE_PER_ERROR, HIGHEST_RATE = 6e-4, 1.5e-4


@dataclass(frozen=True)
class Distillation:
    """Splits calibration data in two: `teacher` has the batches to quantize and train on, and `held_out` judges."""

    teacher: Calibration
    held_out: list[Batch]

    @classmethod
    def of(cls, calibration: Calibration) -> "Distillation | None":
        """Holds out some of the calibration's batches, or returns None if there are too few to spare any."""
        if len(batches := calibration.batches) < HELD_OUT:
            return None
        kept = [batch for i, batch in enumerate(batches) if i % HELD_OUT != HELD_OUT // 2]
        return cls(replace(calibration, batches=kept), batches[HELD_OUT // 2 :: HELD_OUT])

    def run(
        self, student: nn.Module, encoded: list[tuple[Job, Parts]], plain: dict[str, Stored], tokens: int
    ) -> list[tuple[Job, Parts]] | None:
        """Trains for about `tokens` tokens, and returns the trained parts, or None if they are no better.

        `student` is a float32 copy of the model. Its biases and norms that `plain` names are trained in place.
        """
        unquantized = self._divergence(student.requires_grad_(False))
        vectors = {name: p for name, p in student.named_parameters() if name in plain and p.ndim == 1}
        stages = Stages(student, [job for job, _ in encoded], Finetune(updates=1), lambda: self.teacher, False)
        for job, parts in encoded:
            stages.adopt(job.weight.name, parts)
        before = self._divergence(student)
        # The copy differs from the teacher if the source lacks a head, say. Training would then chase that difference.
        if not 10 * abs(unquantized) < before:
            return None
        for parameter in vectors.values():
            parameter.requires_grad_(parameter.is_floating_point())
        try:
            self._train(student, tokens, min(RATE_PER_ERROR * before**0.5, HIGHEST_RATE))
        except (HfquantError, RuntimeError) as error:  # no backward pass, not enough memory, or a loss that overflows
            log.warning("The model is left as GPTQ made it, because distillation failed: %s", error)
            return None

        trained = stages.finish()  # from here on, the student is what the checkpoint would be
        for job, parts in trained:
            stages.adopt(job.weight.name, parts)
        for name, parameter in vectors.items():
            parameter.data = parameter.data.to(plain[name].dtype).to(parameter.dtype)
        after = self._divergence(student)
        outcome = "kept" if after < before else "discarded"
        log.info("Distillation took the held-out divergence from %.4g to %.4g, and is %s", before, after, outcome)
        return trained if after < before else None

    def _train(self, student: nn.Module, tokens: int, rate: float) -> None:
        batches = [_for_autograd(piece) for batch in self.teacher.batches for piece in pieces(batch)]
        epochs = min(tokens / sum(map(self._tokens, batches)), MOST_EPOCHS)
        settings = Finetune(updates=max(1, round(epochs * len(batches))), learning_rate=rate)
        Training(student, replace(self.teacher, batches=batches), settings, Ranks(0, 1), None).run()

    def _tokens(self, batch: Batch) -> int:
        if isinstance(ids := batch.arguments.get("input_ids"), Tensor):
            return ids.numel()
        return batch.size * TOKENS_PER_SAMPLE.get(self.teacher.task.inputs.modality, TOKENS_PER_SAMPLE["image"])

    @torch.no_grad()
    def _divergence(self, student: nn.Module) -> float:
        run, task = self.teacher.run, self.teacher.task
        losses = [float(divergence(run(batch), task.outputs(student, batch))) for batch in self.held_out]
        return sum(losses) / len(losses)


def _for_autograd(batch: Batch) -> Batch:
    """Clones the batch's inference-mode tensors, which a backward pass cannot use."""
    fields = {name: getattr(batch, name) for name in ("arguments", "positional", "extras")}
    return replace(batch, **tree_map_only(Tensor, lambda t: t.clone() if t.is_inference() else t, fields))


def pieces(batch: Batch) -> list[Batch]:
    """Cuts a batch of texts into batches of about `TOKENS_PER_UPDATE`, which bounds the backward pass's memory."""
    ids, tensors = batch.arguments.get("input_ids"), [*batch.arguments.values(), *batch.extras.values()]
    if (
        ids is None
        or batch.positional
        or not all(isinstance(t, Tensor) and t.shape[:1] == ids.shape[:1] for t in tensors)
    ):
        return [batch]
    count = min(len(ids), max(1, round(ids.numel() / TOKENS_PER_UPDATE)))
    return [
        replace(
            batch,
            arguments={name: tensor[first::count] for name, tensor in batch.arguments.items()},
            extras={name: tensor[first::count] for name, tensor in batch.extras.items()},
            samples=batch.samples[first::count],
        )
        for first in range(count)
    ]
