"""Runs a repo's graph in ONNX Runtime."""

from pathlib import Path

from hfquant.errors import CheckpointError
from hfquant.hub.model_files import ModelFiles
from hfquant.report.results import Report
from hfquant.targets.base import Runtime
from hfquant.targets.onnx import GRAPH, GRAPH_DATA
from hfquant.targets.onnx.plan import exported_part
from hfquant.targets.onnx.processor_files import token_limit, tokenizer_difference
from hfquant.targets.onnx.session import Session
from hfquant.tasks.inputs.modalities import Text
from hfquant.workbench.source_model import SourceModel


class OnnxRuntime(Runtime):
    def __init__(self, source: SourceModel, scratch: Path) -> None:
        super().__init__(exported_part(source), scratch)

    def measure(self, report: Report, result: ModelFiles, speed: bool) -> None:
        source, inputs = self.source, self.source.task.inputs
        if GRAPH not in result.listing:
            raise CheckpointError(f"{result.name} lacks {GRAPH}. Restore that, or convert the model again.")
        # The graph is fed the source's tokens, so its figures hold only if the repo's own tokenizer makes the same.
        if isinstance(inputs, Text) and (
            difference := tokenizer_difference(result.folder, inputs, token_limit(source.skeleton, inputs))
        ):
            raise CheckpointError(f"The tokenizer of {result.name} {difference}. Convert the model again.")
        path = result.fetch(name for name in (GRAPH, GRAPH_DATA) if name in result.listing)[0]
        try:
            session = Session(path, source.task)
        except Exception as error:  # ONNX Runtime's exceptions share no other base
            raise CheckpointError(f"ONNX Runtime cannot load {GRAPH}: {str(error)[:300]}") from None
        report.measurements = source.bench.measure(session, speed)

    def quality(self, report: Report, folder: Path, parts: bool) -> dict[str, float]:
        return self.source.bench.quality(Session(folder / GRAPH, self.source.task), parts)


RUNTIME = OnnxRuntime
