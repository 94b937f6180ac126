"""Models with one output: cross-encoders, which score how well a passage answers a query, and regression models."""

from dataclasses import replace

import torch
from torch import nn
from transformers import PreTrainedModel

from hfquant.data import Reader
from hfquant.data.built_in import built_in_pairs
from hfquant.data.retrieval.relevance import Collection
from hfquant.data.retrieval.rows import read_retrieval
from hfquant.data.samples import Sample, Samples
from hfquant.tasks.base import Batch
from hfquant.tasks.inputs.modalities import Inputs
from hfquant.tasks.inputs.sentence_text import SentenceText
from hfquant.tasks.labelling.classification import Classification
from hfquant.tasks.metrics import ranking
from hfquant.tasks.metrics.scores import Score
from hfquant.tasks.retrieval.candidates import with_candidates
from hfquant.tasks.retrieval.embedding import CHOOSE_DEVICE

CROSS_ENCODER_SETTINGS = ("sentence_transformers", "sbert_ce_default_activation_function")  # in config.json
EXAMPLES = 4  # pairs on the card: the first built-in query's


class Reranking(Classification):
    name = "reranking"
    heads = ("ForSequenceClassification",)
    labels_needed = ranking.LABELS_NEEDED

    @classmethod
    def fits(cls, model: PreTrainedModel, modules: list[str]) -> bool:
        return super().fits(model, modules) and model.config.num_labels == 1

    def __init__(self, model: PreTrainedModel, inputs: Inputs) -> None:
        super().__init__(model, inputs)
        self.metrics = (*self.metrics, *ranking.METRICS)
        self.reads_pairs = inputs.reads_text and self._is_cross_encoder()

    def _is_cross_encoder(self) -> bool:
        """Whether the model scores pairs of texts, which few configs say.

        It is assumed to, unless it is marked as a regression, names its output, or has a reward model's chat template.
        """
        if isinstance(self.inputs, SentenceText) or any(
            getattr(self.config, name, None) for name in CROSS_ENCODER_SETTINGS
        ):
            return True
        is_regression = self.config.problem_type == "regression" or self.config.id2label != {0: "LABEL_0"}
        return not (is_regression or getattr(self.inputs.processor, "chat_template", None))

    def read(self, reader: Reader, data: object, splits: tuple[str, ...] = ("train",)) -> Samples:
        samples = read_retrieval(reader, data, splits, by_name=self.reads_pairs)
        return samples if "train" in splits else samples.noting(*with_candidates(samples)[1])

    def _with_negatives(self, samples: Samples) -> Samples:
        """Replaces a corpus's judged pairs, which are nearly all relevant, by each query's BM25 candidates."""
        return (
            replace(samples, items=_pairs(with_candidates(samples)[0]) or samples.items) if samples.corpus else samples
        )

    def batches(self, samples: Samples, model: nn.Module) -> list[Batch]:
        """Batches the pairs that the model would see in use."""
        is_probe = samples.built_in and self.reads_pairs
        return super().batches(built_in_pairs() if is_probe else self._with_negatives(samples), model)

    def calibration_batches(self, samples: Samples, model: nn.Module, tokens: int) -> list[Batch]:
        return super().calibration_batches(self._with_negatives(samples), model, tokens)

    def describe(self, samples: Samples, batches: list[Batch]) -> str:
        if not batches[0].samples[0].second:
            return super().describe(samples, batches)
        name = built_in_pairs().name if samples.built_in else samples.name
        return f"{sum(batch.size for batch in batches):,} pairs from {name}"

    def _correlated(self, samples: Samples) -> tuple[str, ...]:
        """Returns ("spearman",) if the samples have scores to correlate with. A BEIR corpus is only ranked."""
        return () if samples.corpus or super().why_unmeasurable(samples) else ("spearman",)

    def measurable(self, samples: Samples) -> tuple[str, ...]:
        return self._correlated(samples) + ranking.measurable(with_candidates(samples)[0])

    def why_unmeasurable(self, samples: Samples) -> str:
        reason = ranking.why_unmeasurable(samples, with_candidates(samples)[0]) or super().why_unmeasurable(samples)
        return reason or f"Give --eval-data {self.labels_needed}."  # scored pairs allow spearman alone

    def scores(self, model: PreTrainedModel, samples: Samples) -> dict[str, Score]:
        found = super().scores(model, samples) if self._correlated(samples) else {}
        collection, _ = with_candidates(samples)
        if not ranking.measurable(collection):
            return found
        pairs, scored = _pairs(collection), dict[Sample, float]()
        for batch in self.encode(Samples(samples.name, list(dict.fromkeys(pairs)))):
            scored |= dict(zip(batch.samples, self.outputs(model, batch).scores.tolist(), strict=True))  # type: ignore[union-attr]
        counts = [len(query.candidates or ()) for query in collection.queries]
        return found | ranking.scores(collection, torch.tensor([scored[pair] for pair in pairs]).split(counts))

    def examples(self, model: PreTrainedModel, samples: Samples) -> list[tuple[str, str]]:
        if not self.reads_pairs:
            return super().examples(model, samples)
        pairs = built_in_pairs().items[:EXAMPLES]
        return [(self.inputs.describe(pair), f"{self.logits(model, self.batch([pair])).max():.3f}") for pair in pairs]

    def usage(self) -> tuple[list[str], list[str]]:
        if not self.reads_pairs:
            return super().usage()
        return ["import torch", "from transformers import AutoTokenizer"], [
            "tokenizer = AutoTokenizer.from_pretrained(model_id)",
            'query = "When does the ferry leave?"',
            'passages = ["The ferry leaves at noon.", "Bicycles travel free on the ferry.", "Yeast makes bread rise."]',
            "with torch.no_grad():",
            *self._scoring_statements(),
            "for score, passage in sorted(zip(scores, passages), reverse=True):",
            '    print(f"{score:6.2f}  {passage}")',
        ]

    def _scoring_statements(self) -> list[str]:
        if self.inputs.batch_size == 1:  # the model cannot take padding
            return [
                '    pairs = [tokenizer(query, passage, truncation=True, return_tensors="pt") for passage in passages]',
                "    scores = [model(**pair).logits.item() for pair in pairs]",
            ]
        return [
            "    queries = [query] * len(passages)",
            '    pairs = tokenizer(queries, passages, padding=True, truncation=True, return_tensors="pt")',
            "    scores = model(**pairs).logits[:, 0].tolist()",
        ]


