"""A model with its calibration batches, and how a layer's input becomes the rows that its weight matrix multiplies."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor, nn

from hfquant.common.ranks import Ranks
from hfquant.data.samples import digest
from hfquant.layers.convolution import patches
from hfquant.layers.find import Use
from hfquant.tasks import Batch, Task
from hfquant.tasks.outputs import Outputs

PATCHES_PER_BATCH = 4096  # neighbouring patches of an image are highly correlated, so a subsample is enough


@dataclass(frozen=True)
class Calibration:
    """A float model, and the batches to run through it. The task knows how to call the model."""

    model: nn.Module
    task: Task
    batches: list[Batch]
    ranks: Ranks = Ranks()  # that share the work. Each of them has all the batches
    saved_in: Callable[[], Path | None] = lambda: None  # a folder that is named for the model and the batches, if any

    @property
    def own_batches(self) -> list[Batch]:
        return self.ranks.share(self.batches)

    def alone(self) -> "Calibration":
        """Returns the same calibration for this process by itself, with no progress saved."""
        return Calibration(self.model, self.task, self.batches)

    def folder_for(self, settings: object) -> Path | None:
        """Returns where to save the progress of work that depends on this calibration and on `settings` alone."""
        root = self.saved_in()
        return root and root / digest((settings, self.ranks.count, data_digest(self)))[:32]

    def run(self, batch: Batch) -> Outputs:
        return self.task.outputs(self.model, batch)

    def halves(self) -> tuple["Calibration", "Calibration"]:
        """Returns two calibrations that take the batches of each modality in turn. A lone batch is in both."""
        by_arguments = defaultdict(list)
        for batch in self.batches:
            by_arguments[frozenset(batch.arguments)].append(batch)
        first = [batch for alike in by_arguments.values() for batch in alike[::2]]
        second = [batch for alike in by_arguments.values() for batch in alike[1::2] or alike]
        return replace(self, batches=first), replace(self, batches=second)

    def thinned(self, count: int) -> "Calibration":
        """Returns the same calibration with a seeded choice of at most `count` of its batches."""
        chosen = random.Random(0).sample(range(len(self.batches)), min(count, len(self.batches)))
        return replace(self, batches=[self.batches[i] for i in sorted(chosen)])


def data_digest(calibration: Calibration) -> str:
    """Hashes the batches as the model gets them, which covers whatever the tokenizer or the image processor did."""
    return digest([(b.positional, b.arguments, b.extras, [s.label for s in b.samples]) for b in calibration.batches])


def observable(use: Use) -> bool:
    """Whether a hook on the module sees what the weight multiplies: linear layers and ungrouped convolutions."""
    return use.parameter == "weight" and use.kind in ("linear", "conv") and getattr(use.module, "groups", 1) == 1


def without_padding(x: Tensor, batch: Batch) -> Tensor:
    """Flattens [..., width] to [tokens, width], leaving out padding if one of the batch's masks fits x's shape."""
    rows = x.reshape(-1, x.shape[-1])
    for mask in batch.masks:
        if x.shape[:-1] in (mask.shape, (mask.numel(),)) and not mask.all():
            return rows[mask.flatten().to(x.device)]
    return rows


def with_batch_axis(module: nn.Conv1d | nn.Conv2d, x: Tensor) -> Tensor:
    return x if x.ndim > len(module.kernel_size) + 1 else x[None]


def input_rows(module: nn.Module, x: Tensor, batch: Batch) -> Tensor:
    """Returns what the weight matrix multiplies, as [rows, columns]: tokens, or a subsample of im2col patches."""
    if not isinstance(module, nn.Conv1d | nn.Conv2d):
        return without_padding(x, batch)
    rows = patches(module, with_batch_axis(module, x)).flatten(0, -2)
    return rows[:: len(rows) // PATCHES_PER_BATCH | 1]  # odd, or it could hit the same few image columns in every line


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Puts the model in eval mode, and afterwards restores each module's own mode."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
