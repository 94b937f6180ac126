"""The base class of all tasks, and the batches and timed workloads that a task makes."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from hfquant.data import Reader
from hfquant.data.built_in import built_in_calibration
from hfquant.data.columns import as_number
from hfquant.data.samples import Sample, Samples
from hfquant.data.schema import Schema
from hfquant.errors import InputError
from hfquant.tasks.inputs.modalities import Inputs, Text, is_ready
from hfquant.tasks.metrics.scores import Score
from hfquant.tasks.outputs import Outputs, token_losses

EVALUATED = {"text": 1000, "image": 256, "audio": 32, "tensor": 64}  # the most samples that fidelity is measured on
TOKENS_PER_SAMPLE = {"image": 256, "audio": 1024}  # how much of a recipe's calibration_tokens one sample uses up


@dataclass(frozen=True)
class Batch:
    """The arguments of one forward pass, and the samples that they were made from."""

    arguments: dict[str, Any]
    positional: tuple[Any, ...] = ()
    samples: Sequence[Sample] = ()
    extras: dict[str, Tensor] = field(default_factory=dict)  # for the task's own use; never passed to the model
    part: str = ""  # a modality or a kind of text, under which this batch's fidelity is also reported

    def run(self, model: nn.Module, **options: Any) -> Any:
        """Calls the model on its own device and in its own dtype. With `generate=True`, calls `generate` instead."""
        weight = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
        device = torch.device("cpu") if weight.is_meta else weight.device

        def place(tensor: Tensor) -> Tensor:
            return tensor.to(device, weight.dtype if tensor.is_floating_point() else None)

        positional, arguments = tree_map_only(Tensor, place, (self.positional, self.arguments))
        call = cast(Callable[..., Any], model.generate if options.pop("generate", False) else model)
        return call(*positional, **arguments, **options)

    @property
    def size(self) -> int:
        tensors = [leaf for leaf in tree_leaves((self.positional, self.arguments)) if isinstance(leaf, Tensor)]
        return len(tensors[0]) if tensors and tensors[0].ndim else 1

    @property
    def masks(self) -> list[Tensor]:
        """The encoder's and the decoder's attention masks, where present: True for a token, False for padding."""
        names = ("attention_mask", "decoder_attention_mask")
        return [self.arguments[name].bool() for name in names if isinstance(self.arguments.get(name), Tensor)]


@dataclass(frozen=True)
class Workload:
    """One call to time, such as a prefill. `run` takes the model."""

    name: str
    description: str
    count: int  # how many of `unit` (texts, images, tokens) one run processes
    unit: str
    run: Callable[[nn.Module], object]


class Tower(nn.Module):
    """One encoder of a model such as CLIP, as a module: `method` is `get_text_features` or `get_image_features`."""

    def __init__(self, model: nn.Module, method: str) -> None:
        super().__init__()
        self.model, self.method = model, method

    def forward(self, **arguments: Any) -> Tensor:
        features = getattr(self.model, self.method)(**arguments)
        return features if isinstance(features, Tensor) else features.pooler_output


class Task:
    """How to feed, compare and time one kind of model.

    This base class is also the fallback for any other model. It flattens the model's first floating-point output into
    one vector for each sample, and compares those by cosine similarity.
    """

    name = "generic"
    heads: tuple[str, ...] = ("",)  # how the names of its models' classes end
    pipeline_tag: str | None = None
    figures: tuple[str, ...] = ("cosine", "batch_speedup", "single_speedup")  # a recipe may set limits on these
    metrics: tuple[str, ...] = ()  # the task metrics, such as accuracy, that labelled data can measure
    labels_needed = ""  # the data that `metrics` need, as the end of "Give --eval-data ..."
    schema = Schema()
    parts: tuple[str, ...] = ()  # the values of `Batch.part`. Each has its own figures, such as `code_kl`
    is_as_good_as_its_worst_part = False  # so that a sound text tower cannot make up for a ruined image tower
    notes: tuple[str, ...] = ()  # for the card, on what the figures do not cover
    reads_chats = False  # whether conversations go through the model's chat template

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        self.inputs, self.config = inputs, inputs.config
        self.accepts = set(inspect.signature(model.forward).parameters)
        if isinstance(inputs, Text):
            inputs.reads_chats = self.reads_chats

    @classmethod
    def fits(cls, model: nn.Module, modules: list[str]) -> bool:
        """Whether this task is for the model. `modules` are the kinds of its sentence-transformers modules, if any."""
        return class_name(model).endswith(cls.heads)

    def read(self, reader: Reader, data: object, splits: tuple[str, ...] = ("train",)) -> Samples:
        return replace(reader, schema=self.schema).read(data, splits)

    def batches(self, samples: Samples, model: nn.Module) -> list[Batch]:
        """Returns the batches to measure fidelity on.

        `model` is the float model. A sequence-to-sequence task runs it to get the decoder's inputs.
        """
        return list(self.encode(samples.at_most(EVALUATED[self.inputs.modality])))

    def probe_batches(self, samples: Samples) -> list[Batch]:
        """Returns built-in batches to measure beside `samples`. They count only towards their own parts' figures."""
        return []

    def describe(self, samples: Samples, batches: list[Batch]) -> str:
        """Says what fidelity was measured on, for the card: "200 texts from reviews.csv"."""
        return f"{sum(batch.size for batch in batches):,} {self.inputs.unit} from {samples.name}"

    def used_module(self, model: nn.Module) -> nn.Module:
        """Returns the part of the model that its users run. A fidelity gate must reach each quantized layer in it."""
        return model

    def built_in_calibration(self) -> Samples:
        """Returns the text to calibrate on if the user gives none. Only a model that reads text has any."""
        return built_in_calibration(self.inputs.tokenizer)

    def calibration_batches(self, samples: Samples, model: nn.Module, tokens: int) -> list[Batch]:
        return list(self.encode(self.within(samples, tokens)))

    def within(self, samples: Samples, tokens: int) -> Samples:
        """Returns a subset of the samples that has about `tokens` tokens. Ready-made batches are all kept."""
        if is_ready(samples):
            return samples
        if self.inputs.modality != "text":
            return samples.at_most(max(1, tokens // TOKENS_PER_SAMPLE.get(self.inputs.modality, 1)))
        some = samples.at_most(64).items
        tokens_per_sample = float(self.inputs.encode(some)["attention_mask"].sum()) / len(some)
        return samples.at_most(max(1, round(tokens / tokens_per_sample)))

    def encode(self, samples: Samples) -> Iterator[Batch]:
        if is_ready(samples):
            return map(self.ready_batch, samples.items)
        return map(self.batch, self.inputs.batched(self.inputs.arrange(samples)))

    def batch(self, samples: Sequence[Sample]) -> Batch:
        arguments = self.inputs.encode(samples)
        if "token_type_ids" not in self.accepts:
            arguments.pop("token_type_ids", None)
        return Batch(arguments, samples=samples)

    def ready_batch(self, sample: Sample) -> Batch:
        """Wraps a sample that is already the model's input: a tensor, or a mapping of keyword arguments."""
        if isinstance(sample.value, Mapping):
            arguments = dict(sample.value)
            label = arguments.pop("labels", arguments.pop("label", sample.label))
            if isinstance(self.inputs, Text) and "input_ids" in arguments:
                arguments = self._token_arguments(self.inputs, arguments)
            return Batch(arguments, samples=[replace(sample, label=label)])
        if self.inputs.main_name:
            return Batch({self.inputs.main_name: sample.value}, samples=[sample])
        return Batch({}, (sample.value,), [sample])

    def _token_arguments(self, inputs: Text, arguments: dict[str, Any]) -> dict[str, Any]:
        """Checks the user's own token ids, and truncates them as text would be if they are too long for the model."""
        ids = arguments["input_ids"]
        inputs.check_ids(ids)
        if "token_type_ids" not in self.accepts:
            arguments.pop("token_type_ids", None)
        if inputs.fits(ids.shape[-1]):
            return arguments
        return {name: t[..., : inputs.limit] if t.shape == ids.shape else t for name, t in arguments.items()}

    def run(self, model: nn.Module, batch: Batch) -> Any:
        """Runs the model on a batch as its users would. This is the call that benchmarks time."""
        return batch.run(model)

    def outputs(self, model: nn.Module, batch: Batch) -> Outputs:
        """Runs the model, and returns the part of its result that is compared with the source's."""
        result = batch.run(model)
        leaves = tree_leaves(list(result.values()) if isinstance(result, Mapping) else result)
        first = next(leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()).float()
        return Outputs(vectors=first.flatten(1) if first.ndim > 1 else first.view(1, -1))

    def measurable(self, samples: Samples) -> tuple[str, ...]:
        """Returns those of `metrics` that the samples have the labels for. It runs no model, and logs nothing."""
        return () if self.why_unmeasurable(samples) else self.metrics

    def why_unmeasurable(self, samples: Samples) -> str:
        """Returns a sentence on why the samples' labels do not allow a task metric, or "" if they do."""
        return f"Give --eval-data {self.labels_needed}." if self.metrics else "This kind of model has no task metric."

    def scores(self, model: nn.Module, samples: Samples) -> dict[str, Score]:
        """Scores the model on each metric of `measurable(samples)`, which must not be empty."""
        raise NotImplementedError

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        """Returns the cross-entropy against the data's own targets: the next tokens, or the class labels."""
        labels = [sample.label for sample in batch.samples]
        predictions = outputs.vectors if type(self) is Task else outputs.logits
        if outputs.targets is not None and predictions is not None:
            return token_losses(predictions, outputs.targets).mean()
        classes = self.classes(labels) if labels else [None]
        if predictions is None or None in classes or len(classes) != len(predictions):
            raise InputError("`loss: task` needs a language model, or a classifier and labelled data.")
        return token_losses(predictions, torch.tensor(classes)).mean()

    def classes(self, labels: list[Any]) -> list[int | None]:
        """Returns each label's class index, or None where the model has no such class.

        A label may be the index, the name in `id2label`, or one of that name's comma-separated synonyms.
        """
        names = getattr(self.config, "id2label", None) or {}
        known = {word.strip().casefold(): i for i, name in names.items() for word in str(name).split(",")}
        known |= {str(name).casefold(): i for i, name in names.items()}

        def find(label: object) -> int | None:
            text, number = str(label).casefold(), as_number(label)
            numbered = int(number) if number is not None and (number in names or not names) else None
            return known.get(text, known.get(text.replace("_", " "), numbered))

        return [find(label) for label in flat_labels(labels)]

    def examples(self, model: nn.Module, samples: Samples) -> list[tuple[str, str]]:
        """Returns a few pairs of an input and the model's output, as text, for the card's side-by-side table."""
        return []

    def workloads(self, samples: Samples | None) -> list[Workload]:
        """Returns the calls to time: a full batch and a single sample. Without samples, the inputs are synthetic."""
        unit, size = self.inputs.unit, self.inputs.batch_size
        if samples is not None and is_ready(samples):
            batch = self.ready_batch(samples.items[0])
            return [Workload("batch", f"a batch of {batch.size}", batch.size, unit, partial(self.run, batch=batch))]
        found = []
        for name, count in ({"batch": size, "single": 1} if size > 1 else {"single": 1}).items():
            if (timed := self.timed_batch(samples, count)) is not None:
                description = f"{count} {unit if count > 1 else unit[:-1]}{_size_in_words(timed)}"
                found.append(Workload(name, description, count, unit, partial(self.run, batch=timed)))
        return found

    def timed_batch(self, samples: Samples | None, count: int) -> Batch | None:
        """Batches `count` samples of about the median length, or synthetic inputs if there are no samples."""
        if samples is None or self.inputs.processor is None:
            return None if (arguments := self.inputs.stand_in(count)) is None else Batch(arguments)
        items = self.inputs.arrange(samples.at_most(EVALUATED["text"])) * (count if len(samples) < count else 1)
        start = (len(items) - count) // 2
        return self.batch(items[start : start + count])

    def usage(self) -> tuple[list[str], list[str]]:
        """Returns the imports and the statements of the card's snippet, which may use `model` and `model_id`."""
        if self.inputs.processor is None:
            return [], ["print(model)"]
        imports, name, loader = ["import torch"], "processor", self.inputs.loader
        if isinstance(self.inputs, Text):
            name, feed = "tokenizer", [f'inputs = tokenizer({self.usage_texts()}, return_tensors="pt")']
        elif self.inputs.modality == "image":
            imports += ["from PIL import Image"]
            feed = ['image = Image.new("RGB", (640, 480), "teal")  # or Image.open("photo.jpg")']
            feed += ['inputs = processor(image, return_tensors="pt")']
        else:
            imports += ["import numpy as np"]
            feed = ["audio = np.random.randn(processor.sampling_rate) / 100  # or your own mono waveform"]
            feed += ['inputs = processor(audio, sampling_rate=processor.sampling_rate, return_tensors="pt")']
        result = ["with torch.no_grad():", *(f"    {line}" for line in self.usage_result("model(**inputs)"))]
        load = f"{name} = {loader}.from_pretrained(model_id)"
        return [*imports, f"from transformers import {loader}"], [load, *feed, *result]

    def usage_texts(self) -> str:
        """Returns the tokenizer's arguments in the snippet."""
        return '"The ferry leaves at noon."'

    def usage_result(self, call: str) -> list[str]:
        """Returns the snippet's last statements, which print the result of `call`, the model's forward pass."""
        return [f"print({call}[0].shape)"]


def _size_in_words(batch: Batch) -> str:
    if "input_ids" in batch.arguments:
        return f" of {batch.arguments['input_ids'].shape[-1]} tokens"
    pixels = batch.arguments.get("pixel_values")
    return f" of {pixels.shape[-1]} × {pixels.shape[-2]} pixels" if pixels is not None and pixels.ndim == 4 else ""


def flat_labels(labels: list[Any]) -> list[Any]:
    """Returns one label for each input. A ready-made batch is one sample, whose label is a tensor of several."""
    return [one for label in labels for one in (label.flatten().tolist() if torch.is_tensor(label) else [label])]


def class_name(model: nn.Module) -> str:
    return type(model).__name__


def spread(items: Sequence[Sample], count: int = 3) -> list[Sample]:
    """Returns `count` of the items, evenly spaced."""
    return list(items[len(items) // (2 * count) :: max(1, len(items) // count)][:count])