class ModularReranking(Reranking):
    """A `CrossEncoder` whose score comes from modules after its transformer.

    Those pool an encoder's states and project them, or compare a language model's logits for yes and no.
    """

    inputs: SentenceText

    def __init__(self, model: PreTrainedModel, inputs: Inputs) -> None:
        super().__init__(model, inputs)
        self.metrics, self.reads_pairs, self.labels_whole_input = ranking.METRICS, inputs.reads_text, False

    def used_module(self, model: PreTrainedModel) -> nn.Module:
        return model.base_model if self.inputs.sentence.runs_trunk else model

    def run(self, model: PreTrainedModel, batch: Batch) -> torch.Tensor:
        sentence = self.inputs.sentence
        return batch.run(sentence.around(self.used_module(model), prompt=sentence.default_prompt))["scores"]

    def logits(self, model: PreTrainedModel, batch: Batch) -> torch.Tensor:
        return self.run(model, batch).reshape(batch.size, -1)

    def usage(self) -> tuple[list[str], list[str]]:
        return ["import torch", "from sentence_transformers import CrossEncoder"], [
            CHOOSE_DEVICE,
            "model = CrossEncoder(model_id, device=device)",
            'print(model.predict([("When does the ferry leave?", "The ferry leaves at noon.")]))',
        ]


def _pairs(collection: Collection) -> list[Sample]:
    return [Sample(query.text, collection.documents[i]) for query in collection.queries for i in query.candidates or ()]
