"""Writes a GGUF file for each of a recipe's types, straight from the float weights."""

from collections import deque
from functools import cached_property
from pathlib import Path

from hfquant.errors import InputError
from hfquant.hub.licences import copy_licences
from hfquant.methods.calibration.needs import Work, choose_effort
from hfquant.methods.calibration.stand_in import MOST_BITS
from hfquant.report.results import RECIPE_FILE, Packaging, Report, Variant
from hfquant.targets.base import Ladder, Target
from hfquant.targets.gguf.activations import round_inputs
from hfquant.targets.gguf.file.base_file import layout_from_base
from hfquant.targets.gguf.file.client_settings import generates, is_reranker, with_client_settings
from hfquant.targets.gguf.file.contents import Contents
from hfquant.targets.gguf.file.describe import describe
from hfquant.targets.gguf.file.projector import with_projector
from hfquant.targets.gguf.file.shards import shard_names
from hfquant.targets.gguf.ladder import TypeLadder
from hfquant.targets.gguf.ollama import write_ollama_files
from hfquant.targets.gguf.plan import FilePlan, plan_mix
from hfquant.targets.gguf.recipe import GgufRecipe
from hfquant.targets.gguf.runtime.measure import LlamaCpp, lead_with_recommended
from hfquant.targets.gguf.runtime.speed import BASELINE
from hfquant.targets.gguf.write import Encoder, rounded_weights, write_file
from hfquant.workbench.lineage import convert_command

PACKAGING = Packaging(
    summary="It is in llama.cpp's own types, so llama.cpp, Ollama and LM Studio run it without hfquant.",
    library="gguf",
    tags=["llama.cpp", "hfquant"],
    dropped_tags=["transformers", "safetensors", "pytorch", "text-embeddings-inference", "sentence-transformers"],
)


