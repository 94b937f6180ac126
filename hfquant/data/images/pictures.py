"""An image with the words that go with it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from hfquant.data.samples import Sample, Samples


@dataclass(frozen=True)
class Picture(Sample):
    """An image with its captions or its prompt, and its class in `label`.

    The words are not in `second`, where two images that share a prompt would count as duplicates.
    """

    captions: tuple[str, ...] = ()
    prompt: str | None = None

    @property
    def has_label(self) -> bool:
        return bool(self.captions) or super().has_label


def pictures_in(samples: Samples) -> list[Picture]:
    return [sample for sample in samples.items if isinstance(sample, Picture)]


def is_image(sample: Sample) -> bool:
    return isinstance(sample, Picture) or holds_pixels(sample.value)


def has_images(samples: Samples) -> bool:
    return any(map(is_image, samples.items))


def holds_pixels(value: object) -> bool:
    """Whether `value` is a ready-made batch of images: a float tensor, or a mapping with `pixel_values`."""
    if isinstance(value, Mapping):
        return isinstance(value.get("pixel_values"), Tensor)
    return isinstance(value, Tensor) and value.is_floating_point()


def with_captions_together(samples: Samples) -> Samples:
    """Merges the samples of each image into one. COCO and Flickr give an image a row for each of its captions."""
    merged: dict[object, Sample] = {}
    for number, sample in enumerate(samples.items):
        if not isinstance(sample, Picture):
            merged[number] = sample
            continue
        key = sample.value if isinstance(sample.value, Path) else sample.digest()
        if isinstance(first := merged.setdefault((key, str(sample.label)), sample), Picture) and first is not sample:
            captions = tuple(dict.fromkeys((*first.captions, *sample.captions)))
            merged[key, str(sample.label)] = replace(first, captions=captions)
    return replace(samples, items=list(merged.values()))
