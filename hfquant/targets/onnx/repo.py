"""Fills a folder with a checked graph and the files that its clients read, and describes it in a report."""

import shutil
from collections.abc import Callable
from math import prod
from pathlib import Path

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hfquant.checkpoint.writer import write_json
from hfquant.common.progress import log
from hfquant.errors import InputError
from hfquant.formats import Matrix
from hfquant.hub.companions import copy_companions
from hfquant.loader.float_weights import FloatWeights
from hfquant.report.results import FloatLayer, Packaging, Report
from hfquant.targets.native.writer import portable
from hfquant.targets.onnx import GRAPH, GRAPH_COPY, GRAPH_DATA, usage
from hfquant.targets.onnx.check import check_graph, run_probes
from hfquant.targets.onnx.graph.write import Choice, write_onnx
from hfquant.targets.onnx.plan import source_bytes
from hfquant.targets.onnx.processor_files import CORE, complete_image_processor, token_limit, write_tokenizer
from hfquant.tasks import Batch
from hfquant.tasks.inputs.modalities import Text
from hfquant.tasks.inputs.sentence_text import SentenceText
from hfquant.tasks.retrieval.embedding import Embedding
from hfquant.workbench.source_model import SourceModel

BYTES_PER_WEIGHT = 6  # in memory: the float32 model, and the graph that is made from it
SHOWN_OUTPUTS = ("sentence_embedding", "pooler_output")  # the snippets print these, or else the graph's first


def require_memory(source: SourceModel) -> None:
    if not source.fits_in_memory(BYTES_PER_WEIGHT):
        raise InputError(f"{source.files.name} must be loaded whole, in float32, to export it. It does not fit here.")


def write_repo(
    source: SourceModel,
    load: Callable[[], nn.Module],
    choices: dict[str, Choice],
    calibration: list[Batch],
    report: Report,
    folder: Path,
) -> None:
    """`source` is the part to export, and `load` gives its float model. What is written is added to `report`."""
    model, task, path = load(), source.task, folder / GRAPH
    rounded = {name: _decoded(model, name, choice) for name, choice in choices.items() if isinstance(choice, Matrix)}
    probes = run_probes(model, task, rounded, calibration)
    del rounded
    report.layers = write_onnx(model, task, choices, calibration, path)
    architecture = type(model).__name__
    del model
    if not report.layers:
        raise InputError(f"No weight of {architecture} is used in a way that hfquant can quantize in ONNX.")
    log.info("Checking the graph against float, on %d shapes", len(probes))
    check_graph(path, task, probes)

    copy_companions(source.files, folder, source.trust_remote_code)
    write_json(folder / "config.json", portable(source.raw_config) | {"dtype": "float32"})
    if isinstance(task.inputs, Text):
        write_tokenizer(folder, task.inputs, token_limit(source.skeleton, task.inputs))
    else:
        complete_image_processor(folder, task.inputs)
    report.caveats += _caveats(source, folder)
    outputs = list(probes[0].expected)
    shown = next((name for name in SHOWN_OUTPUTS if name in outputs), outputs[0])
    report.install = usage.install_line(task)
    report.usage = usage.python_snippet(task, shown, source.trust_remote_code)
    if not (folder / GRAPH_DATA).exists():  # WebAssembly cannot hold a model that needs external data
        shutil.copyfile(path, folder / GRAPH_COPY)
        has_tokenizer = (folder / CORE).is_file() or not isinstance(task.inputs, Text)
        report.javascript = usage.javascript_snippet(task, shown, architecture) if has_tokenizer else ""

    weights, quantized = source.float_weights, {layer.name for layer in report.layers}
    reason = "the graph does not use it in a product or a lookup that can be quantized"
    report.float_layers += float_layers(weights, {name: reason for name in choices if name not in quantized})
    report.packaging = _packaging(has_javascript=bool(report.javascript))
    report.source_bytes = source_bytes(source, weights)
    report.count_weight_bytes(folder)
    if isinstance(task, Embedding) and report.metadata.get("pipeline_tag") == "fill-mask":
        report.metadata["pipeline_tag"] = str(task.pipeline_tag)


def _packaging(has_javascript: bool) -> Packaging:
    summary = "It is a graph for ONNX Runtime, which needs no hfquant and no custom operator."
    if has_javascript:
        summary += f" `{GRAPH}` and `{GRAPH_COPY}` are the same file, under the names that different clients look for."
    return Packaging(
        summary=summary,
        library="onnx",
        tags=[*(["transformers.js"] if has_javascript else []), "hfquant"],
        dropped_tags=["transformers", "safetensors", "pytorch", "text-embeddings-inference"],
        weight_files=[GRAPH, GRAPH_DATA],
        copies=[GRAPH_COPY],
    )


def _caveats(source: SourceModel, folder: Path) -> list[str]:
    inputs, found = source.task.inputs, []
    if isinstance(inputs, Text) and not (folder / CORE).is_file():
        found.append("Its tokenizer has no tokenizer.json form, so transformers.js and fastembed cannot load it.")
    return found + (inputs.sentence.client_duties() if isinstance(inputs, SentenceText) else [])


def float_layers(weights: FloatWeights, reasons: dict[str, str]) -> list[FloatLayer]:
    """The graph holds them in float32, whatever the source does."""
    sizes = {name: 4 * prod(weights.tensors[name].shape) for name in reasons}
    return [FloatLayer(name=name, bytes=sizes[name], reason=reason) for name, reason in reasons.items()]


def _decoded(model: nn.Module, name: str, matrix: Matrix) -> Tensor:
    weight = matrix.decode().float()
    return weight.T if isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D) else weight
