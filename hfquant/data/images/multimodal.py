"""Reads data for a model that takes both images and text, and tells from the data which it holds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from os import PathLike
from os.path import lexists
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from hfquant.data import DATASET_ID, TABLES, TEXTS, Reader, iterables, records, tables
from hfquant.data.chats.conversations import ChatColumns, Conversation
from hfquant.data.columns import (
    ANSWER_NAMES,
    CHAT_NAMES,
    LABEL_NAMES,
    MEDIA_NAMES,
    PROMPT_NAMES,
    Columns,
    as_text,
    plain_name,
)
from hfquant.data.files.folders import FROM_TEXT_FILES, SUFFIXES, file_finder, visible_files
from hfquant.data.images.pictures import Picture, has_images, holds_pixels
from hfquant.data.samples import Sample, Samples, counted
from hfquant.errors import InputError

IMAGE_NAMES = (*MEDIA_NAMES, "images", "imagepath", "imagefile", "imagename", "filepath", "filenames", "photo", "jpg")
CAPTION_NAMES = ("caption", "captions", "text", "sentence", "sentences", "description", "alttext", "txt", "comment")
IMAGE_PLACEHOLDER = "<image>"  # where LLaVA's data puts the image in a prompt


@dataclass(frozen=True)
class MultimodalReader(Reader):
    """Reads each image as a `Picture`. Data with no images is read as it is for a text model."""

    reads_prompts: bool = False  # whether the text beside an image is a question about it, rather than a caption

    @property
    def _of_images(self) -> "MultimodalReader":
        return replace(self, modality="image")

    def _named(self, data: Any, splits: tuple[str, ...]) -> Samples:
        # Fewer of a dataset's rows are fetched if they hold images, which only fetching some can tell.
        is_dataset = isinstance(data, str) and DATASET_ID.fullmatch(data) and not Path(data).exists()
        if is_dataset and has_images(samples := Reader._named(self._of_images, data, splits)):
            return samples
        return super()._named(data, splits)

    def _folder(self, folder: Path) -> Samples:
        files = visible_files(folder)
        images = {file.with_suffix("") for file in files if _is_image_name(file)}
        texts = [f for f in files if f.suffix.lower() in TABLES | TEXTS and f.with_suffix("") not in images]
        if len(images) < max(1, len(texts)):  # a stray picture among texts does not make it a folder of images
            return super()._folder(folder)
        samples = Reader._folder(self._of_images, folder)
        if samples.columns == FROM_TEXT_FILES:
            items = [Picture(s.value, captions=_captions((s.label or "").splitlines())) for s in samples.items]
            return replace(samples, items=items, columns="captions from .txt files")
        return replace(samples, items=list(map(_as_picture, samples.items)))

    def _file(self, path: Path) -> Samples:
        return Samples(path.name, [Picture(path)]) if _is_image_name(path) else super()._file(path)

    def _table(self, table: tables.Table, name: str, folder: Path) -> Samples:
        if table.rows:
            columns = Columns(table.columns, table.rows, name)
            chosen = columns.chosen(self.column)
            if (position := _image_column(columns, chosen, folder)) is not None:
                return self._pictures(table, columns, position, [i for i in chosen if i != position], folder)
        return Reader._table(replace(self, modality="text"), table, name, folder)

    def _pictures(self, table: tables.Table, columns: Columns, image: int, chosen: list[int], folder: Path) -> Samples:
        """Reads a table with images in column `image`. `chosen` has the text column that the user named, if any."""
        label = columns.find_or(self.label_column, LABEL_NAMES)
        if not (chosen or self.label_column) and (other := columns.remaining([image])) is not None:
            chosen = [other]
        captions, asked = columns.named(CAPTION_NAMES), []
        if self.reads_prompts:
            asked = chosen or columns.named((*CHAT_NAMES, *PROMPT_NAMES))
            captions = [i for i in captions + columns.named((*ANSWER_NAMES, "answers")) if i not in asked]
        elif chosen:
            captions = chosen
        if label is not None and plain_name(columns.names[label]) in CAPTION_NAMES:
            captions = [label]
            label = None
        layout = ChatColumns(prompt=asked[0]) if asked else None

        find_file, found, crowded = file_finder(folder), list[Sample | None](), 0
        conversations = layout.read(table.rows) if layout else []
        for row, conversation in zip_longest(table.rows, conversations):
            cells = row[image] if isinstance(row[image], list) else [row[image]]
            value, crowded = records.media_in(next(iter(cells), None), find_file), crowded + (len(cells) > 1)
            if isinstance(value, Tensor):  # there is no telling whether it has been normalised
                raise InputError("A record's image is a tensor. Pass the image, or batches with `pixel_values`.")
            words = _captions(row[captions[0]]) if captions else ()
            picture = Picture(value, label=records.label_in(row, label), captions=words, prompt=_prompt(conversation))
            found.append(None if value is None else picture)
        samples = records.collect(
            table, columns.source, found, "images", [image], label, (asked if self.reads_prompts else captions)[:1]
        )
        samples = records.with_unused_parts(samples, [_beyond_the_prompt(each) for each in conversations])
        sources = {"captions": [] if self.reads_prompts else captions, "prompts": asked}
        origin = "".join(f"; {kind} from {columns.names[some[0]]!r}" for kind, some in sources.items() if some)
        notes = [f"only the first image is read of {counted(crowded, 'row')} with several"] if crowded else []
        return replace(samples, columns=samples.columns + origin).noting(*notes)

    def _iterable(self, data: Any) -> Samples:
        if isinstance(data, Iterator):
            first = list(islice(data, 1))
            data = chain(first, data)
        else:
            first = _first_items(data)
        return Reader._iterable(self._of_images if _holds_image(first) else self, data)

    def _item(self, item: Any, unused: set[str]) -> list[Sample]:
        """Reads one item: a text, a ready-made batch, an image, or an image with its words or its class number."""
        if self.modality == "text" or not _holds_image(item):
            return iterables.samples(item, "text", unused)
        if not isinstance(item, list | tuple):
            item = (item,)
        if holds_pixels(item[0]):
            return iterables.samples(item, "image", unused)
        if len(item) > 1 and all(map(_holds_image, item)):
            return [sample for image in item for sample in self._item(image, unused)]
        unused.update(iterables.extra_items(item, 2))
        value, words = Path(item[0]) if isinstance(item[0], str | PathLike) else item[0], item[1] if item[1:] else None
        if not isinstance(words, str | list | tuple):
            return [Picture(value, label=words)]
        if self.reads_prompts:
            return [Picture(value, prompt=_prompt(ChatColumns(prompt=0).read([[words]])[0]))]
        return [Picture(value, captions=_captions(words))]


def _as_picture(sample: Sample) -> Sample:
    is_bare_file = type(sample) is Sample and isinstance(sample.value, Path)
    return Picture(sample.value, label=sample.label) if is_bare_file else sample


def _first_items(data: Any) -> list[Any]:
    """Returns enough items to tell whether the data holds images. A data frame gives none: it is read as a table."""
    if isinstance(data, list | tuple):
        return list(data[: iterables.MAX_SAMPLES])
    if isinstance(data, Mapping | Tensor):
        return [data]
    is_iterable = hasattr(data, "__iter__") or hasattr(data, "__getitem__")
    is_empty = hasattr(data, "__len__") and not hasattr(data, "dataset") and not len(data)
    return list(islice(data, 1)) if is_iterable and not is_empty and not hasattr(data, "columns") else []


def _holds_image(value: Any) -> bool:
    if isinstance(value, str | PathLike):
        return _is_image_name(value) and (isinstance(value, PathLike) or " " not in value or lexists(value))
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim > 2
    if isinstance(value, Mapping):
        return holds_pixels(value) or any(map(_holds_image, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_image, value))
    return isinstance(value, bytes) or hasattr(value, "getpixel")


def _image_column(columns: Columns, chosen: list[int], folder: Path) -> int | None:
    """Finds the column of images. Under a usual name its files need not exist, so that missing ones are reported."""
    named, find_file = chosen or columns.named(IMAGE_NAMES), file_finder(folder)

    def is_image(cell: Any, position: int) -> bool:
        cell = next(iter(cell), None) if isinstance(cell, list) else cell
        if isinstance(cell, Mapping):
            cell = cell.get("bytes") or cell.get("path")
        if not isinstance(cell, str):
            return _holds_image(cell)
        return _is_image_name(cell.strip()) and (position in named or lexists(find_file(cell)))

    candidates = chosen or [*named, *range(len(columns.names))]
    return next((i for i in candidates if any(is_image(cell, i) for cell in columns.values[i][:20])), None)


def _is_image_name(name: str | PathLike[str]) -> bool:
    return Path(name).suffix.lower() in SUFFIXES["image"] and "://" not in str(name)


def _captions(cell: Any) -> tuple[str, ...]:
    return tuple(filter(None, map(as_text, cell if isinstance(cell, list | tuple | np.ndarray) else [cell])))


def _prompt(conversation: Conversation | None) -> str | None:
    """Returns the text of the user's first turn, without the image's placeholder."""
    said = next((turn.content for turn in conversation.turns if turn.role == "user"), "") if conversation else ""
    return said.replace(IMAGE_PLACEHOLDER, "").strip() or None


def _beyond_the_prompt(conversation: Conversation) -> Conversation:
    """Marks all turns but the first question as unused. Image parts only place the row's image, so they are used."""
    unused = {part for part in conversation.unused if "image" not in part}
    others = {"turns besides the first question"} if len(conversation.turns) > 1 else set()
    return conversation._replace(unused=unused | others)
