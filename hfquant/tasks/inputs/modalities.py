"""Turns samples into a model's arguments, with one class for each modality."""

import re
from collections.abc import Mapping, Sequence, Sized
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from hfquant.common.progress import log
from hfquant.data.samples import Sample, Samples, counted
from hfquant.errors import InputError
from hfquant.source.client import Client
from hfquant.tasks.inputs.chat_template import ChatTemplate, conversation_findings
from hfquant.tasks.inputs.media import MAX_SECONDS, read_image, read_waveform

MAX_TOKENS = 512
MAX_GIVEN_TOKENS = 8192
CLIPPED_PER_TOKEN = 24  # characters kept for each token of the limit, since a tokenizer truncates only after the work
CHECKED_TEXTS, CHECKED_CLIPS = 1000, 32  # the sample sizes for counting truncated texts and clips
SENTENCE_END = re.compile(r"(?<=[a-z]{2}[.?!]) (?=[A-Z])")

# A tokenizer, an image processor or a feature extractor, or None if none loads. They share no typed base class.
Processor: TypeAlias = Any
Item = TypeVar("Item")


class Inputs:
    """Preprocesses samples for a model.

    This base class serves a model of no known modality, whose caller must supply ready-made tensors.
    """

    modality, unit = "tensor", "samples"
    batch_size = 1
    loader = ""  # the transformers class that loads the processor

    def __init__(self, model: nn.Module, client: Client | None) -> None:
        self.client, self.load_options = client, client.load_options if client else {}
        self.config: transformers.PreTrainedConfig = getattr(model, "config", None)  # None for a plain nn.Module
        self.main_name = getattr(model, "main_input_name", None)
        self.processor: Processor = None
        self.missing = "it has no tokenizer or processor"  # why `processor` is None
        if client and self.loader:
            try:
                self.processor = self.load()
            except Exception as error:  # a missing file, a missing package, or a class that is gone
                self.missing += f" that loads ({client.first_line(error)})"

    @property
    def reads_text(self) -> bool:
        """Whether the model can tokenize text, so that hfquant's built-in texts can replace the user's data."""
        return self.modality == "text" and self.processor is not None

    @cached_property
    def tokenizer(self) -> Processor:
        """The tokenizer that decodes the output. A speech or captioning model has one besides its processor."""
        return self.processor if self.modality == "text" else self.pretrained("AutoTokenizer")

    def pretrained(self, kind: str) -> Any:
        """Loads the source's files with the transformers class of this name."""
        return getattr(transformers, kind).from_pretrained(self.client and self.client.location, **self.load_options)

    def load(self) -> Processor:
        return self.pretrained(self.loader)

    def encode(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        if self.processor is None:
            raise InputError(f"This model cannot read {self.modality} data, because {self.missing}.")
        return dict(self._encode(samples))

    def _encode(self, samples: Sequence[Sample]) -> Mapping[str, Tensor]:
        raise NotImplementedError

    def batched(self, items: Sequence[Item]) -> list[Sequence[Item]]:
        return [items[start : start + self.batch_size] for start in range(0, len(items), self.batch_size)]

    def report_unused(self, samples: Samples) -> None:
        """Logs the parts of the user's samples that cannot reach the model, such as the ends of long texts."""

    def stand_in(self, count: int) -> dict[str, Tensor] | None:
        """Returns `count` synthetic inputs of a typical shape, for timing only, or None if no shape is known."""
        return None

    def arrange(self, samples: Samples) -> list[Sample]:
        return list(samples.items)

    def describe(self, sample: Sample) -> str:
        return sample.value.name if isinstance(sample.value, Path) else self.modality


class Text(Inputs):
    modality, unit, loader = "text", "texts", "AutoTokenizer"
    batch_size = 32
    max_tokens = MAX_TOKENS
    reads_chats = False  # set by the tasks whose models are prompted through a chat template
    padding: bool | str = True  # to the longest text of a batch, or "max_length"
    truncates = True  # False for a task that reads a long text in windows
    joins_pairs = True  # False for a task that reads each text of a pair by itself
    _template: ChatTemplate | None = None

    def load(self) -> Processor:
        tokenizer = super().load()
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:  # with no files, transformers builds an empty one
            return None
        tokenizer.pad_token = self._pad_token(tokenizer)
        self.max_tokens = min(self.max_tokens, tokenizer.model_max_length)
        return tokenizer

    def _pad_token(self, tokenizer: Processor) -> str:
        """Picks a padding token that is within the embedding table. Padding is masked, so any such token will do."""
        settings = self.config.get_text_config() if self.config else None
        rows = getattr(settings, "vocab_size", None) or len(tokenizer)
        own = tokenizer.pad_token_id
        choices = (own, getattr(settings, "pad_token_id", None), tokenizer.eos_token_id, tokenizer.unk_token_id, 0)
        chosen = next(i for i in choices if isinstance(i, int) and 0 <= i < rows and (i == own or i < len(tokenizer)))
        return tokenizer.pad_token if chosen == own else tokenizer.convert_ids_to_tokens(chosen)

    @property
    def limit(self) -> int:
        """The longest sequence, in tokens, that the model is given."""
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None) or -1
        # RoBERTa and its relatives number positions from 2, so two of their position embeddings are unusable.
        return self.max_tokens if positions < 3 or positions == self.max_tokens else min(self.max_tokens, positions - 2)

    @property
    def start_ids(self) -> list[int]:
        """The BOS token's id in a list, or an empty list if the tokenizer does not begin a text with one."""
        return [token for token in self.processor("a").input_ids[:1] if token == self.processor.bos_token_id]

    def _encode(self, samples: Sequence[Sample]) -> Mapping[str, Tensor]:
        if not all(isinstance(sample.value, str) for sample in samples):
            raise InputError(f"This model takes text, not {type(samples[0].value).__name__}.")
        cut: dict[str, Any] = {"truncation": True, "max_length": self.limit}
        padded = {"padding": self.padding, "return_tensors": "pt"}
        firsts, seconds = [self._clipped(s.value) for s in samples], [self._clipped(s.second) for s in samples]
        if not any(chats := [self.chat_text(sample) for sample in samples]):
            return self.processor(firsts, seconds if any(seconds) else None, **cut, **padded)
        rows = [  # a template writes its own special tokens
            self.processor(self._clipped(chat), add_special_tokens=False, **cut)
            if chat
            else self.processor(first, second or None, **cut)
            for chat, first, second in zip(chats, firsts, seconds, strict=True)
        ]
        length = self.limit if self.padding == "max_length" else None
        return self.processor.pad(rows, max_length=length, verbose=False, **padded)

    @property
    def template(self) -> ChatTemplate | None:
        """The chat template that conversations go through, or None if this model reads them as plain text."""
        if not (self.reads_chats and (source := getattr(self.processor, "chat_template", None))):
            return None
        if self._template is None or self._template.tokenizer is not self.processor or self._template.source != source:
            self._template = ChatTemplate(self.processor)
        return self._template

    def chat_text(self, sample: Sample) -> str | None:
        """Returns a conversation as the chat template writes it. Other text, or a refused conversation, gives None."""
        if not sample.turns or (template := self.template) is None:
            return None
        return template.render(sample.turns, sample.template_arguments)

    def report_unused(self, samples: Samples) -> None:
        given = (s.value["input_ids"] for s in samples.items if isinstance(s.value, Mapping) and "input_ids" in s.value)
        if self.truncates and (long := sum(len(ids) for ids in given if not self.fits(ids.shape[-1]))):
            _warn_of_cuts(samples, f"the token ids of {counted(long, 'text')} are cut to {self.limit}")
        if self.processor is None:
            return
        for finding in conversation_findings(samples.items, self.template):
            log.warning("In %s, %s.", samples.name, finding)
        texts = samples.where(lambda sample: isinstance(sample.value, str))
        some = texts.at_most(CHECKED_TEXTS).items if self.truncates else []
        if cut := sum(map(self._is_cut, some)):
            _warn_of_cuts(samples, f"{_share(cut, some, texts)} texts are cut to {self.limit} tokens")

    def _is_cut(self, sample: Sample) -> bool:
        chat = self.chat_text(sample)
        texts = [chat] if chat else list(filter(None, [sample.value, sample.second]))
        if any(self._clipped(text) != text for text in texts):
            return True
        groups = [texts] if self.joins_pairs and texts else [[text] for text in texts]
        rows = (self.processor(*group, add_special_tokens=not chat, verbose=False).input_ids for group in groups)
        return any(len(row) > self.limit for row in rows)

    def _clipped(self, text: str | None) -> str:
        length = self.limit * CLIPPED_PER_TOKEN
        return (text or "")[-length:] if self.processor.truncation_side == "left" else (text or "")[:length]

    def check_ids(self, ids: Tensor) -> None:
        size = getattr(self.config.get_text_config(), "vocab_size", None) if self.config else None
        if size and ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < size:
            found = f"{int(ids.min())} to {int(ids.max())}"
            raise InputError(f"The token ids run from {found}, and this model has {size}. Use its own tokenizer.")

    def fits(self, length: int) -> bool:
        """Whether the model takes the user's own token ids at this length, which may be more than `limit`."""
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None) if self.config else None
        return length <= min(positions if positions and positions > 0 else MAX_GIVEN_TOKENS, MAX_GIVEN_TOKENS)

    def stand_in(self, count: int, length: int = 32) -> dict[str, Tensor]:
        vocabulary = getattr(self.config.get_text_config(), "vocab_size", None) or 16
        ids = torch.arange(count * min(length, self.limit)).view(count, -1) * 7 % (vocabulary // 2) + vocabulary // 4
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def arrange(self, samples: Samples) -> list[Sample]:
        """Returns the samples sorted by length, so that batches need little padding.

        The built-in text is paragraphs, so their sentences are added as well, to cover short inputs.
        """
        items = list(samples.items)
        if samples.built_in:
            items += [Sample(part) for s in items if len(parts := SENTENCE_END.split(s.value)) > 1 for part in parts]
        if self.processor is None or not all(isinstance(sample.value, str) for sample in items):
            return items
        lengths = []
        for some in self.batched(items):
            texts = [f"{self._clipped(sample.value)} {self._clipped(sample.second)}" for sample in some]
            lengths += [len(ids) for ids in self.processor(texts, truncation=True, max_length=self.limit).input_ids]
        return [items[i] for i in sorted(range(len(items)), key=lengths.__getitem__)]

    def describe(self, sample: Sample) -> str:
        return " / ".join(filter(None, [sample.value, sample.second]))


class Images(Inputs):
    modality, unit, loader = "image", "images", "AutoImageProcessor"
    batch_size = 8

    def _encode(self, samples: Sequence[Sample]) -> Mapping[str, Tensor]:
        return self.processor([read_image(sample.value) for sample in samples], return_tensors="pt")

    def stand_in(self, count: int) -> dict[str, Tensor]:
        if self.processor is not None:
            noise = np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype=np.uint8)
            return self.encode([Sample(noise)] * count)
        size = getattr(self.config, "image_size", None) or 224
        shape = (count, getattr(self.config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
        return {"pixel_values": torch.randn(shape, generator=torch.Generator().manual_seed(0))}


class Audio(Inputs):
    modality, unit, loader = "audio", "clips", "AutoFeatureExtractor"

    def _encode(self, samples: Sequence[Sample]) -> Mapping[str, Tensor]:
        rate = self.processor.sampling_rate
        waves = [read_waveform(sample.value, rate) for sample in samples]
        return self.processor(waves, sampling_rate=rate, return_tensors="pt")

    def pieces(self, sample: Sample) -> list[Sample]:
        """Splits a whole clip into equal pieces that are short enough for `encode`."""
        rate = self.processor.sampling_rate
        wave = read_waveform(sample.value, rate, None)
        return [Sample(piece) for piece in np.array_split(wave, -(-len(wave) // (MAX_SECONDS * rate)))]

    def report_unused(self, samples: Samples) -> None:
        if self.processor is None or is_ready(samples):
            return  # ready-made batches are used as they are
        some, rate = samples.at_most(CHECKED_CLIPS).items, self.processor.sampling_rate
        if cut := sum(len(read_waveform(s.value, rate, MAX_SECONDS + 1)) > MAX_SECONDS * rate for s in some):
            _warn_of_cuts(samples, f"{_share(cut, some, samples)} clips are cut to {MAX_SECONDS} seconds")

    def stand_in(self, count: int) -> dict[str, Tensor] | None:
        if self.processor is None:
            return None
        return self.encode([Sample(np.random.default_rng(0).normal(0, 0.05, 5 * self.processor.sampling_rate))] * count)


def is_ready(samples: Samples) -> bool:
    """Whether the samples are already batches of tensors, as a DataLoader gives, and need no preprocessing."""
    value = samples.items[0].value
    return isinstance(value, Tensor) or (isinstance(value, Mapping) and "array" not in value)


def _share(count: int, checked: Sized, samples: Samples) -> str:
    return f"{count:,} of {len(checked):,}{' sampled' if len(checked) < len(samples) else ''}"


def _warn_of_cuts(samples: Samples, finding: str) -> None:
    log.warning("In %s, %s, and the rest of each is not used to calibrate or compare.", samples.name, finding)


def inputs_for(model: nn.Module, client: Client | None) -> Inputs:
    by_argument = {"input_ids": Text, "pixel_values": Images, "input_features": Audio, "input_values": Audio}
    chosen = by_argument.get(str(getattr(model, "main_input_name", "")), Inputs)
    return chosen(model, client)
