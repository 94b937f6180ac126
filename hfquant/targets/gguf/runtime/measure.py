"""Measures any number of GGUF files against one source."""

import math
from collections.abc import Callable
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cache, cached_property, partial
from pathlib import Path

import torch
import transformers
from torch import nn

from hfquant import __version__
from hfquant.common.progress import log
from hfquant.data import built_in_text
from hfquant.errors import HfquantError, InputError, some
from hfquant.hub.model_files import ModelFiles
from hfquant.recipes.figures import SPEEDS, metric_figures
from hfquant.report.chance import unfit_metrics
from hfquant.report.intervals import paired_intervals, paired_metrics
from hfquant.report.machine_load import BusyError
from hfquant.report.results import Measurements, Report, Speed, files_of
from hfquant.report.variants import recommend
from hfquant.targets.base import Runtime
from hfquant.targets.gguf.file.contents import Contents
from hfquant.targets.gguf.file.decode import decoded_weights
from hfquant.targets.gguf.file.describe import describe
from hfquant.targets.gguf.file.shards import shard_names
from hfquant.targets.gguf.plan import plan_mix
from hfquant.targets.gguf.runtime import llama_cpp
from hfquant.targets.gguf.runtime.embedding_probe import EmbeddingProbe
from hfquant.targets.gguf.runtime.fidelity import Probe, Quality
from hfquant.targets.gguf.runtime.language_probe import LanguageProbe
from hfquant.targets.gguf.runtime.reranking_probe import RerankingProbe
from hfquant.targets.gguf.runtime.server import serving
from hfquant.targets.gguf.runtime.speed import BASELINE, time_files
from hfquant.targets.gguf.runtime.usage import gguf_usage
from hfquant.targets.gguf.runtime.vision_probe import VisionProbe
from hfquant.targets.gguf.write import write_file
from hfquant.tasks.language.causal import CausalLanguage
from hfquant.tasks.multimodal.vision_language import VisionLanguage
from hfquant.tasks.retrieval.embedding import Embedding
from hfquant.tasks.retrieval.reranking import Reranking
from hfquant.workbench.source_model import SourceModel

DECODED = (
    "llama.cpp was not installed, so fidelity is that of each file's weights, decoded and run in transformers. "
    "It leaves out llama.cpp's tokenizer and its rounding of activations."
)
IN_BLAS = (
    "This build of llama.cpp multiplies long inputs in float, through BLAS. So fidelity leaves out the rounding of "
    "activations that other builds do, and that all do while generating."
)


def probe_for(source: SourceModel) -> Probe:
    task, name = source.task, source.files.name
    if isinstance(task, VisionLanguage):
        return VisionProbe(source, task)
    if isinstance(task, CausalLanguage):
        return LanguageProbe(source)
    if isinstance(task, Reranking) and task.reads_pairs:
        return RerankingProbe(source)
    if type(task) is not Embedding or task.inputs.modality != "text":
        raise InputError(
            f"hfquant writes GGUF for language models, text embedders and rerankers of pairs, and {name} is for "
            f"{'scoring one text' if isinstance(task, Reranking) else task.name}."
        )
    return EmbeddingProbe(source)


