"""Models whose output is a vector for each text, image or clip."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hfquant.codec import PRECISIONS, EmbeddingCodec
from hfquant.data import Reader
from hfquant.data.columns import as_number
from hfquant.data.retrieval.relevance import Collection
from hfquant.data.retrieval.rows import read_retrieval
from hfquant.data.samples import Sample, Samples
from hfquant.source.texts import overlong_text
from hfquant.tasks.base import EVALUATED, Batch, Task, Tower, class_name, is_ready, spread
from hfquant.tasks.inputs.modalities import Inputs, Text
from hfquant.tasks.inputs.sentence_text import shared_prompt
from hfquant.tasks.metrics import ranking
from hfquant.tasks.metrics.basic import rank_correlation
from hfquant.tasks.metrics.scores import Score
from hfquant.tasks.outputs import Outputs
from hfquant.tasks.retrieval.search import SearchSettings

if TYPE_CHECKING:
    from hfquant.source.sentence_model import SentenceModel

LONGEST = 2048  # the most tokens of the long probe text, since attention's cost is quadratic in the length
# For snippets whose library would choose by itself. On a Mac it takes mps, where there are no kernels.
CHOOSE_DEVICE = 'device = "cuda" if torch.cuda.is_available() else "cpu"'


class Embedding(Task):
    name = "embedding"
    pipeline_tag: str | None = "feature-extraction"
    metrics: tuple[str, ...] = ("spearman", *ranking.METRICS)
    labels_needed = ranking.LABELS_NEEDED

    def __init__(self, model: PreTrainedModel, inputs: Inputs, sentence: "SentenceModel | None" = None) -> None:
        """Vectors come from the sentence-transformers model `sentence`, or with None from mean pooling."""
        super().__init__(model, inputs)
        self.sentence, self.search = sentence, SearchSettings.of(sentence)
        self.has_modules = bool(inputs.client and "Pooling" in dict(inputs.client.modules))
        self.parts = ("long",) if inputs.reads_text else ()
        if isinstance(inputs, Text):
            inputs.joins_pairs = False

    @classmethod
    def fits(cls, model: PreTrainedModel, modules: list[str]) -> bool:
        if "Pooling" in modules:
            return True
        is_bare = class_name(model).endswith("Model") and not class_name(model).endswith("HeadModel")
        return is_bare and hasattr(model, "base_model") and not getattr(model.config, "is_encoder_decoder", False)

    def head(self, states: Tensor, mask: Tensor) -> Tensor:
        """Pools token states [samples, tokens, width], under their mask, into the vectors that are compared."""
        if self.sentence:
            features = {"token_embeddings": states, "attention_mask": mask.long()}
            return self.sentence.run_head(features)["sentence_embedding"]
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)

    def read(self, reader: Reader, data: object, splits: tuple[str, ...] = ("train",)) -> Samples:
        is_text = self.inputs.modality == "text"
        return read_retrieval(reader, data, splits) if is_text else super().read(reader, data, splits)

    def texts(self, samples: Samples) -> Samples:
        """Returns a sample for each text to embed, with its prompt in front. Images and clips are left as they are."""
        items, search = [sample for sample in samples.items if not sample.ids], self.search
        if seconds := [Sample(sample.second) for sample in items if sample.second]:
            items = [*(Sample(sample.value) for sample in items), *seconds]
        if search.default_prompt and items and isinstance(items[0].value, str):
            items = [search.text(sample) for sample in self.inputs.arrange(replace(samples, items=items))]
            samples = replace(samples, built_in=False)  # its paragraphs are split already
        judged = [sample for sample in samples.items if sample.ids]
        items += map(search.query, dict.fromkeys(sample.value for sample in judged))
        items += map(search.document, dict.fromkeys(str(sample.second) for sample in judged))
        return replace(samples, items=items)

    def calibration_batches(self, samples: Samples, model: torch.nn.Module, tokens: int) -> list[Batch]:
        """Calibrates on a corpus's unjudged documents too, since a search index would hold them."""
        if samples.corpus:
            documents = map(self.search.document, samples.corpus.values())
            samples = replace(samples, items=list(dict.fromkeys([*self.texts(samples).items, *documents])))
        return super().calibration_batches(samples, model, tokens)

    def encode(self, samples: Samples) -> Iterator[Batch]:
        """Yields batches whose texts share one prompt, as in one call to sentence-transformers."""
        texts = self.texts(samples)
        for prompt in dict.fromkeys(sample.prompt or "" for sample in texts.items):
            yield from super().encode(replace(texts, items=[s for s in texts.items if (s.prompt or "") == prompt]))

    def batch(self, samples: Sequence[Sample]) -> Batch:
        return super().batch([replace(sample, second=None) for sample in samples])

    def probe_batches(self, samples: Samples) -> list[Batch]:
        """Returns one text of twice the model's limit, to check that the client truncates it as the source's does."""
        if not self.inputs.reads_text:
            return []
        task = self.at_full_length()
        text = self.search.text(Sample(overlong_text(self.inputs.processor, cast(Text, task.inputs).limit)))
        return [replace(task.batch([text]), part="long")]

    def at_full_length(self) -> "Embedding":
        """Returns a copy of this task that truncates where the client does, up to LONGEST, and not at 512 tokens."""
        task, inputs = copy(self), copy(cast(Text, self.inputs))
        stated = self.sentence.max_length if self.sentence else inputs.processor.model_max_length
        task.inputs, inputs.max_tokens = inputs, min(stated or LONGEST, LONGEST)
        return task

    def outputs(self, model: PreTrainedModel, batch: Batch) -> Outputs:
        if not (self.sentence and isinstance(model, PreTrainedModel)):
            return self.pooled(Embedding.run(self, model, batch), batch)
        prompt = shared_prompt(batch.samples)
        features = batch.run(self.sentence.around(self.used_module(model), self.inputs.modality, prompt))
        states, mask = features.get("token_embeddings"), features.get("attention_mask")
        if states is not None:
            states = (
                states[mask.bool()] if mask is not None and mask.shape == states.shape[:2] else states.flatten(0, 1)
            )
        return Outputs(vectors=features["sentence_embedding"], states=states)

    def used_module(self, model: PreTrainedModel) -> torch.nn.Module:
        """Returns the trunk or encoder of a sentence-transformers repo, which runs no head or decoder, or `model`."""
        if not self.has_modules:
            return model
        return model.get_encoder() if getattr(model.config, "is_encoder_decoder", False) else model.base_model

    def run(self, model: PreTrainedModel, batch: Batch) -> Any:
        if self.inputs.modality == "text" and hasattr(model, "get_text_features"):  # CLAP, or a pooled CLIP
            model = Tower(model, "get_text_features")
        elif getattr(model.config, "is_encoder_decoder", False):
            model = model.get_encoder()
        else:
            model = model.base_model
        return batch.run(model)

    def pooled(self, result: Any, batch: Batch) -> Outputs:
        """Returns one vector for each sample, pooled from the last hidden states unless the model has pooled them."""
        if isinstance(result, Tensor):
            return Outputs(vectors=result.float())
        states = result[0].float()
        if self.inputs.modality == "image" and getattr(result, "pooler_output", None) is not None:
            return Outputs(vectors=result.pooler_output.float().flatten(1))
        if states.ndim != 3:
            return Outputs(vectors=states.flatten(2).mean(2) if states.ndim > 3 else states)
        masks = [mask.to(states.device) for mask in batch.masks if mask.shape == states.shape[:2]]
        mask = masks[0] if masks else states.new_ones(states.shape[:2], dtype=torch.bool)
        return Outputs(vectors=self.head(states, mask), states=states[mask])

    def embed(self, model: PreTrainedModel, samples: list[Sample]) -> Tensor:
        """Returns the vectors as [samples, width], in the order given. Batches are sorted by length, to pad little."""
        order = sorted(range(len(samples)), key=lambda i: (samples[i].prompt or "", len(str(samples[i].value))))
        by_prompt = (torch.tensor(list(same)) for _, same in groupby(order, lambda i: samples[i].prompt or ""))
        rows = (some for same in by_prompt for some in same.split(self.inputs.batch_size))
        vectors = [Embedding.outputs(self, model, self.batch([samples[i] for i in some])).vectors for some in rows]
        return torch.cat(vectors)[torch.tensor(order).argsort()]  # type: ignore[arg-type]

    def measurable(self, samples: Samples) -> tuple[str, ...]:
        return ("spearman",) * bool(_scored_pairs(samples)) + ranking.measurable(Collection.of(samples))

    def why_unmeasurable(self, samples: Samples) -> str:
        reason = self.metrics and ranking.why_unmeasurable(samples, Collection.of(samples))
        return reason or super().why_unmeasurable(samples)

    def scores(self, model: PreTrainedModel, samples: Samples, codec: EmbeddingCodec | None = None) -> dict[str, Score]:
        """With a `codec`, adds the scores at each of its precisions, under names such as `binary_ndcg`."""
        return self.scores_of(partial(self.embed, model), samples, codec)

    def scores_of(
        self, embed: Callable[[list[Sample]], Tensor], samples: Samples, codec: EmbeddingCodec | None = None
    ) -> dict[str, Score]:
        """Does the work of `scores` for any runtime. `embed` returns the vectors of samples that include any prompt."""
        found: dict[str, Score] = {}
        collection = Collection.of(samples)
        if ranking.measurable(collection):
            embed = _once_each(embed)
            queries = embed([self.search.query(query.text) for query in collection.queries])
            for prefix, index in _stored(embed(list(map(self.search.document, collection.documents))), codec):
                ranked = ranking.scores(collection, self.search.similarities(queries, index))
                found |= {prefix + name: score for name, score in ranked.items()}
        if pairs := _scored_pairs(samples):
            firsts = embed([self.search.text(Sample(pair.value)) for pair in pairs])
            seconds = embed([self.search.text(Sample(pair.second)) for pair in pairs])
            gold = torch.tensor([as_number(pair.label) for pair in pairs])
            for prefix, stored in _stored(seconds, codec):
                found[f"{prefix}spearman"] = rank_correlation(torch.cosine_similarity(firsts, stored), gold)
        return found

    def examples(self, model: PreTrainedModel, samples: Samples) -> list[tuple[str, str]]:
        """Returns the nearest neighbour of a few samples among the rest."""
        items = [] if is_ready(samples) else self.inputs.arrange(samples.at_most(64))
        items = [Sample(s.value) for s in items if self.inputs.modality != "text" or len(s.value) < 120]
        if len(items) < 4:
            return []
        vectors = torch.nn.functional.normalize(self.embed(model, list(map(self.search.text, items))))
        best, which = (vectors @ vectors.T).fill_diagonal_(-1).max(1)
        describe, chosen = self.inputs.describe, map(items.index, spread(items))
        return [(f"Nearest to: {describe(items[i])}", f"{describe(items[which[i]])} ({best[i]:.3f})") for i in chosen]

    def usage(self) -> tuple[list[str], list[str]]:
        if not self.has_modules:
            return super().usage()
        imports = ["import torch", "from sentence_transformers import SentenceTransformer"]
        load = [CHOOSE_DEVICE, "model = SentenceTransformer(model_id, device=device)"]
        if self.search.query_prompt or self.search.document_prompt:
            return imports, [
                *load,
                'query = model.encode_query("When does the ferry leave?")',
                'documents = model.encode_document(["The ferry leaves at noon.", "The island has two hotels."])',
                "print(model.similarity(query, documents))",
            ]
        return imports, [
            *load,
            'vectors = model.encode(["The ferry leaves at noon.", "The boat sails at twelve."])',
            "print(model.similarity(vectors, vectors))",
        ]

    def usage_result(self, call: str) -> list[str]:
        if hasattr(self.config, "vision_config") and self.inputs.modality == "text":
            call = "model.get_text_features(**inputs)"
        return super().usage_result(call)


