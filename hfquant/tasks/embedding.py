"""Models whose output is a vector for each text, image or clip."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hfquant.checkpoint.reader import read_json, sentence_modules
from hfquant.codec import PRECISIONS, EmbeddingCodec
from hfquant.data import Reader
from hfquant.data.columns import as_number
from hfquant.data.relevance import Collection
from hfquant.data.retrieval import read_retrieval
from hfquant.data.samples import Sample, Samples
from hfquant.tasks import ranking
from hfquant.tasks.base import EVALUATED, Batch, Task, class_name, is_ready, spread
from hfquant.tasks.inputs import Inputs, Text
from hfquant.tasks.metrics import rank_correlation
from hfquant.tasks.outputs import Outputs
from hfquant.tasks.pooling import SentenceHead, UnknownModuleError
from hfquant.tasks.scores import Score
from hfquant.tasks.search import SearchSettings

# For snippets whose library would choose by itself. On a Mac it takes mps, where there are no kernels.
CHOOSE_DEVICE = 'device = "cuda" if torch.cuda.is_available() else "cpu"'


class Embedding(Task):
    name = "embedding"
    pipeline_tag: str | None = "feature-extraction"
    metrics: tuple[str, ...] = ("spearman", *ranking.METRICS)
    labels_needed = ranking.LABELS_NEEDED

    def __init__(self, model: PreTrainedModel, inputs: Inputs, location: str | Path | None) -> None:
        super().__init__(model, inputs, location)
        self.sentence_folder = Path(location) if location and _has_pooling(location) else None
        self.head, self.search = self.make_head(), SearchSettings.read(self.sentence_folder)
        if self.sentence_folder and isinstance(inputs, Text):
            settings = self.sentence_folder / "sentence_bert_config.json"
            longest = read_json(settings).get("max_seq_length") if settings.is_file() else None
            inputs.max_tokens = min(inputs.max_tokens, longest or inputs.max_tokens)

    @classmethod
    def fits(cls, model: PreTrainedModel, location: str | Path | None) -> bool:
        if location and _has_pooling(location):
            return True
        is_bare = class_name(model).endswith("Model") and not class_name(model).endswith("HeadModel")
        return is_bare and hasattr(model, "base_model") and not getattr(model.config, "is_encoder_decoder", False)

    def make_head(self) -> Callable[[Tensor, Tensor], Tensor]:
        """From token states [samples, tokens, width] and their mask, to the vectors that are compared."""
        return SentenceHead(self.sentence_folder)

    def read(self, reader: Reader, data: object, splits: tuple[str, ...] = ("train",)) -> Samples:
        is_text = self.inputs.modality == "text"
        return read_retrieval(reader, data, splits) if is_text else super().read(reader, data, splits)

    def texts(self, samples: Samples) -> Samples:
        """Each text that is embedded, as a sample of its own, behind its prompt. Other inputs stay as they are."""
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
        """A corpus adds documents that no query was judged against, since an index holds those too."""
        if samples.corpus:
            documents = map(self.search.document, samples.corpus.values())
            samples = replace(samples, items=list(dict.fromkeys([*self.texts(samples).items, *documents])))
        return super().calibration_batches(samples, model, tokens)

    def encode(self, samples: Samples) -> Iterator[Batch]:
        return super().encode(self.texts(samples))

    def batch(self, samples: Sequence[Sample]) -> Batch:
        batch = super().batch([replace(sample, second=None) for sample in samples])
        if not self.search.pools_prompt and any(sample.prompt for sample in samples):
            batch.extras["prompt_tokens"] = torch.tensor([self._prompt_tokens(sample.prompt) for sample in samples])
        return batch

    def _prompt_tokens(self, prompt: str | None) -> int:
        """With any special token before the prompt, and without the one that the tokenizer ends a text with."""
        ids = self.inputs.processor(prompt).input_ids if prompt else []
        return len(ids) - (bool(ids) and ids[-1] in self.inputs.processor.all_special_ids)

    def outputs(self, model: PreTrainedModel, batch: Batch) -> Outputs:
        return self.pooled(Embedding.run(self, model, batch), batch)

    def used_module(self, model: PreTrainedModel) -> torch.nn.Module:
        """A sentence-transformers repo never runs its model's head, or its decoder."""
        if not self.sentence_folder:
            return model
        return model.get_encoder() if getattr(model.config, "is_encoder_decoder", False) else model.base_model

    def run(self, model: PreTrainedModel, batch: Batch) -> Any:
        if self.inputs.modality == "text" and hasattr(model, "get_text_features"):  # CLAP, or a pooled CLIP
            model = _TextTower(model)
        elif getattr(model.config, "is_encoder_decoder", False):
            model = model.get_encoder()
        else:
            model = model.base_model
        return batch.run(model)

    def pooled(self, result: Any, batch: Batch) -> Outputs:
        """One vector for each sample, pooled from the last hidden states unless the model has pooled them itself."""
        if isinstance(result, Tensor):
            return Outputs(vectors=result.float())
        states = result[0].float()
        if self.inputs.modality == "image" and getattr(result, "pooler_output", None) is not None:
            return Outputs(vectors=result.pooler_output.float().flatten(1))
        if states.ndim != 3:
            return Outputs(vectors=states.flatten(2).mean(2) if states.ndim > 3 else states)
        masks = [mask.to(states.device) for mask in batch.masks if mask.shape == states.shape[:2]]
        mask = masks[0] if masks else states.new_ones(states.shape[:2], dtype=torch.bool)
        prompts = batch.extras.get("prompt_tokens")  # [samples]
        pooled = mask if prompts is None else mask & (mask.cumsum(1) > prompts.to(mask.device)[:, None])
        return Outputs(vectors=self.head(states, pooled), states=states[mask])

    def embed(self, model: PreTrainedModel, samples: list[Sample]) -> Tensor:
        """[samples, width], in the order given. They run sorted by length, so that batches need little padding."""
        order = sorted(range(len(samples)), key=lambda i: len(str(samples[i].value)))
        batches = (self.batch([samples[i] for i in some]) for some in torch.tensor(order).split(self.inputs.batch_size))
        vectors = [Embedding.outputs(self, model, batch).vectors for batch in batches]
        return torch.cat(vectors)[torch.tensor(order).argsort()]  # type: ignore[arg-type]

    def measurable(self, samples: Samples) -> tuple[str, ...]:
        return ("spearman",) * bool(_scored_pairs(samples)) + ranking.measurable(Collection.of(samples))

    def why_unmeasurable(self, samples: Samples) -> str:
        reason = self.metrics and ranking.why_unmeasurable(samples, Collection.of(samples))
        return reason or super().why_unmeasurable(samples)

    def scores(self, model: PreTrainedModel, samples: Samples, codec: EmbeddingCodec | None = None) -> dict[str, Score]:
        return self.scores_of(partial(self.embed, model), samples, codec)

    def scores_of(
        self, embed: Callable[[list[Sample]], Tensor], samples: Samples, codec: EmbeddingCodec | None = None
    ) -> dict[str, Score]:
        """`scores`, for any runtime. `embed` gives the vectors of some samples, whose texts include any prompt."""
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
        """The nearest neighbour of a few samples among the rest."""
        items = [] if is_ready(samples) else self.inputs.arrange(samples.at_most(64))
        items = [Sample(s.value) for s in items if self.inputs.modality != "text" or len(s.value) < 120]
        if len(items) < 4:
            return []
        vectors = torch.nn.functional.normalize(self.embed(model, list(map(self.search.text, items))))
        best, which = (vectors @ vectors.T).fill_diagonal_(-1).max(1)
        describe, chosen = self.inputs.describe, map(items.index, spread(items))
        return [(f"Nearest to: {describe(items[i])}", f"{describe(items[which[i]])} ({best[i]:.3f})") for i in chosen]

    def usage(self) -> tuple[list[str], list[str]]:
        if self.sentence_folder is None:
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

    def __init__(self, model: PreTrainedModel, inputs: Inputs, location: str | Path | None) -> None:
        super().__init__(model, inputs, location)
        self.notes = (
            f"Fidelity is that of the transformer's token vectors, and not of the repo's final output: hfquant does "
            f"not reproduce its {_unknown_step(location)}.",
        )

    @classmethod
    def fits(cls, model: PreTrainedModel, location: str | Path | None) -> bool:
        return Embedding.fits(model, location) and _unknown_step(location) is not None

    def make_head(self) -> Callable[[Tensor, Tensor], Tensor]:
        return lambda states, mask: states[mask]

    def measurable(self, samples: Samples) -> tuple[str, ...]:
        return ()

    def examples(self, model: PreTrainedModel, samples: Samples) -> list[tuple[str, str]]:
        return []