class LlamaCpp(Runtime):
    """Measures GGUF files in llama.cpp, or where that is not installed, decoded in transformers.

    A conversion gives the files' contents, through `exact`. Otherwise they are described anew.
    """

    def __init__(self, source: SourceModel, scratch: Path, exact: Callable[[], Contents] | None = None) -> None:
        super().__init__(source, scratch)
        self.exact = exact

    @cached_property
    def layout(self) -> Contents:
        source = self.source
        return self.exact() if self.exact else describe(source.float_weights, source.client, source.files.name)

    @cached_property
    def probe(self) -> Probe:
        return probe_for(self.source)

    @property
    def in_llama_cpp(self) -> bool:
        return llama_cpp.is_installed(self.probe.program)

    @property
    def figures(self) -> tuple[str, ...]:
        return self.probe.figures

    def check(self, required: set[str], measures: bool) -> None:
        if (speeds := sorted(required & set(SPEEDS))) and (reason := self.cannot_time()):
            raise InputError(f"{some(speeds)} cannot be measured, because {reason}.")
        if measures:
            self.probe.describe()

    def usage(self, report: Report) -> str:
        """The card's commands, for the file that it recommends."""
        return gguf_usage(recommend(report).variant, self.layout, generates=isinstance(self.probe, LanguageProbe))

    def _require_measurable(self, report: Report, result: ModelFiles) -> None:
        """Raises unless the files of an earlier conversion can be measured here."""
        if "--gguf-base" in report.command:
            raise InputError(
                "These files were made with --gguf-base, which only `convert` takes. Convert again to measure."
            )
        if not self.in_llama_cpp:
            raise InputError(
                f"GGUF files are benchmarked in llama.cpp. Install it, so that {self.probe.program} is on PATH."
            )
        if absent := [name for name in files_of(report.variants) if name not in result.listing]:
            raise InputError(f"{result.name} lacks {some(absent)}. Restore that, or convert the model again.")

    def measure(self, report: Report, result: ModelFiles, speed: bool) -> None:
        if self.exact is None:
            self._require_measurable(report, result)
        files = {variant.name: result.fetch(variant.files) for variant in report.variants}
        paths = {name: own[0] for name, own in files.items()}
        qualities = {name: self._quality(own, parts=True) for name, own in files.items()}
        with torch.no_grad():
            before = self.probe.source_scores()
        no_speed = self.cannot_time() if speed else "of --no-benchmark"
        try:
            speeds, busy = {} if no_speed else self._speeds(paths), ""
        except BusyError as error:
            speeds, busy = {}, str(error)
            log.warning("Speed was not measured, because %s.", busy)

        versions = {"hfquant": __version__, "torch": torch.__version__, "transformers": transformers.__version__}
        versions |= {"llama.cpp": llama_cpp.version(self.probe.program)} if self.in_llama_cpp else {}
        notes = self.probe.notes() + ([] if self.in_llama_cpp else [DECODED])
        notes += [IN_BLAS] if self.in_llama_cpp and llama_cpp.uses_blas(self.probe.program) else []
        notes += self._tokenizer_notes(paths[report.variants[0].name])
        notes += self.source.bench.data_notes()
        notes += [f"Speed was not measured, because {no_speed}."] if no_speed else []
        unfit = unfit_metrics(before, self.source.task.config)
        for variant in report.variants:
            found, variant.bytes = qualities[variant.name], sum(path.stat().st_size for path in files[variant.name])
            variant.measurements = Measurements(
                versions=versions,
                data=self.probe.describe(),
                runtime="llama.cpp" if self.in_llama_cpp else None,
                fidelity=found.fidelity,
                parts=found.parts,
                metrics=paired_metrics(before, found.scores),
                intervals=paired_intervals(before, found.scores),
                speeds=[speeds[paths[variant.name]]] if speeds else [],
                notes=notes,
            )
            variant.measurements.distrust(unfit)
            if busy:
                variant.measurements.give_no_speed(busy)
        lead_with_recommended(report)
        report.usage = self.usage(report)

    @torch.no_grad()
    def quality(self, report: Report, folder: Path, parts: bool) -> dict[str, float]:
        found = self._quality([folder / name for name in report.variants[0].files], parts)
        return found.fidelity | found.parts | metric_figures(paired_metrics(self.probe.source_scores(), found.scores))

    @torch.no_grad()
    def _quality(self, files: list[Path], parts: bool) -> Quality:
        """`files` are one variant's, of which an mmproj file is the last."""
        path, decoded = files[0], cache(partial(self._decoded, files))
        log.info("Measuring %s %s", path.name, "in llama.cpp" if self.in_llama_cpp else "decoded, in transformers")
        if self.in_llama_cpp:
            found = self.probe.in_llama_cpp(path, self.scratch, parts)
        else:
            found = self.probe.in_transformers(decoded(), parts)
        if parts and self.layout.projector:
            if llama_cpp.is_installed(llama_cpp.SERVER):
                with serving(path, ["--mmproj", files[-1].resolve(), "-c", 256]):  # raises if the two do not fit
                    pass
            found = replace(found, parts=found.parts | self.probe.on_images(decoded))
        figures = found.fidelity | found.parts
        if not all(math.isfinite(value) for name, value in figures.items() if name.endswith(("cosine", "kl"))):
            raise HfquantError(f"The outputs of {path.name} or of its source are not finite, so it is broken.")
        return replace(found, fidelity={name: value for name, value in found.fidelity.items() if math.isfinite(value)})

    def _tokenizer_notes(self, path: Path) -> list[str]:
        """A note for the card, if llama.cpp tokenizes the probe differently from the source.

        A language model is measured on token ids, so a wrong tokenizer, as from a base file, would not show.
        """
        if not (isinstance(self.probe, LanguageProbe) and llama_cpp.is_installed(llama_cpp.TOKENIZE)):
            return []
        text = " ".join(sample.value for sample in built_in_text("probe").items).strip()
        expected = self.source.task.inputs.processor(text, add_special_tokens=False, verbose=False).input_ids
        if (found := llama_cpp.token_ids(path, text, self.scratch)) == expected:
            return []
        same = SequenceMatcher(None, expected, found, autojunk=False).ratio()
        note = (
            f"llama.cpp tokenizes hfquant's probe text differently from the source: {1 - same:.1%} of the tokens "
            "differ. Fidelity was measured on the source's tokens, so it does not show that."
        )
        log.warning("%s", note)
        return [note]

    def _decoded(self, files: list[Path]) -> nn.Module:
        """The source's model with the files' weights."""
        source = self.source
        tensors = decoded_weights(files[0], self.layout, source.float_weights)
        if self.layout.projector:
            tensors = decoded_weights(files[-1], self.layout.projector, replace(source.float_weights, tensors=tensors))
        return source.with_decoded(tensors)

    def cannot_time(self) -> str | None:
        if not llama_cpp.is_installed(llama_cpp.BENCH):
            return f"{llama_cpp.BENCH} was not installed"
        if not self.source.fits_in_memory(2):
            return f"the {BASELINE} file that it is compared with does not fit in this machine's memory"
        return None

    def _speeds(self, paths: dict[str, Path]) -> dict[Path, Speed]:
        if (baseline := paths.get(BASELINE)) is None:
            write_file(plan := plan_mix(self.layout, BASELINE), self.scratch / "F16.gguf", self.source.float_weights)
            baseline = self.scratch / shard_names("F16.gguf", len(plan.shards))[0]
        return time_files(list(paths.values()), baseline, self.probe.limit, not isinstance(self.probe, LanguageProbe))


def lead_with_recommended(report: Report) -> None:
    """Gives the report as a whole the size and the measurements of the file that its card recommends."""
    variant = recommend(report).variant
    report.weight_bytes, report.measurements = variant.bytes, variant.measurements
