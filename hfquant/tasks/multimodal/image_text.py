"""Models such as CLIP and SigLIP, whose two towers embed images and texts in one space."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from transformers import PreTrainedModel

from hfquant.common.progress import log
from hfquant.data import Reader, built_in_text
from hfquant.data.images.drawings import drawn_images
from hfquant.data.images.pictures import Picture, holds_pixels, pictures_in, with_captions_together
from hfquant.data.samples import Sample, Samples
from hfquant.tasks.base import EVALUATED, TOKENS_PER_SAMPLE, Batch, Task, Tower, Workload, class_name, is_ready
from hfquant.tasks.inputs.modalities import Images, Inputs, Text
from hfquant.tasks.metrics.basic import accuracy
from hfquant.tasks.metrics.scores import Score, ratio_of_sums, shuffled
from hfquant.tasks.multimodal.base import Multimodal
from hfquant.tasks.outputs import Outputs

CLASS_PROMPT = "This is a photo of {}."  # as in transformers' zero-shot-image-classification pipeline
RECALL_AT = 10
FEWEST_TO_RANK = 2 * RECALL_AT  # among fewer images, even a random ranking has the right one in its top ten
FEWEST_CAPTIONS = 64  # with fewer, the built-in text is added to them
EVALUATED_TEXTS = 256
TEXT_ARGUMENTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
CLASS_CODE = re.compile(r"[\W\d_]*|[a-zA-Z]\d{3,}")  # such as 7, or WordNet's n01440764


class ImageText(Multimodal):
    name = "image and text embedding"
    pipeline_tag = "zero-shot-image-classification"
    metrics = ("recall", "accuracy")
    labels_needed = "images with captions for recall, or a subfolder of images for each class for accuracy"
    reads_prompts = False
    evaluated_images = EVALUATED["image"]
    inputs: Text

    def __init__(self, model: PreTrainedModel, inputs: Inputs) -> None:
        super().__init__(model, inputs)
        self.most_drawn = {"probe": 32, "calibration": 64}
        self.images = Images(model, inputs.client)
        self.text_task = _Texts(model, inputs)
        if "siglip" in self.config.model_type:  # it pools the last position, and was trained with all of them filled
            self.inputs.padding = "max_length"
            self.inputs.max_tokens = self.config.get_text_config().max_position_embeddings

    @classmethod
    def fits(cls, model: PreTrainedModel, modules: list[str]) -> bool:
        has_towers = hasattr(model, "get_text_features") and hasattr(model, "get_image_features")
        is_bare = class_name(model).endswith("Model") and set(modules[1:]) <= {"Normalize"}
        return has_towers and is_bare and model.main_input_name == "input_ids"

    def read(self, reader: Reader, data: object, splits: tuple[str, ...] = ("train",)) -> Samples:
        return with_captions_together(super().read(reader, data, splits))

    def own_texts(self, samples: Samples) -> Samples:
        """Returns the user's texts, including the images' captions and the text half of ready-made batches."""
        items = list(super().own_texts(samples).items)
        for sample in samples.items:
            if isinstance(sample, Picture) and self.inputs.reads_text:
                items += map(Sample, sample.captions)
            elif isinstance(sample.value, Mapping) and holds_pixels(sample.value) and "input_ids" in sample.value:
                items.append(Sample({name: t for name, t in sample.value.items() if name in TEXT_ARGUMENTS}))
        return replace(samples, items=items)

    def texts_of(self, samples: Samples, purpose: str) -> Samples | None:
        texts = super().texts_of(samples, purpose)
        if texts and pictures_in(samples) and not texts.built_in and len(texts) < FEWEST_CAPTIONS:
            more = built_in_text(purpose)
            return Samples(f"{texts.name} and {more.name}", [*texts.items, *more.items])
        return texts

    def images_within(self, tokens: int) -> int:
        return max(1, tokens // TOKENS_PER_SAMPLE["image"])

    def encode_images(self, images: Samples) -> Iterator[Batch]:
        if not is_ready(images):
            yield from (Batch(self.images.encode(some), samples=some) for some in self.images.batched(images.items))
            return
        for sample in images.items:
            given = sample.value if isinstance(sample.value, Mapping) else {"pixel_values": sample.value}
            yield Batch({name: t for name, t in given.items() if name in self.accepts and name not in TEXT_ARGUMENTS})

    def run(self, model: PreTrainedModel, batch: Batch) -> Any:
        is_images = "pixel_values" in batch.arguments
        return batch.run(Tower(model, "get_image_features" if is_images else "get_text_features"))

    def outputs(self, model: PreTrainedModel, batch: Batch) -> Outputs:
        vectors = self.run(model, batch).float()
        return Outputs(vectors=vectors[:, 0] if vectors.ndim == 3 else vectors)  # FLAVA projects every token

    def _image_vectors(self, model: PreTrainedModel, images: Sequence[Sample]) -> Tensor:
        """Returns the images' embeddings as [images, width], of unit length."""
        return self._vectors(model, self.encode_images(Samples("", images)))

    def _text_vectors(self, model: PreTrainedModel, texts: Sequence[str]) -> Tensor:
        return self._vectors(model, map(self.text_task.batch, self.inputs.batched(list(map(Sample, texts)))))

    def _vectors(self, model: PreTrainedModel, batches: Iterator[Batch]) -> Tensor:
        return normalize(torch.cat([self.outputs(model, batch).vectors for batch in batches])).cpu()  # type: ignore[misc]

    def _scored(self, samples: Samples) -> list[Picture]:
        """Returns the labelled images that the task metrics are measured on."""
        labelled = [picture for picture in pictures_in(samples) if picture.has_label and self.inputs.reads_text]
        return pictures_in(Samples("", labelled).at_most(self.evaluated_images))

    def _problems(self, samples: Samples) -> dict[str, str | None]:
        scored = self._scored(samples)
        return {"recall": _recall_problem(scored), "accuracy": _accuracy_problem(scored, _classes(samples))}

    def measurable(self, samples: Samples) -> tuple[str, ...]:
        return tuple(name for name, problem in self._problems(samples).items() if not problem)

    def why_unmeasurable(self, samples: Samples) -> str:
        problems = filter(None, self._problems(samples).values())
        return " ".join(problems) if self._scored(samples) else super().why_unmeasurable(samples)

    def scores(self, model: PreTrainedModel, samples: Samples) -> dict[str, Score]:
        pictures, names, found = self._scored(samples), self.measurable(samples), {}
        images = self._image_vectors(model, pictures)
        captioned, classed = ([i for i, p in enumerate(pictures) if has(p)] for has in (_has_captions, _has_class))
        if "recall" in names:
            captions = [pictures[i].captions for i in captioned]
            texts = list(dict.fromkeys(caption for own in captions for caption in own))
            found["recall"] = _recall(self._text_vectors(model, texts) @ images[captioned].T, texts, captions)
        if "accuracy" in names:
            classes = _classes(samples)
            similarity = images[classed] @ self._text_vectors(model, list(map(CLASS_PROMPT.format, classes))).T
            expected = [classes.index(_class_of(pictures[i])) for i in classed]
            found["accuracy"] = accuracy(similarity.argmax(1).tolist(), expected, len(classes))
        if (captioned and "recall" not in names) or (classed and "accuracy" not in names):
            log.warning("Some of the labels are not used. %s", self.why_unmeasurable(samples))
        return found

    def examples(self, model: PreTrainedModel, samples: Samples) -> list[tuple[str, str]]:
        """Returns the caption that the model picks, out of eight, for each of a few synthetic drawings."""
        if self.images.processor is None or not self.inputs.reads_text:
            return []
        drawings = pictures_in(drawn_images("probe", 8))
        captions = [drawing.captions[0] for drawing in drawings]
        best, which = (self._image_vectors(model, drawings[:3]) @ self._text_vectors(model, captions).T).max(1)
        return [
            (f"Best of 8 captions for a drawing of {captions[i]}", f"{captions[which[i]]} ({best[i]:.3f})")
            for i in range(len(best))
        ]

    def workloads(self, samples: Samples | None) -> list[Workload]:
        """Times both towers together, on some images and as many texts."""
        texts = self.texts_of(samples, "probe") if samples else None
        if self.images.processor is None:
            return self.text_task.workloads(texts)
        found = []
        for name, count in {"batch": self.images.batch_size, "single": 1}.items():
            of_texts = self.text_task.timed_batch(None if texts and is_ready(texts) else texts, count)
            batches = [Batch(self.images.stand_in(count) or {}), *filter(None, [of_texts])]
            description = f"{count} images and {count} texts" if count > 1 else "1 image and 1 text"
            found.append(Workload(name, description, count, "pairs", partial(self._run_all, batches=batches)))
        return found

    def _run_all(self, model: PreTrainedModel, batches: list[Batch]) -> list[Any]:
        return [self.run(model, batch) for batch in batches]

    def usage(self) -> tuple[list[str], list[str]]:
        if self.images.processor is None or self.inputs.processor is None:
            return self.text_task.usage()
        is_sigmoid = self.inputs.padding == "max_length"
        padding = f'padding="max_length", max_length={self.inputs.limit}' if is_sigmoid else "padding=True"
        return ["import torch", "from PIL import Image", "from transformers import AutoProcessor"], [
            "processor = AutoProcessor.from_pretrained(model_id)",
            'image = Image.new("RGB", (640, 480), "red")  # or Image.open("photo.jpg")',
            'captions = ["a plain red square", "a photo of a cat", "a map of the world"]',
            f'inputs = processor(text=captions, images=image, {padding}, return_tensors="pt")',
            "with torch.no_grad():",
            f"    scores = model(**inputs).logits_per_image[0].{'sigmoid()' if is_sigmoid else 'softmax(0)'}",
            "print(dict(zip(captions, scores.tolist())))",
        ]


