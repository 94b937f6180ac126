"""`hfquant benchmark` for GGUF files."""

from pathlib import Path

from hfquant.errors import InputError
from hfquant.exports.gguf.describe import describe
from hfquant.hub.model_files import ModelFiles
from hfquant.pipeline.gguf import llama_cpp
from hfquant.pipeline.gguf.build import usage
from hfquant.pipeline.gguf.measure import GgufBench, probe_for
from hfquant.pipeline.source_model import SourceModel
from hfquant.report.results import Report


def remeasure_files(report: Report, result: ModelFiles, source: SourceModel, scratch: Path) -> None:
    """Replaces the report's sizes and measurements by those of the files as they are now, in llama.cpp."""
    if any("--gguf-base" in part.command for part in report.parts):
        raise InputError(
            "These files were made with --gguf-base, which only `convert` takes. Convert again to measure."
        )
    layout = describe(source.float_weights, source.client, source.files.name)
    probe = probe_for(source, layout)
    if not llama_cpp.is_installed(probe.program):
        raise InputError(f"GGUF files are benchmarked in llama.cpp. Install it, so that {probe.program} is on PATH.")
    for variant in report.variants:
        if variant.file not in result.listing:
            raise InputError(f"{result.name} lacks {variant.file}. Restore that, or convert the model again.")
        variant.bytes = result.fetch([variant.file])[0].stat().st_size
    GgufBench(source, layout, probe, scratch).measure(report, result.folder, None)
    report.usage = usage(report, layout, probe)