class TokenEmbedding(Embedding):
    """A sentence-transformers repo whose last steps hfquant does not reproduce, such as ColBERT or a custom module.

    What is compared is then the transformer's vector for each token, which all those steps start from. The card says
    so, and the model gets no task metric and no ranges for the codec, since both need its final vectors.
    """

    name = "token embedding"
    metrics = ()

    def __init__(self, model: PreTrainedModel, inputs: Inputs, step: str) -> None:
        super().__init__(model, inputs)
        self.step = step
        self.notes = (
            f"Fidelity is that of the transformer's token vectors, and not of the repo's final output: hfquant does "
            f"not reproduce its {step}.",
        )

    def head(self, states: Tensor, mask: Tensor) -> Tensor:
        return states[mask]

    def measurable(self, samples: Samples) -> tuple[str, ...]:
        return ()

    def examples(self, model: PreTrainedModel, samples: Samples) -> list[tuple[str, str]]:
        return []


def _scored_pairs(samples: Samples) -> list[Sample]:
    """Returns the scored pairs for Spearman's correlation: none if all scores are equal, or for a BEIR corpus."""
    pairs = [s for s in samples.at_most(2 * EVALUATED["text"]).items if s.second and as_number(s.label) is not None]
    return pairs if len({as_number(pair.label) for pair in pairs}) > 1 and not samples.corpus else []


