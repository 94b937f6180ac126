"""Extractive question answering, which finds the answer's span in a context."""

from pathlib import Path

import torch
from transformers import PreTrainedModel

from hfquant.tasks.base import Batch, Task, class_name
from hfquant.tasks.outputs import Outputs


class QuestionAnswering(Task):
    name = "question answering"
    figures = ("kl", "agreement", "batch_speedup", "single_speedup")

    @classmethod
    def fits(cls, model: PreTrainedModel, location: str | Path | None) -> bool:
        return class_name(model).endswith("ForQuestionAnswering") and model.main_input_name == "input_ids"

    def outputs(self, model: PreTrainedModel, batch: Batch) -> Outputs:
        """The start logits and the end logits, each a distribution over the positions that are not padding."""
        result = batch.run(model)
        logits = torch.stack([result.start_logits, result.end_logits]).float()
        if batch.masks:
            logits = logits.masked_fill(~batch.masks[0].to(logits.device), -1e4)
        return Outputs(logits=logits.flatten(0, 1))
