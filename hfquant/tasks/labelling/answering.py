"""Extractive question answering, which finds the answer's span in a context."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hfquant.data.answers.questions import Answers, QuestionSchema
from hfquant.data.built_in import built_in_questions
from hfquant.data.samples import Sample, Samples
from hfquant.tasks.base import EVALUATED, Batch, Task
from hfquant.tasks.inputs.modalities import Text
from hfquant.tasks.metrics.scores import Score
from hfquant.tasks.metrics.squad import answer_scores
from hfquant.tasks.outputs import Outputs

# In tokens, as BERT was trained on SQuAD. A third of each window is shared with the next.
WINDOW, LONGEST_QUESTION, LONGEST_ANSWER = 384, 64, 30
EVALUATED_CHARACTERS = 2_000_000  # the budget for all contexts, so fewer questions are scored if they are long
QUESTION, CONTEXT = "When does the ferry leave?", "The ferry to Harris leaves at noon, and a ticket costs eight pounds."


class Window(NamedTuple):
    """One model input: a question with a part of its context. `sample` is the question's index."""

    sample: int
    arguments: dict[str, list[int]]
    first: int  # the position of its first token of the context
    offsets: list[tuple[int, int]]  # each context token's start and end, in characters


class QuestionAnswering(Task):
    name = "question answering"
    heads = ("ForQuestionAnswering",)
    figures = ("kl", "agreement", "batch_speedup", "single_speedup")
    metrics = ("exact_match", "f1")
    labels_needed = "SQuAD's JSON, or rows with `question`, `context` and `answers`"
    schema = QuestionSchema()
    inputs: Text

    @classmethod
    def fits(cls, model: PreTrainedModel, modules: list[str]) -> bool:
        return super().fits(model, modules) and model.main_input_name == "input_ids"

    @property
    def maps_spans(self) -> bool:
        """Whether the tokenizer tells which characters a token came from."""
        return bool(getattr(self.inputs.processor, "is_fast", False))

    @property
    def is_context_first(self) -> bool:
        """Whether the context comes before the question, as it does for models that pad on the left, like XLNet."""
        return self.inputs.processor.padding_side == "left"

    def batches(self, samples: Samples, model: PreTrainedModel) -> list[Batch]:
        return super().batches(built_in_questions() if samples.built_in else samples, model)

    def describe(self, samples: Samples, batches: list[Batch]) -> str:
        return super().describe(built_in_questions() if samples.built_in else samples, batches)

    def outputs(self, model: PreTrainedModel, batch: Batch) -> Outputs:
        """Returns the start logits and the end logits, each a distribution over the positions that are not padding."""
        result = batch.run(model)
        logits = torch.stack([result.start_logits, result.end_logits]).float()
        if batch.masks:
            logits = logits.masked_fill(~batch.masks[0].to(logits.device), -1e4)
        return Outputs(logits=logits.flatten(0, 1))

    def why_unmeasurable(self, samples: Samples) -> str:
        if not self.maps_spans:
            return "The model needs a fast tokenizer, to turn a span of tokens into text."
        if not (answers := [sample.label for sample in samples.items if isinstance(sample.label, Answers)]):
            return super().why_unmeasurable(samples)
        return "" if any(each.texts for each in answers) else "None of its questions has an answer."

    def scores(self, model: PreTrainedModel, samples: Samples) -> dict[str, Score]:
        asked = samples.where(lambda sample: isinstance(sample.label, Answers))
        affordable = EVALUATED_CHARACTERS * len(asked) // sum(len(str(sample.second)) for sample in asked.items)
        chosen = asked.at_most(max(1, min(EVALUATED["text"], affordable))).items
        may_abstain = not all(sample.label.texts for sample in asked.items)
        notes = [f"Exact match and F1 are on {len(chosen):,} of the {len(asked):,} questions."]
        notes = notes if len(chosen) < len(asked) else []
        if may_abstain:
            notes.append("Some questions have no answer, so the model may give none, as in SQuAD 2.0.")
        self.notes = tuple(notes)
        gold, contexts = [sample.label.texts for sample in chosen], [str(sample.second) for sample in chosen]
        return answer_scores(gold, self.answer(model, chosen, may_abstain), contexts)

    def answer(self, model: PreTrainedModel, samples: Sequence[Sample], may_abstain: bool = False) -> list[str]:
        """Returns each question's answer: the span with the highest sum of start and end logits, in any window.

        With `may_abstain`, it is the empty text if the CLS token beats that span in every window.
        """
        tokenizer = self.inputs.processor
        windows = [window for number, sample in enumerate(samples) for window in self._windows(number, sample)]
        windows.sort(key=lambda window: len(window.arguments["input_ids"]))
        best, abstaining = [(-math.inf, "")] * len(samples), [math.inf] * len(samples)
        for some in self.inputs.batched(windows):
            padded = tokenizer.pad([window.arguments for window in some], return_tensors="pt", verbose=False)
            result = Batch(dict(padded)).run(model)
            logits = torch.stack([result.start_logits, result.end_logits], -1).float().cpu()  # [windows, tokens, 2]
            for window, row, mask in zip(some, logits, padded["attention_mask"].bool(), strict=True):
                row, ids, number = row[mask], window.arguments["input_ids"], window.sample
                score, first, last = _best_span(row[window.first : window.first + len(window.offsets)])
                if score > best[number][0]:
                    text = str(samples[number].second)[window.offsets[first][0] : window.offsets[last][1]]
                    best[number] = score, text.strip()
                null = ids.index(tokenizer.cls_token_id) if tokenizer.cls_token_id in ids else 0
                abstaining[number] = min(abstaining[number], float(row[null].sum()))
        return [
            "" if may_abstain and null > score else text for (score, text), null in zip(best, abstaining, strict=True)
        ]

    def _windows(self, number: int, sample: Sample) -> list[Window]:
        """Cuts a tokenized pair into overlapping windows, each with the special tokens, question and some context."""
        tokenizer, width = self.inputs.processor, min(WINDOW, self.inputs.limit)
        texts = (sample.second, sample.value) if self.is_context_first else (sample.value, sample.second)
        whole = tokenizer(*texts, return_offsets_mapping=True, return_attention_mask=True, verbose=False)
        offsets, parts, own = whole.pop("offset_mapping"), whole.sequence_ids(), int(not self.is_context_first)
        context, question = ([i for i, part in enumerate(parts) if part == which] for which in (own, 1 - own))
        frame = [i for i, part in enumerate(parts) if part is None] + question[: min(LONGEST_QUESTION, width // 3)]
        room = width - len(frame)
        step = room - min(width // 3, room // 2)
        names = [name for name in whole if name != "token_type_ids" or name in self.accepts]
        found = []
        for start in range(0, max(1, len(context) - room + step), step) if context else ():
            inside = context[start : start + room]
            kept = sorted(frame + inside)
            arguments = {name: [whole[name][i] for i in kept] for name in names}
            found.append(Window(number, arguments, kept.index(inside[0]), [offsets[i] for i in inside]))
        return found

    def examples(self, model: PreTrainedModel, samples: Samples) -> list[tuple[str, str]]:
        chosen = built_in_questions().items[:9:3] if self.maps_spans else []
        return list(zip(map(self.inputs.describe, chosen), self.answer(model, chosen), strict=True))

    def usage(self) -> tuple[list[str], list[str]]:
        if not self.maps_spans:
            return super().usage()
        pair, part = ("context, question", 0) if self.is_context_first else ("question, context", 1)
        return ["import torch", "from transformers import AutoTokenizer"], [
            "tokenizer = AutoTokenizer.from_pretrained(model_id)",
            f'question = "{QUESTION}"',
            f'context = "{CONTEXT}"',
            f'inputs = tokenizer({pair}, return_tensors="pt")',
            "with torch.no_grad():",
            "    outputs = model(**inputs)",
            "starts, ends = outputs.start_logits[0].tolist(), outputs.end_logits[0].tolist()",
            *span_statements(part),
        ]


def span_statements(part: int) -> list[str]:
    """Returns snippet lines that print the answer from the logits `starts` and `ends`.

    `part` is the context's place in the tokenized pair: 0 or 1.
    """
    return [
        f"inside = [i for i, part in enumerate(inputs.sequence_ids()) if part == {part}]  # the context's tokens",
        f"spans = [(i, j) for i in inside for j in inside if i <= j < i + {LONGEST_ANSWER}]",
        "first, last = max(spans, key=lambda span: starts[span[0]] + ends[span[1]])",
        "print(context[inputs.token_to_chars(first).start : inputs.token_to_chars(last).end])",
    ]


def _best_span(logits: Tensor) -> tuple[float, int, int]:
    """Returns the best span's score, and its first and last token, from start and end logits [tokens, 2]."""
    sums = logits[:, 0, None] + logits[None, :, 1]
    allowed = torch.ones_like(sums, dtype=torch.bool).triu().tril(LONGEST_ANSWER - 1)
    score, place = sums.masked_fill(~allowed, -math.inf).flatten().max(0)
    return (float(score), *divmod(int(place), len(sums)))