def _stored(vectors: Tensor, codec: EmbeddingCodec | None) -> Iterator[tuple[str, Tensor]]:
    """Yields (prefix of the metrics' names, vectors): unchanged first, then after each of the codec's precisions."""
    yield "", vectors
    if codec:
        yield from ((f"{name}_", codec.decode(codec.encode(vectors, name), name)) for name in PRECISIONS)


def _once_each(embed: Callable[[list[Sample]], Tensor]) -> Callable[[list[Sample]], Tensor]:
    """Wraps `embed` in a cache of each text's vector, since queries repeat and two metrics share passages."""
    known: dict[tuple[str, str], Tensor] = {}

    def remembering(samples: list[Sample]) -> Tensor:
        keys = [(sample.value, sample.prompt or "") for sample in samples]
        if new := {key: sample for key, sample in zip(keys, samples, strict=True) if key not in known}:
            known.update(zip(new, embed(list(new.values())), strict=True))
        return torch.stack([known[key] for key in keys])

    return remembering


def missing_step(sentence: "SentenceModel", modality: str) -> str | None:
    """Names what keeps a sentence-transformers repo from giving one vector for such an input, or returns None."""
    if not {modality, "message"} & sentence.transformer.modality_config.keys():
        return f"reading of {modality} inputs"
    gives_vectors = sentence.pooling or sentence.transformer.module_output_name == "sentence_embedding"
    return None if gives_vectors and sentence.runs_trunk else "vector for each token"
