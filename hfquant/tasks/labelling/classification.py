"""Classifiers of whole inputs or of each token, pixel or frame, and scorers with one output, such as rerankers."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any

import torch
from transformers import PreTrainedModel

from hfquant.common.progress import log
from hfquant.data import Reader
from hfquant.data.columns import as_number
from hfquant.data.samples import Sample, Samples, counted
from hfquant.data.schema import Schema
from hfquant.data.tables import Table
from hfquant.tasks.base import Batch, Task, class_name, flat_labels, is_ready, spread
from hfquant.tasks.inputs.modalities import Inputs, Text
from hfquant.tasks.metrics.basic import accuracy, misnumbering, rank_correlation
from hfquant.tasks.metrics.scores import Score
from hfquant.tasks.outputs import Outputs
from hfquant.tasks.transcripts import word_error_rate

# How spreadsheets, R, SQL and the Hub's test splits write that there is no label, where the model has no such class.
NO_LABEL = {"n/a", "na", "nan", "null", "none", "\\n", "-", "–", "—", "?", "-1", "-1.0", "-100"}
PREMISE = "The ferry leaves at noon."
HYPOTHESES = ("A boat sails at midday.", "The ferry never leaves.", "The ferry is full of tourists.")


def _means_no_label(label: str) -> bool:
    is_spreadsheet_error = re.fullmatch(r"#(N/A|[A-Z/0]+[!?])", label) is not None
    return label.casefold() in NO_LABEL or is_spreadsheet_error


def _label_of(sample: Sample) -> Any:
    """Returns a sample's label, which a ready-made batch may hold among its arguments."""
    inside = sample.value if isinstance(sample.value, Mapping) else {}
    return inside.get("labels", inside.get("label", sample.label))


@dataclass(frozen=True)
class ClassSchema(Schema):
    """Reads numbered labels by the dataset's own names for them, if the model has those classes in another order."""

    model_names: Mapping[int, str]
    classes: Callable[[list[Any]], list[int | None]]

    def prepare(self, table: Table) -> Table:
        renamed = {
            table.columns.index(column): dict[Any, str](enumerate(names))
            for column, names in table.class_names.items()
            if column in table.columns and self._are_in_another_order(names)
        }

        def named(position: int, cell: Any) -> Any:
            return renamed[position].get(as_number(cell), cell) if position in renamed else cell

        return replace(table, rows=[list(starmap(named, enumerate(row))) for row in table.rows]) if renamed else table

    def _are_in_another_order(self, names: list[str]) -> bool:
        """Whether the model has any of the dataset's class `names` at another index.

        Two classes may share a name, as ImageNet's cranes do. A name such as "1" is not taken for an index.
        """
        own = self.model_names
        return any(
            found is not None and own[found] != own.get(number) and (as_number(name) is None or name == own[found])
            for number, (name, found) in enumerate(zip(names, self.classes(list(names)), strict=True))
        )


