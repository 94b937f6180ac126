"""Token classifiers, which tag entities or parts of speech."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice
from random import Random

from transformers import PreTrainedModel

from hfquant.data.answers.tagged import TaggedWords, TagSchema
from hfquant.data.samples import Samples
from hfquant.errors import some
from hfquant.tasks.base import EVALUATED, Batch
from hfquant.tasks.inputs.modalities import Inputs, Text
from hfquant.tasks.labelling.classification import Classification
from hfquant.tasks.metrics.basic import misnumbering
from hfquant.tasks.metrics.entities import entities, entity_f1, split_tag
from hfquant.tasks.metrics.scores import Score, ratio_of_sums, shuffled

SENTENCES = (
    "Maria Keller flew from Hamburg to Lisbon for Siemens.",
    "The United Nations sent Daniel Osei to Kenya in March.",
    "A French team from Airbus met Lucy Tran in New York.",
)


class Tagging(Classification):
    name = "token classification"
    heads = ("ForTokenClassification",)
    labels_needed = "words with their tags: a CoNLL file, or rows with `tokens` and `ner_tags`"
    reads_chats = False
    inputs: Text

    def __init__(self, model: PreTrainedModel, inputs: Inputs) -> None:
        super().__init__(model, inputs)
        self.tags = [str(self.config.id2label.get(i, i)) for i in range(self.config.num_labels)]
        self.has_names = not all(re.fullmatch(r"LABEL_\d+", tag) for tag in self.tags)
        # Parts of speech make no entities, and are measured word by word.
        self.finds_entities = not self.has_names or any(re.fullmatch(r"O|[BI][-_].+", tag) for tag in self.tags)
        self.metrics = ("f1",) if self.finds_entities else ("accuracy",)
        self.schema = TagSchema(self.tags)

    def _sentences(self, samples: Samples) -> list[TaggedWords]:
        return [sample.label for sample in samples.items if isinstance(sample.label, TaggedWords)]

    def _kind(self, tag: str) -> str:
        """Returns a tag without its B- or I- prefix, since the data and the model may use different schemes."""
        return split_tag(tag)[1] if self.finds_entities else tag.upper()

    def why_unmeasurable(self, samples: Samples) -> str:
        tags = {tag for sentence in self._sentences(samples) for tag in sentence.tags}
        if not tags or not self.inputs.reads_text:
            return f"Give --eval-data {self.labels_needed}."
        if not self.has_names:
            return "The model's tags have no names, so its entities are unknown. Set id2label in its config.json."
        known = set(map(self._kind, self.tags))
        if unknown := sorted(tag for tag in tags if self._kind(tag) not in known):
            return f"The tag {unknown[0]!r:.100} is none of this model's, which are {some(self.tags, 12)}."
        return "It has no entity: every tag is O." if self.finds_entities and not entities(list(tags)) else ""

    def scores(self, model: PreTrainedModel, samples: Samples) -> dict[str, Score]:
        sentences = self._sentences(samples.labelled().at_most(EVALUATED["text"]))
        gold, predicted = [s.tags for s in sentences], self.tag_words(model, [s.words for s in sentences])
        measure, tags = entity_f1 if self.finds_entities else _word_accuracy, list(chain(*gold))

        def guess(random: Random) -> float:
            others = iter(shuffled(tags, random))
            return measure([list(islice(others, len(sentence))) for sentence in gold], predicted).value

        evidence = self._misnumbered(tags, list(chain(*predicted))) if sentences[0].is_order_assumed else ""
        return {self.metrics[0]: replace(measure(gold, predicted), guess=guess, misnumbered=evidence)}

    def _misnumbered(self, gold: list[str], predicted: list[str]) -> str:
        """Returns evidence that the data numbers its tags in another order than the model, or "" if there is none.

        A predicted I for a gold B is no such evidence: a model of the IOB1 scheme starts entities so.
        """
        pairs = zip(gold, predicted, strict=True)
        moved = misnumbering([(a, a if (a[0], b) == ("B", f"I{a[1:]}") else b) for a, b in pairs])
        return f"its {self.tags.index(moved[0])} is mostly on words that the source tags {moved[1]}" if moved else ""

    def tag_words(self, model: PreTrainedModel, sentences: Sequence[Sequence[str]]) -> list[list[str]]:
        """Predicts each word's tag, which is that of its first subword. Long sentences go in overlapping windows."""
        tokenizer = self.inputs.processor

        def ids(texts: list[str]) -> list[list[int]]:
            return tokenizer(texts, add_special_tokens=False, verbose=False).input_ids

        once, twice = ids(["the", "the the"])
        space = "" if twice == 2 * once else " "  # byte-level BPE marks the start of a word by the space before it
        framed = tokenizer("the").input_ids
        at = next(i for i in range(len(framed)) if framed[i : i + len(once)] == once)
        before, after = framed[:at], framed[at + len(once) :]
        room = self.inputs.limit - len(before) - len(after)
        step, unknown = max(1, 3 * room // 4), [tokenizer.unk_token_id or 0]

        windows: list[list[int]] = []
        places: list[list[tuple[int, int]]] = []  # for each word: its window, and its first subword's position there
        for words in sentences:
            tokens: list[int] = []
            firsts = []
            for pieces in ids([space + word for word in words]):
                firsts.append(len(tokens))
                tokens += pieces[:room] or unknown  # a tokenizer may drop a word whole, such as a soft hyphen
            last = max(0, len(tokens) - room)
            starts = [*range(0, last, step), last]
            central = [min(len(starts) - 1, max(0, round((first - room / 2) / step))) for first in firsts]
            places.append(
                [(len(windows) + k, len(before) + first - starts[k]) for first, k in zip(firsts, central, strict=True)]
            )
            windows += [before + tokens[start : start + room] + after for start in starts]
        chosen = self._top_classes(model, windows)
        return [[self.tags[chosen[window][position]] for window, position in words] for words in places]

    def _top_classes(self, model: PreTrainedModel, windows: list[list[int]]) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for numbers in self.inputs.batched(sorted(range(len(windows)), key=lambda i: len(windows[i]))):
            rows, options = {"input_ids": [windows[i] for i in numbers]}, {"return_tensors": "pt", "verbose": False}
            padded = self.inputs.processor.pad(rows, padding_side="right", return_attention_mask=True, **options)
            logits = Batch(dict(padded)).run(model).logits
            found.update(zip(numbers, logits.argmax(-1).tolist(), strict=True))
        return found

    def examples(self, model: PreTrainedModel, samples: Samples) -> list[tuple[str, str]]:
        if not self.inputs.reads_text:
            return []
        sentences, found = [re.findall(r"\w+|\S", text) for text in SENTENCES], []
        for text, words, tags in zip(SENTENCES, sentences, self.tag_words(model, sentences), strict=True):
            spans = entities(tags) if self.finds_entities else [(tag, i, i + 1) for i, tag in enumerate(tags)]
            named = [f"{' '.join(words[start:end])} ({kind})" for kind, start, end in spans]
            found.append((text, ", ".join(named) or "no entities"))
        return found

    def usage(self) -> tuple[list[str], list[str]]:
        if not self.inputs.reads_text:
            return super().usage()
        strategy = "first" if self.inputs.processor.is_fast else "simple"
        return ["from transformers import AutoTokenizer, pipeline"], [
            "tokenizer = AutoTokenizer.from_pretrained(model_id)",
            'tagger = pipeline("token-classification", model=model, tokenizer=tokenizer, device=model.device)',
            f'found = tagger("{SENTENCES[0]}", aggregation_strategy="{strategy}")',
            'print([(entity["word"], entity["entity_group"]) for entity in found])',
        ]


def _word_accuracy(gold: Sequence[Sequence[str]], predicted: Sequence[Sequence[str]]) -> Score:
    pairs = (zip(a, b, strict=True) for a, b in zip(gold, predicted, strict=True))
    matches = [[a.upper() == b.upper() for a, b in words] for words in pairs]
    return Score.of([(sum(words), len(words)) for words in matches], ratio_of_sums)
