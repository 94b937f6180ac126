"""Runs a checkpoint in transformers, on hfquant's own kernels and engine."""

from pathlib import Path

from hfquant.codec import EmbeddingCodec
from hfquant.common.devices import free_memory
from hfquant.report.inspection import read_manifest
from hfquant.report.results import Report
from hfquant.targets.decoded.runtime import InTransformers
from hfquant.workbench.source_model import HEADROOM


class InEngine(InTransformers):
    def obstacle(self, report: Report) -> str | None:
        fits = HEADROOM * report.weight_bytes <= free_memory()
        return None if fits else "the quantized model does not fit in the memory of the machine that converted it"

    def codec(self, folder: Path) -> EmbeddingCodec | None:
        ranges = read_manifest(folder).embedding_ranges
        return EmbeddingCodec(ranges) if ranges else None


RUNTIME = InEngine
