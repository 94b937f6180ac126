"""`hfquant benchmark` on an ONNX repo."""

from hfquant.errors import CheckpointError
from hfquant.hub.companions import companion_names
from hfquant.hub.model_files import ModelFiles
from hfquant.pipeline.onnx.plan import exported_part
from hfquant.pipeline.onnx.processor_files import token_limit, tokenizer_difference
from hfquant.pipeline.onnx.session import Session
from hfquant.pipeline.source_model import SourceModel
from hfquant.report.results import ONNX_DATA, ONNX_FILE, Measurements
from hfquant.tasks.inputs import Text


def measure_graph(repo: ModelFiles, source: SourceModel) -> Measurements:
    if ONNX_FILE not in repo.listing:
        raise CheckpointError(f"{repo.name} lacks {ONNX_FILE}. Restore that, or convert the model again.")
    path, source = repo.fetch(name for name in (ONNX_FILE, ONNX_DATA) if name in repo.listing)[0], exported_part(source)
    if isinstance(inputs := source.task.inputs, Text):  # the measurements run the source's tokenizer, and not this one
        repo.fetch(companion_names(repo, source.trust_remote_code))
        if difference := tokenizer_difference(repo.folder, inputs, token_limit(source.skeleton, inputs)):
            raise CheckpointError(f"The tokenizer of {repo.name} {difference}. Convert the model again.")
    try:
        session = Session(path, source.task)
    except Exception as error:  # ONNX Runtime's exceptions share no other base
        raise CheckpointError(f"ONNX Runtime cannot load {ONNX_FILE}: {str(error)[:300]}") from None
    return source.bench.measure(session)
