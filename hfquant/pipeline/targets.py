"""Picks what builds a recipe's result. A new target is a `Builder`, with a line here and one in `recipes.targets`."""

from pathlib import Path
from typing import Protocol

from hfquant.errors import optional_package
from hfquant.pipeline.auto.search import Search
from hfquant.pipeline.build import Build
from hfquant.pipeline.compressed_tensors import CompressedTensorsBuild
from hfquant.pipeline.source_model import SourceModel
from hfquant.recipes.gguf import GgufRecipe
from hfquant.recipes.load import AnyRecipe
from hfquant.report.results import Report


class Builder(Protocol):
    def check(self) -> int:
        """Raises any error that can be found before the weights are downloaded. Returns the disk space to allow."""

    def run(self, folder: Path) -> Report:
        """Fills the folder with the model, its card and its report. The folder's parent is scratch space."""


class Previewer(Builder, Protocol):
    def preview(self) -> Report:
        """What `run` would write, worked out without the weights."""


def builder(
    source: SourceModel,
    recipe: AnyRecipe,
    benchmark: bool = True,
    install: str | None = None,
    inputs: dict[str, str] | None = None,
) -> Builder:
    build = previewer(source, recipe, benchmark, install, inputs)
    return Search(build) if isinstance(build, Build) and recipe.search else build


def previewer(
    source: SourceModel,
    recipe: AnyRecipe,
    benchmark: bool = True,
    install: str | None = None,
    inputs: dict[str, str] | None = None,
) -> Previewer:
    if isinstance(recipe, GgufRecipe):
        optional_package("gguf", "gguf")
        from hfquant.pipeline.gguf.build import GgufBuild

        return GgufBuild(source, recipe, benchmark, inputs or {})
    build = Build(source, recipe, benchmark, install, inputs or {})
    if recipe.to == "onnx":
        from hfquant.pipeline.onnx.build import OnnxBuild

        return OnnxBuild.of(build)
    return CompressedTensorsBuild(build) if recipe.to == "compressed-tensors" else build
