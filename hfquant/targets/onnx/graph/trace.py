"""Exports a float encoder to an ONNX graph with torch's exporter, for any batch and length."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir
import torch
from torch import Tensor, nn

from hfquant.data.samples import Sample
from hfquant.errors import InputError
from hfquant.targets.onnx.graph.attention import translate_attention
from hfquant.tasks import Batch, Task
from hfquant.tasks.inputs.sentence_text import SentenceText
from hfquant.tasks.labelling.answering import QuestionAnswering
from hfquant.tasks.labelling.classification import Classification
from hfquant.tasks.language.causal import CausalLanguage
from hfquant.tasks.retrieval.embedding import Embedding, TokenEmbedding
from hfquant.tasks.retrieval.reranking import ModularReranking

OPSET = 20  # the first with Gelu; ONNX Runtime has read it since 1.17
PREFIX = "model."  # of a weight's name in the graph
EXAMPLE_TEXTS = ("The ferry leaves at noon, and returns at six.", "It rains.", "So it goes on.")


def require_exportable(model: nn.Module, task: Task) -> None:
    """Raises for a model that is not an encoder of texts or of images. A skeleton is enough."""
    name, config = type(model).__name__, task.config
    if isinstance(task, CausalLanguage) or getattr(config, "is_encoder_decoder", False):
        advice = "Use --to gguf for llama.cpp and Ollama." if isinstance(task, CausalLanguage) else ""
        raise InputError(f"{name} generates, and hfquant writes ONNX only for encoders. {advice}".strip())
    is_known = isinstance(task, Embedding | Classification | QuestionAnswering)
    if not is_known or task.inputs.modality not in ("text", "image") or hasattr(config, "vision_config"):
        raise InputError(f"hfquant writes ONNX for encoders of texts or of images alone, and {name} is neither.")
    if task.inputs.modality == "text" and task.inputs.processor is None:
        raise InputError(f"{name} cannot be exported, because {task.inputs.missing}.")
    if cause := _beyond_a_graph(task):
        raise InputError(f"This model cannot be written as ONNX: {cause}.")


def _beyond_a_graph(task: Task) -> str | None:
    """What sentence-transformers does for this repo that the graph and its tokenizer's files cannot."""
    if isinstance(task, TokenEmbedding):
        return f"the graph would lack its {task.step}"
    if isinstance(task, ModularReranking):
        return "its score comes from sentence-transformers modules after the transformer, which the graph would lack"
    return task.inputs.sentence.beyond_other_runtimes() if isinstance(task.inputs, SentenceText) else None


class Exported(nn.Module):
    """The model, with positional inputs and only the outputs that clients read."""

    def __init__(self, model: nn.Module, task: Task, inputs: list[str]) -> None:
        super().__init__()
        self.model, self.task, self.inputs = model, task, inputs

    def forward(self, *tensors: Tensor) -> dict[str, Tensor]:
        arguments, task = dict(zip(self.inputs, tensors, strict=True)), self.task
        options = {"use_cache": False} if getattr(task.config, "use_cache", False) else {}
        if not isinstance(task, Embedding):
            result = self.model(**arguments, **options)
            return {name: result[name] for name in ("logits", "start_logits", "end_logits") if name in result}
        result = self.model.base_model(**arguments, **options)  # type: ignore[operator]
        outputs = {"last_hidden_state": result[0]}
        if task.inputs.modality == "image" and result.get("pooler_output") is not None:
            outputs["pooler_output"] = result["pooler_output"]
        elif task.sentence:
            mask = arguments.get("attention_mask", torch.ones_like(result[0][:, :, 0]))
            outputs["sentence_embedding"] = task.head(result[0], mask.bool())
        return outputs


def example_batch(task: Task) -> Batch:
    """Padded, and with no axis of 1, since the exporter would take either for granted."""
    if task.inputs.modality == "text":
        return task.batch(list(map(Sample, EXAMPLE_TEXTS)))
    return Batch({"pixel_values": task.inputs.stand_in(2)["pixel_values"]})  # type: ignore[index]


@torch.no_grad()
def trace(model: nn.Module, task: Task) -> ir.Model:
    """The graph as the exporter leaves it, with every weight under its own name."""
    example = example_batch(task).arguments
    exported, tensors = Exported(model, task, list(example)).eval(), tuple(example.values())
    free = {0: "batch_size", 1: "sequence_length"} if task.inputs.modality == "text" else {0: "batch_size"}
    try:
        with _quietly():
            program = torch.onnx.export(
                exported,
                tensors,
                input_names=list(example),
                output_names=list(exported(*tensors)),
                dynamic_shapes=(tuple(free for _ in tensors),),
                custom_translation_table={torch.ops.aten.scaled_dot_product_attention.default: translate_attention},
                opset_version=OPSET,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise InputError(f"torch cannot export {type(model).__name__} to ONNX: {cause}") from error
    assert program is not None
    return program.model


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of what it does not need, such as torchvision. The graph is checked by running it."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