class GgufFiles(Target[GgufRecipe]):
    subject = "A GGUF file of this model"
    round_inputs = staticmethod(round_inputs)
    chosen: tuple[Encoder, FilePlan] | None = None  # in a trial of a search

    def trial(self, encoder: Encoder, plan: FilePlan) -> "GgufFiles":
        trial = self.with_recipe(self.recipe)
        trial.chosen = encoder, plan
        return trial

    @property
    def rescales(self) -> bool:
        return self.recipe.rescale_weights and self.recipe.types != [BASELINE]

    @cached_property
    def outline(self) -> Contents:
        """The contents, before the download. A base file is compared with the weights, so that fetches them."""
        if self.recipe.gguf_base is None:
            self._outlined = self.source.outline()
            return describe(self._outlined, self.source.client, self.source.files.name)
        base = Path(self.recipe.gguf_base).expanduser()
        if not base.is_file():
            raise InputError(f"--gguf-base {base} is not a file. Give the path of a float GGUF of the same model.")
        self._outlined = self.source.float_weights
        model, client = self.source.skeleton, self.source.client
        if is_reranker(model, client):
            raise InputError("A reranker is written without --gguf-base, whose converter may leave out its head.")
        layout = with_client_settings(layout_from_base(base, self._outlined), model, client)
        return with_projector(layout, self._outlined, client, self.source.files.name)

    @cached_property
    def layout(self) -> Contents:
        """The contents, from the weights themselves. Unlike their headers, they tell whether a head is really tied."""
        outline, weights = self.outline, self.source.float_weights
        is_same = weights.groups == self._outlined.groups and weights.tensors.keys() == self._outlined.tensors.keys()
        return outline if is_same else describe(weights, self.source.client, self.source.files.name)

    def _plans(self, layout: Contents) -> list[FilePlan]:
        if self.chosen:
            return [self.chosen[1]]
        return [plan_mix(layout, name) for name in ([BASELINE] if self.recipe.searches else self.recipe.types)]

    def check(self) -> int:
        baseline = 0 if BASELINE in self.recipe.types else plan_mix(self.outline, BASELINE).nbytes  # to time against
        return baseline if self.recipe.searches else baseline + sum(plan.nbytes for plan in self._plans(self.outline))

    @property
    def uses_calibration(self) -> bool:
        return any(plan.needs_data for plan in self._plans(self.outline))

    def work(self) -> Work | None:
        if not (plans := [plan for plan in self._plans(self.outline) if plan.uses_gptq]):
            return None
        weights, bits = rounded_weights(self._outlined, self.outline), min(plan.layer_bits for plan in plans)
        effort = choose_effort(self.recipe.effort, weights, bits, self.recipe.calibration_tokens)
        return Work(weights, effort, stands_in=max(plan.bits for plan in plans) <= MOST_BITS)

    def preview(self, report: Report) -> None:
        self._describe(report, self._plans(self.outline))

    def write(self, report: Report, folder: Path) -> None:
        source, recipe, plans = self.source, self.recipe, self._plans(self.layout)
        encoder = self.chosen[0] if self.chosen else Encoder(self, folder.parent)
        plans = plans if self.chosen else list(map(encoder.with_fitting_head, plans))
        self._describe(report, plans)
        for plan, variant in zip(plans, report.variants, strict=True):
            variant.layers = encoder.write(plan, folder / recipe.file_name(source.files.name, plan.label))
        if projector := plans[0].projector:
            write_file(projector, folder / self._projector_file, source.float_weights)
        report.calibration = source.calibrated_on if any(plan.needs_data for plan in plans) else None
        report.caveats += self.layout.caveats
        report.command = convert_command(source, self.options(recipe.effort))
        if is_reranker(source.skeleton, source.client):
            report.metadata["pipeline_tag"] = "text-ranking"
        else:
            write_ollama_files(report, folder, self.layout, source.client)
            if (
                not generates(source.skeleton, source.client)
                and report.metadata.get("pipeline_tag") != "sentence-similarity"
            ):
                report.metadata["pipeline_tag"] = "feature-extraction"
        report.usage = self.runtime(folder.parent).usage(report)
        copy_licences(source.files, folder)

    def help(self, scratch: Path) -> None:
        encoder = Encoder(self, scratch)
        for plan in map(encoder.with_fitting_head, self._plans(self.layout)):
            deque(encoder.rounded(plan) if plan.uses_gptq else (), maxlen=0)

    @property
    def _projector_file(self) -> str:
        return f"mmproj-{self.recipe.file_name(self.source.files.name, 'F16')}"

    def _describe(self, report: Report, plans: list[FilePlan]) -> None:
        report.packaging, report.variants = PACKAGING, []
        for plan in plans:
            first, *others = shard_names(self.recipe.file_name(self.source.files.name, plan.label), len(plan.shards))
            variant = Variant(
                name=plan.name,
                label=plan.label,
                file=first,
                other_files=[*others, *([self._projector_file] if plan.projector else [])],
                bytes=plan.nbytes,
                layers=plan.layers(),
                expect=self.recipe.default_expectations(plan.name),
            )
            report.variants.append(variant)
        lead_with_recommended(report)

    def runtime(self, scratch: Path) -> LlamaCpp:
        return LlamaCpp(self.source, scratch, lambda: self.layout)

    def ladder(self, scratch: Path) -> Ladder:
        return TypeLadder(Encoder(self, scratch))

    def options(self, effort: str | None) -> list[str]:
        recipe = self.recipe
        needs_file = recipe.calibration_tokens or recipe.rescale_weights
        options = ["--to", "gguf", "--recipe", RECIPE_FILE if needs_file else ",".join(recipe.types)]
        options += [word for goal in recipe.require for word in ("--require", goal)] if recipe.searches else []
        options += ["--effort", effort] if effort else []
        options += [] if recipe.sampled_text else ["--no-sampled-text"]
        return options + (["--gguf-base", Path(recipe.gguf_base).name] if recipe.gguf_base else [])


TARGET = GgufFiles
