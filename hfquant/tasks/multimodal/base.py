"""What models of both images and text share: each modality is calibrated and measured, whichever the user gives."""

from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from hfquant.common.progress import log
from hfquant.data import Reader, built_in_text
from hfquant.data.images.drawings import drawn_images
from hfquant.data.images.multimodal import MultimodalReader
from hfquant.data.images.pictures import has_images, is_image, pictures_in
from hfquant.data.samples import Samples
from hfquant.errors import InputError
from hfquant.tasks.base import Batch, Task
from hfquant.tasks.inputs.modalities import Inputs

SYNTHETIC = (
    "The images that fidelity was measured on are synthetic: shapes, textures and writing that hfquant drew. "
    "Photos may fare worse. To measure on real ones, give --eval-data a folder of them."
)


class Multimodal(Task):
    """The base of tasks with text, read by `inputs`, and images, read by `images`.

    In the methods, `purpose` is `probe` for data to measure on, or `calibration`.
    """

    parts: tuple[str, ...] = ("text", "image")
    is_as_good_as_its_worst_part = True
    images: Inputs
    text_task: Task  # makes the batches of text
    reads_prompts: bool
    evaluated_images: int
    most_drawn: dict[str, int]  # the most synthetic images for each purpose

    def read(self, reader: Reader, data: object, splits: tuple[str, ...] = ("train",)) -> Samples:
        both = MultimodalReader(**vars(reader), reads_prompts=self.reads_prompts)
        samples = both.read(data, splits)
        if self.images.processor is None and pictures_in(samples):
            raise InputError(f"This model cannot read images, because {self.images.missing}.")
        return samples

    def draws_images(self, samples: Samples) -> bool:
        return self.images.processor is not None and not has_images(samples)

    def images_of(self, samples: Samples, purpose: str, count: int) -> Samples | None:
        """Returns up to `count` of the user's images, or else synthetic ones, or None if the model can read neither."""
        if self.draws_images(samples):
            return drawn_images(purpose, min(count, self.most_drawn[purpose]))
        return samples.where(is_image).at_most(count) or None

    def own_texts(self, samples: Samples) -> Samples:
        return samples.where(lambda sample: not is_image(sample))

    def texts_of(self, samples: Samples, purpose: str) -> Samples | None:
        """Returns the user's texts, or else the built-in ones, or None if the model can read neither."""
        return self.own_texts(samples) or (built_in_text(purpose) if self.inputs.reads_text else None)

    def images_within(self, tokens: int) -> int:
        """Returns how many images to calibrate on, for a recipe's `calibration_tokens`."""
        raise NotImplementedError

    def encode_images(self, images: Samples) -> Iterator[Batch]:
        raise NotImplementedError

    def image_batches(self, images: Samples, model: nn.Module) -> list[Batch]:
        return list(self.encode_images(images))

    def encode(self, samples: Samples) -> Iterator[Batch]:
        if has_images(samples) and (images := self.images_of(samples, "probe", len(samples))):
            yield from self.encode_images(images)
        if texts := self.own_texts(samples):
            yield from self.text_task.encode(texts)

    def batches(self, samples: Samples, model: nn.Module) -> list[Batch]:
        images, texts = self.images_of(samples, "probe", self.evaluated_images), self.texts_of(samples, "probe")
        of_images = self.image_batches(images, model) if images else []
        of_texts = self.text_task.batches(texts, model) if texts else []
        self.notes = self.image_notes(images) if images and of_images else (self._unmeasured(),)
        if SYNTHETIC in self.notes:
            log.warning("With no real images in the evaluation data, the vision layers are measured on synthetic ones.")
        return [*(replace(b, part="image") for b in of_images), *(replace(b, part="text") for b in of_texts)]

    def image_notes(self, images: Samples) -> tuple[str, ...]:
        return (SYNTHETIC,) if images.built_in else ()

    def _unmeasured(self) -> str:
        return f"The model was not measured on images, because {self.images.missing}."

    def probe_batches(self, samples: Samples) -> list[Batch]:
        return []

    def calibration_batches(self, samples: Samples, model: nn.Module, tokens: int) -> list[Batch]:
        images = self.images_of(samples, "calibration", self.images_within(tokens))
        texts = self.texts_of(samples, "calibration")
        of_images = self.image_batches(images, model) if images else []
        return [*of_images, *(self.text_task.calibration_batches(texts, model, tokens) if texts else [])]

    def describe(self, samples: Samples, batches: list[Batch]) -> str:
        found = []
        if count := sum(batch.size for batch in batches if batch.part == "image"):
            noun = f"image{'s' * (count > 1)}"
            found.append(
                f"{count:,} {noun} from {samples.name}" if has_images(samples) else f"{count} synthetic {noun}"
            )
        if texts := self.texts_of(samples, "probe"):
            found.append(self.text_task.describe(texts, [batch for batch in batches if batch.part == "text"]))
        return " and ".join(found)
