"""Runs an export in transformers, which unpacks it with the compressed-tensors package."""

from importlib.util import find_spec

from transformers import PreTrainedModel

from hfquant.errors import InputError, some
from hfquant.hub.model_files import ModelFiles
from hfquant.recipes.figures import SIZES
from hfquant.report.results import Report
from hfquant.targets.decoded.runtime import InTransformers


class Unpacked(InTransformers):
    def check(self, required: set[str], measures: bool) -> None:
        if (figures := required - set(SIZES)) and not find_spec("compressed_tensors"):
            raise InputError(f"Measuring {some(sorted(figures))} needs a package: `pip install compressed-tensors`.")

    def obstacle(self, report: Report) -> str | None:
        if not find_spec("compressed_tensors"):
            return "the compressed-tensors package, which loads this layout, was not installed"
        return super().obstacle(report)

    def load(self, result: ModelFiles) -> PreTrainedModel:
        model = super().load(result)
        # The package unpacks the weights in a hook on the root, which a task that calls one tower would skip.
        if (unpacking := getattr(model, "ct_decompress_hook", None)) is not None:
            model._forward_pre_hooks[unpacking.id](model, ())
        return model


RUNTIME = Unpacked