class _Texts(Task):
    """The text tower alone. It embeds the two texts of a pair separately."""

    def _apart(self, samples: Samples) -> Samples:
        if is_ready(samples):
            return samples
        texts = [Sample(text) for sample in samples.items for text in (sample.value, sample.second) if text]
        with_sentences = self.inputs.arrange(replace(samples, items=texts)) if samples.built_in else texts
        return replace(samples, items=with_sentences, built_in=False)

    def batches(self, samples: Samples, model: nn.Module) -> list[Batch]:
        return list(self.encode(self._apart(samples).at_most(EVALUATED_TEXTS)))

    def calibration_batches(self, samples: Samples, model: nn.Module, tokens: int) -> list[Batch]:
        return super().calibration_batches(self._apart(samples), model, tokens)

    def within(self, samples: Samples, tokens: int) -> Samples:
        """Counts every text at full length for SigLIP, which has no attention mask and reads its padding as input."""
        if isinstance(self.inputs, Text) and self.inputs.padding == "max_length" and not is_ready(samples):
            return samples.at_most(max(1, tokens // self.inputs.limit))
        return super().within(samples, tokens)

    def run(self, model: nn.Module, batch: Batch) -> Any:
        return batch.run(Tower(model, "get_text_features"))

    def usage_result(self, call: str) -> list[str]:
        return ["print(model.get_text_features(**inputs).pooler_output.shape)"]


def _recall(similarity: Tensor, texts: list[str], captions: list[tuple[str, ...]]) -> Score:
    """Scores the share of captions whose image is in their top ten. `similarity` is [texts, images].

    A caption that several images share finds any of them. An image that ties ranks ahead, so a model that gives every
    image one vector scores nothing. An image's captions are not independent, so they make one row.
    """
    place = {text: i for i, text in enumerate(texts)}
    owned = torch.zeros_like(similarity, dtype=torch.bool)
    for image, own in enumerate(captions):
        owned[[place[caption] for caption in own], image] = True
    best = similarity.masked_fill(~owned, -torch.inf).amax(1, keepdim=True)
    is_found = (~owned & ~(similarity < best - 1e-6)).sum(1) < RECALL_AT

    def guess(random: Random) -> float:
        return _recall(similarity, texts, shuffled(captions, random)).value

    return Score.of(torch.stack([(owned & is_found[:, None]).sum(0), owned.sum(0)], 1), ratio_of_sums, guess)


def _recall_problem(pictures: list[Picture]) -> str | None:
    if (count := len({picture.captions for picture in pictures if picture.captions})) >= FEWEST_TO_RANK:
        return None
    return (
        f"Recall at {RECALL_AT} takes {FEWEST_TO_RANK} or more images with different captions, and there are {count}."
    )


def _accuracy_problem(pictures: list[Picture], classes: list[str]) -> str | None:
    if len(classes) < 2 or not any(map(_has_class, pictures)):
        return "Zero-shot accuracy takes images of two or more classes, from subfolders or a label column."
    if 2 * len(codes := list(filter(CLASS_CODE.fullmatch, classes))) > len(classes):
        return f"Zero-shot accuracy takes classes that are named in words, and not like {codes[0]!r:.100}."
    return None


def _has_captions(picture: Picture) -> bool:
    return bool(picture.captions)


def _has_class(picture: Picture) -> bool:
    return picture.label is not None


def _class_of(picture: Picture) -> str:
    return " ".join(str(picture.label).replace("_", " ").split())


def _classes(samples: Samples) -> list[str]:
    """Returns the classes of all the images, so that measuring on a subset does not make the choice easier."""
    return sorted(set(map(_class_of, filter(_has_class, pictures_in(samples)))))
