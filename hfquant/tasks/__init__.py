"""What differs between kinds of model: how to feed one, how to compare it with its source, and what to time.

A `Task` holds that for one kind (an embedding model, a classifier, a language model). Calibration, fine-tuning and
benchmarks all reach a model through its task, so they need no code for each architecture.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from hfquant.source.client import Client
from hfquant.tasks.base import Batch, Task
from hfquant.tasks.inputs.modalities import Inputs, inputs_for
from hfquant.tasks.inputs.sentence_text import SentenceText
from hfquant.tasks.labelling.answering import QuestionAnswering
from hfquant.tasks.labelling.classification import Classification, Transcription
from hfquant.tasks.labelling.tagging import Tagging
from hfquant.tasks.language.causal import CausalLanguage
from hfquant.tasks.language.masked import MaskedLanguage
from hfquant.tasks.language.seq2seq import SequenceToSequence
from hfquant.tasks.multimodal.image_text import ImageText
from hfquant.tasks.multimodal.vision_language import VisionLanguage
from hfquant.tasks.retrieval.embedding import Embedding, TokenEmbedding, missing_step
from hfquant.tasks.retrieval.reranking import ModularReranking, Reranking

__all__ = ["Batch", "Task", "task_for", "task_of"]

TASKS: tuple[type[Task], ...] = (  # tried in this order; the plain Task fits anything
    MaskedLanguage,
    ImageText,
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
    """Returns the task for `model`. `location` is the folder or Hub id that holds its tokenizer or processor.

    `hub_arguments`, such as `token`, `revision` and `subfolder`, go to every load of a tokenizer or a processor.
    """
    return task_of(model, Client(location, trust_remote_code, hub_arguments) if location else None)


def task_of(model: nn.Module, client: Client | None) -> Task:
    """Returns the task for `model`, when its users load it through `client`."""
    modules = [kind for kind, _ in client.modules] if client else []
    chosen = next(task for task in TASKS if task.fits(model, modules)) if hasattr(model, "main_input_name") else Task
    if client is None or chosen in (Task, ImageText):
        return chosen(model, inputs_for(model, client))
    sentence = client.sentence
    if sentence and model.main_input_name == "input_ids" and (chosen is Embedding or sentence.is_reranker):
        inputs: Inputs = SentenceText(model, client)
        if sentence.is_reranker and sentence.head:
            return ModularReranking(model, inputs)
    else:
        inputs = inputs_for(model, client)
    if chosen is not Embedding:
        return chosen(model, inputs)
    if step := client.unread_step or (sentence and missing_step(sentence, inputs.modality)):
        return TokenEmbedding(model, inputs, step)
    return Embedding(model, inputs, sentence)
