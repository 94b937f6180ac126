"""What differs between kinds of model: how to feed one, how to compare it with its source, and what to time.

A `Task` holds that for one kind (an embedding model, a classifier, a language model). Calibration, fine-tuning and
benchmarks all reach a model through its task, so they need no code for each architecture.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from hfquant.tasks.answering import QuestionAnswering
from hfquant.tasks.base import Batch, Task
from hfquant.tasks.causal import CausalLanguage
from hfquant.tasks.classification import Classification, Transcription
from hfquant.tasks.embedding import Embedding, TokenEmbedding
from hfquant.tasks.image_text import ImageText
from hfquant.tasks.inputs import inputs_for
from hfquant.tasks.masked import MaskedLanguage
from hfquant.tasks.reranking import Reranking
from hfquant.tasks.sentence_files import fetch_sentence_files
from hfquant.tasks.seq2seq import SequenceToSequence
from hfquant.tasks.tagging import Tagging
from hfquant.tasks.vision_language import VisionLanguage

__all__ = ["Batch", "Task", "task_for"]

TASKS: tuple[type[Task], ...] = (  # tried in this order; the plain Task fits anything
    MaskedLanguage,
    ImageText,
    TokenEmbedding,
    Embedding,
    Transcription,
    Reranking,
    Tagging,
    Classification,
    QuestionAnswering,
    SequenceToSequence,
    VisionLanguage,
    CausalLanguage,
    Task,
)


def task_for(
    model: nn.Module,
    location: str | Path | None,
    trust_remote_code: bool = False,
    hub_arguments: Mapping[str, Any] | None = None,
) -> Task:
    """The task that fits `model`. `location` is the folder or Hub id that holds its tokenizer or processor.

    `hub_arguments`, such as `token`, `revision` and `subfolder`, go to every load of a tokenizer or a processor.
    """
    inputs = inputs_for(model, location, trust_remote_code, hub_arguments)
    if location and inputs.reads_text and not Path(location).is_dir():
        location = fetch_sentence_files(str(location), hub_arguments or {}) or location
    chosen = next(task for task in TASKS if task.fits(model, location)) if hasattr(model, "main_input_name") else Task
    return chosen(model, inputs, location)
