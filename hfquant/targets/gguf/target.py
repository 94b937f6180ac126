"""Writes a GGUF file for each of a recipe's types, straight from the float weights."""

from functools import cached_property
from pathlib import Path

from hfquant.errors import InputError
from hfquant.hub.licences import copy_licences
from hfquant.report.results import RECIPE_FILE, Layer, Packaging, Report, Variant
from hfquant.targets.base import Ladder, Target
from hfquant.targets.gguf.file.base_file import layout_from_base
from hfquant.targets.gguf.file.client_settings import is_embedder, with_client_settings
from hfquant.targets.gguf.file.contents import Contents
from hfquant.targets.gguf.file.describe import describe
from hfquant.targets.gguf.ladder import TypeLadder
from hfquant.targets.gguf.plan import FilePlan, plan_mix
from hfquant.targets.gguf.recipe import GgufRecipe
from hfquant.targets.gguf.runtime.measure import LlamaCpp, lead_with_recommended
from hfquant.targets.gguf.runtime.speed import BASELINE
from hfquant.targets.gguf.write import Encoder, write_files
from hfquant.workbench.lineage import convert_command

PACKAGING = Packaging(
    summary="It is in llama.cpp's own types, so llama.cpp, Ollama and LM Studio run it without hfquant.",
    library="gguf",
    tags=["llama.cpp", "hfquant"],
    dropped_tags=["transformers", "safetensors", "pytorch", "text-embeddings-inference", "sentence-transformers"],
)


class GgufFiles(Target[GgufRecipe]):
    subject = "A GGUF file of this model"

    @cached_property
    def _outline(self) -> Contents:
        """The contents, before the download. A base file is compared with the weights, so that fetches them."""
        if self.recipe.gguf_base is None:
            self._outlined = self.source.outline()
            return describe(self._outlined, self.source.client, self.source.files.name)
        base = Path(self.recipe.gguf_base).expanduser()
        if not base.is_file():
            raise InputError(f"--gguf-base {base} is not a file. Give the path of a float GGUF of the same model.")
        self._outlined = self.source.float_weights
        return with_client_settings(layout_from_base(base, self._outlined), self.source.skeleton, self.source.client)

    @cached_property
    def layout(self) -> Contents:
        """The contents, from the weights themselves. Unlike their headers, they tell whether a head is really tied."""
        outline, weights = self._outline, self.source.float_weights
        is_same = weights.groups == self._outlined.groups and weights.tensors.keys() == self._outlined.tensors.keys()
        return outline if is_same else describe(weights, self.source.client, self.source.files.name)

    def _plans(self, layout: Contents) -> list[FilePlan]:
        return [plan_mix(layout, name) for name in ([BASELINE] if self.recipe.searches else self.recipe.types)]

    def check(self) -> int:
        baseline = 0 if BASELINE in self.recipe.types else plan_mix(self._outline, BASELINE).nbytes  # to time against
        return baseline if self.recipe.searches else baseline + sum(plan.nbytes for plan in self._plans(self._outline))

    @property
    def uses_calibration(self) -> bool:
        return any(plan.needs_data for plan in self._plans(self._outline))

    def preview(self, report: Report) -> None:
        self._describe(report, [(plan, plan.nbytes, plan.layers()) for plan in self._plans(self._outline)])

    def write(self, report: Report, folder: Path) -> None:
        source, recipe = self.source, self.recipe
        written = self._write_files(folder)
        self._describe(report, [(plan, path.stat().st_size, layers) for path, (plan, layers) in written.items()])
        report.calibration = source.calibrated_on if any(plan.needs_data for plan, _ in written.values()) else None
        report.caveats += [*self.layout.caveats, *recipe.caveats]
        report.command = convert_command(source, self.options(recipe.effort))
        if is_embedder(source.skeleton, source.client) and report.metadata.get("pipeline_tag") != "sentence-similarity":
            report.metadata["pipeline_tag"] = "feature-extraction"
        report.usage = self.runtime(folder.parent).usage(report)
        copy_licences(source.files, folder)

    def _write_files(self, folder: Path) -> dict[Path, tuple[FilePlan, list[Layer]]]:
        places = {self._path(folder, plan): plan for plan in self._plans(self.layout)}
        layers = write_files(self.source, self.recipe, places)
        return {path: (plan, layers[path]) for path, plan in places.items()}

    def _path(self, folder: Path, plan: FilePlan) -> Path:
        return folder / self.recipe.file_name(self.source.files.name, plan.label)

    def _describe(self, report: Report, files: list[tuple[FilePlan, int, list[Layer]]]) -> None:
        report.packaging = PACKAGING
        report.variants = [
            Variant(
                name=plan.name,
                label=plan.label,
                file=self._path(Path(), plan).name,
                bytes=size,
                layers=layers,
                expect=self.recipe.default_expectations(plan.name),
            )
            for plan, size, layers in files
        ]
        lead_with_recommended(report)

    def runtime(self, scratch: Path) -> LlamaCpp:
        return LlamaCpp(self.source, scratch, self._outline, lambda: self.layout)

    def ladder(self, scratch: Path) -> Ladder:
        def encoder() -> Encoder:
            return Encoder(self.source, self.recipe, self.layout, scratch)

        return TypeLadder(self._outline, encoder, lambda shared, plan: _Mixed(self, shared, plan))

    def options(self, effort: str | None) -> list[str]:
        recipe = self.recipe
        needs_file = recipe.calibration_tokens or recipe.rescale_weights
        options = ["--to", "gguf", "--recipe", RECIPE_FILE if needs_file else ",".join(recipe.types)]
        options += [word for goal in recipe.require for word in ("--require", goal)] if recipe.searches else []
        options += ["--effort", effort] if effort else []
        options += [] if recipe.sampled_text else ["--no-sampled-text"]
        return options + (["--gguf-base", Path(recipe.gguf_base).name] if recipe.gguf_base else [])


class _Mixed(GgufFiles):
    """One trial of a search. All trials share an encoder, and so its calibration and its output Hessians."""

    def __init__(self, asked: GgufFiles, encoder: Encoder, plan: FilePlan) -> None:
        vars(self).update(vars(asked))
        self.encoder, self.plan = encoder, plan

    def _write_files(self, folder: Path) -> dict[Path, tuple[FilePlan, list[Layer]]]:
        path = self._path(folder, self.plan)
        return {path: (self.plan, self.encoder.write(self.plan, path))}


TARGET = GgufFiles