class _TextTower(torch.nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, **arguments: Any) -> Tensor:
        features = self.model.get_text_features(**arguments)
        return features if isinstance(features, Tensor) else features.pooler_output


def _scored_pairs(samples: Samples) -> list[Sample]:
    """The pairs for a rank correlation, which takes two different scores. A corpus's judgements are only ranked."""
    pairs = [s for s in samples.at_most(2 * EVALUATED["text"]).items if s.second and as_number(s.label) is not None]
    return pairs if len({as_number(pair.label) for pair in pairs}) > 1 and not samples.corpus else []


def _stored(vectors: Tensor, codec: EmbeddingCodec | None) -> Iterator[tuple[str, Tensor]]:
    """The vectors as they are, then as each precision gives them back, with the prefix of its metrics' names."""
    yield "", vectors
    if codec:
        yield from ((f"{name}_", codec.decode(codec.encode(vectors, name), name)) for name in PRECISIONS)


def _once_each(embed: Callable[[list[Sample]], Tensor]) -> Callable[[list[Sample]], Tensor]:
    """`embed`, remembering each text's vector: rows repeat their query, and two metrics read the same passages."""
    known: dict[tuple[str, str], Tensor] = {}

    def remembering(samples: list[Sample]) -> Tensor:
        keys = [(sample.value, sample.prompt or "") for sample in samples]
        if new := {key: sample for key, sample in zip(keys, samples, strict=True) if key not in known}:
            known.update(zip(new, embed(list(new.values())), strict=True))
        return torch.stack([known[key] for key in keys])

    return remembering


def _unknown_step(location: str | Path | None) -> str | None:
    if not (location and sentence_modules(Path(location))[1:]):
        return None
    try:
        SentenceHead(Path(location))
    except UnknownModuleError as error:
        return str(error)
    return None


def _has_pooling(location: str | Path) -> bool:
    return any(kind == "Pooling" for kind, _ in sentence_modules(Path(location)))