class Classification(Task):
    name = "classification"
    heads: tuple[str, ...] = ("Classification", "ObjectDetection", "SemanticSegmentation", "WithTeacher")
    figures = ("kl", "agreement", "correlation", "batch_speedup", "single_speedup")
    labels_needed = "data with a column of labels, and name it with --label-column"
    reads_chats = True  # as a reward model does

    def __init__(self, model: PreTrainedModel, inputs: Inputs) -> None:
        super().__init__(model, inputs)
        of_whole_inputs = ("SequenceClassification", "ImageClassification", "AudioClassification")
        self.labels_whole_input = class_name(model).endswith(of_whole_inputs)
        if self.labels_whole_input:
            self.metrics = ("spearman",) if self.config.num_labels == 1 else ("accuracy",)
        if self.metrics == ("accuracy",):
            self.schema = ClassSchema(self.config.id2label, self.classes)
        padding = getattr(self.config, "pad_token_id", None)
        if isinstance(inputs, Text) and (
            padding is None or padding != getattr(inputs.processor, "pad_token_id", padding)
        ):
            self.inputs.batch_size = 1  # a decoder finds each padded text's last token by its config's padding id
        is_inference = any("entail" in str(name).casefold() for name in (self.config.id2label or {}).values())
        self.reads_pairs = self.labels_whole_input and inputs.reads_text and is_inference

    def read(self, reader: Reader, data: object, splits: tuple[str, ...] = ("train",)) -> Samples:
        """Reads the data. Labelled pairs show that the model compares two texts, which its config does not say."""
        samples = super().read(reader, data, splits)
        first = samples.items[0]
        self.reads_pairs |= bool(self.labels_whole_input and first.second and first.has_label and not first.turns)
        return samples

    def logits(self, model: PreTrainedModel, batch: Batch) -> torch.Tensor:
        return batch.run(model).logits.float()

    def outputs(self, model: PreTrainedModel, batch: Batch) -> Outputs:
        logits = self.logits(model, batch)
        logits = logits.movedim(1, -1) if logits.ndim == 4 else logits
        masks = [mask for mask in batch.masks if mask.shape == logits.shape[:-1]]
        logits = logits[masks[0]] if masks else logits.flatten(0, -2)
        return Outputs(scores=logits[:, 0]) if logits.shape[1] == 1 else Outputs(logits=logits)

    def _gold(self, samples: Sequence[Sample]) -> list[tuple[Any, float | None]]:
        """Pairs each label with its class index or its regression score, or with None if it is neither."""
        labels = flat_labels([_label_of(sample) for sample in samples])
        values = list(map(as_number, labels)) if self.config.num_labels == 1 else self.classes(labels)
        return list(zip(labels, values, strict=True))

    def why_unmeasurable(self, samples: Samples) -> str:
        gold = self._gold(samples.labelled().items) if self.labels_whole_input else []
        if wrong := [label for label, value in gold if value is None and not _means_no_label(str(label))]:
            return f"The label {wrong[0]!r:.100} is none of this model's."
        fewest = 2 if self.config.num_labels == 1 else 1  # a correlation needs two scores
        return "" if len({value for _, value in gold} - {None}) >= fewest else super().why_unmeasurable(samples)

    def scores(self, model: PreTrainedModel, samples: Samples) -> dict[str, Score]:
        batches = self.batches(samples.labelled(), model)
        gold = self._gold([sample for batch in batches for sample in batch.samples])
        if unknown := [label for label, value in gold if value is None]:
            self.notes = (f"The task's metric leaves out {counted(len(unknown), 'sample')} marked as unlabelled.",)
            log.warning("%s One has the label %r.", self.notes[0], unknown[0])
        known = [i for i, (_, value) in enumerate(gold) if value is not None]
        outputs, expected = [self.outputs(model, batch) for batch in batches], torch.tensor([gold[i][1] for i in known])
        if not known:
            return {}
        if self.config.num_labels == 1:
            scores = torch.cat([output.scores for output in outputs])  # type: ignore[misc]
            return {"spearman": rank_correlation(scores[known], expected)}
        chosen = torch.cat([output.logits.argmax(1).cpu() for output in outputs])  # type: ignore[union-attr]
        answers, classes = chosen[known].tolist(), expected.tolist()
        score = accuracy(answers, classes, self.config.num_labels)
        is_numbered = as_number(gold[known[0]][0]) is not None
        if is_numbered and (moved := misnumbering(list(zip(classes, answers, strict=True)))):
            evidence = f"its {moved[0]} is mostly on samples that the source calls {self.config.id2label[moved[1]]}"
            score = replace(score, misnumbered=evidence)
        return {"accuracy": score}

    def examples(self, model: PreTrainedModel, samples: Samples) -> list[tuple[str, str]]:
        if not self.labels_whole_input or is_ready(samples):
            return []
        found, pairs = [], [Sample(PREMISE, hypothesis) for hypothesis in HYPOTHESES if self.reads_pairs]
        for sample in pairs or spread(self.inputs.arrange(samples.at_most(64))):
            logits = self.logits(model, self.batch([sample]))[0]
            chance, label = (logits.sigmoid() if self.is_multi_label else logits.softmax(0)).max(0)
            answer = f"{logits[0]:.3f}" if len(logits) == 1 else f"{self.config.id2label[int(label)]} ({chance:.1%})"
            found.append((self.inputs.describe(sample), answer))
        return found

    @property
    def is_multi_label(self) -> bool:
        return self.config.problem_type == "multi_label_classification"

    def usage_texts(self) -> str:
        return f'"{PREMISE}", "{HYPOTHESES[0]}"' if self.reads_pairs else super().usage_texts()

    def usage_result(self, call: str) -> list[str]:
        if self.labels_whole_input and self.is_multi_label:
            return [
                f"chances = {call}.logits[0].sigmoid().tolist()",
                "print([model.config.id2label[i] for i, chance in enumerate(chances) if chance > 0.5])",
            ]
        if self.labels_whole_input and self.config.num_labels > 1:
            return [f"print(model.config.id2label[{call}.logits.argmax().item()])"]
        return [f"print({call}.logits)"]


class Transcription(Classification):
    """Speech recognition by CTC, which classifies each audio frame as a character or a blank."""

    name = "speech recognition"
    heads = ("ForCTC",)
    metrics, labels_needed = ("wer",), "clips with their transcripts"

    def why_unmeasurable(self, samples: Samples) -> str:
        return "" if samples.has_text_labels else super().why_unmeasurable(samples)

    def scores(self, model: PreTrainedModel, samples: Samples) -> dict[str, Score]:
        def transcribe(batch: Batch) -> list[str]:
            return self.inputs.tokenizer.batch_decode(batch.run(model).logits.argmax(-1))

        return {"wer": word_error_rate(self, samples, transcribe)}
