"""A vision-language model's GGUF files against their source: on text as any language model, and on images."""

from collections.abc import Callable
from functools import cached_property

from torch import nn

from hfquant.errors import InputError
from hfquant.targets.gguf.runtime.language_probe import LanguageProbe
from hfquant.tasks.base import Batch
from hfquant.tasks.multimodal.vision_language import VisionLanguage
from hfquant.tasks.outputs import Fidelity, Outputs
from hfquant.workbench.source_model import SourceModel

DECODED_ON_IMAGES = (
    "image_kl is that of each file's weights and the mmproj file's, decoded and run in transformers. It leaves out "
    "llama.cpp's own way of scaling an image, and its rounding of activations."
)


class VisionProbe(LanguageProbe):
    def __init__(self, source: SourceModel, task: VisionLanguage) -> None:
        super().__init__(source)
        if (texts := task.texts_of(self.samples, "probe")) is None:
            raise InputError(f"{source.files.name} cannot run in llama.cpp, because {task.inputs.missing}.")
        self.whole, self.task = task, task.text_task
        self.images, self.samples = task.images_of(self.samples, "probe", task.evaluated_images), texts

    @cached_property
    def _answers(self) -> list[tuple[Batch, Outputs]]:
        """Each image with its question and the source's answer, and the source's predictions of that answer."""
        reference = self.source.bench.reference
        batches = self.whole.image_batches(self.images, reference) if self.images else []
        return [(batch, self.whole.outputs(reference, batch)) for batch in batches]

    def notes(self) -> list[str]:
        if not (self.images and self._answers):
            return [*super().notes(), f"The model was not measured on images, because {self.whole.images.missing}."]
        return [*super().notes(), DECODED_ON_IMAGES, *self.whole.image_notes(self.images)]

    def on_images(self, decoded: Callable[[], nn.Module]) -> dict[str, float]:
        if not self._answers:
            return {}
        fidelity, model = Fidelity(), decoded()
        for batch, expected in self._answers:
            fidelity.add(expected, self.whole.outputs(model, batch))
        return {"image_kl": fidelity.figures()["kl"]}
