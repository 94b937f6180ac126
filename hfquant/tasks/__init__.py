"""For each kind of model: its inputs, its fidelity, its own metric and its timed work."""

from pathlib import Path
from typing import Any

from hfquant.tasks.base import Batch, Task
from hfquant.tasks.causal import CausalLanguage
from hfquant.tasks.classification import Classification, QuestionAnswering, Transcription
from hfquant.tasks.embedding import Embedding
from hfquant.tasks.inputs import inputs_for
from hfquant.tasks.masked import MaskedLanguage
from hfquant.tasks.seq2seq import SequenceToSequence

__all__ = ["Batch", "Task", "task_for"]

TASKS: tuple[type[Task], ...] = (  # the first that fits
    MaskedLanguage,
    Embedding,
    Transcription,
    Classification,
    QuestionAnswering,
    SequenceToSequence,
    CausalLanguage,
    Task,
)


def task_for(model: Any, location: str | Path | None, trust_remote_code: bool = False) -> Task:
    """`location` is the folder or Hub id that holds the model's tokenizer or processor."""
    chosen = next(task for task in TASKS if task.fits(model, location)) if hasattr(model, "main_input_name") else Task
    return chosen(model, inputs_for(model, location, trust_remote_code), location)
