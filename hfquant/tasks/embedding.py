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
from hfquant.codec import EmbeddingCodec
from hfquant.data.columns import as_number
from hfquant.data.samples import Sample, Samples
from hfquant.tasks.base import EVALUATED, Batch, Task, class_name, is_ready, spread
from hfquant.tasks.inputs import Inputs, Text
from hfquant.tasks.metrics import rank_correlation
from hfquant.tasks.outputs import Outputs
from hfquant.tasks.pooling import SentenceHead, UnknownModuleError
from hfquant.tasks.scores import Score

# For snippets whose library would choose by itself. On a Mac it takes mps, where there are no kernels.
CHOOSE_DEVICE = 'device = "cuda" if torch.cuda.is_available() else "cpu"'


class Embedding(Task):
    name = "embedding"
    pipeline_tag: str | None = "feature-extraction"
    metrics: tuple[str, ...] = ("spearman",)
    labels_needed = "pairs of texts with a score for their similarity"

    def __init__(self, model: PreTrainedModel, inputs: Inputs, location: str | Path | None) -> None:
        super().__init__(model, inputs, location)
        self.sentence_folder = Path(location) if location and _has_pooling(location) else None
        self.head = self.make_head()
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

    def encode(self, samples: Samples) -> Iterator[Batch]:
        """The two texts of a pair are embedded separately, so each becomes a sample of its own."""
        if seconds := [Sample(sample.second) for sample in samples.items if sample.second]:
            samples = replace(samples, items=[*(Sample(sample.value) for sample in samples.items), *seconds])
        return super().encode(samples)

    def batch(self, samples: Sequence[Sample]) -> Batch:
        return super().batch([replace(sample, second=None) for sample in samples])

    def outputs(self, model: PreTrainedModel, batch: Batch) -> Outputs:
        return self.pooled(Embedding.run(self, model, batch), batch)

    def used_module(self, model: PreTrainedModel) -> torch.nn.Module:
        """A sentence-transformers repo never runs its model's head, or its decoder."""
        if not self.sentence_folder:
            return model
        return model.get_encoder() if getattr(model.config, "is_encoder_decoder", False) else model.base_model

    def run(self, model: PreTrainedModel, batch: Batch) -> Any:
        if self.inputs.modality == "text" and hasattr(model, "get_text_features"):  # one tower of a CLIP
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
        return Outputs(vectors=self.head(states, mask), states=states[mask])

    def embed(self, model: PreTrainedModel, samples: list[Sample]) -> Tensor:
        """[samples, width], in the order given. They run sorted by length, so that batches need little padding."""
        order = sorted(range(len(samples)), key=lambda i: len(str(samples[i].value)))
        batches = (self.batch([samples[i] for i in some]) for some in torch.tensor(order).split(self.inputs.batch_size))
        vectors = [Embedding.outputs(self, model, batch).vectors for batch in batches]
        return torch.cat(vectors)[torch.tensor(order).argsort()]  # type: ignore[arg-type]

    def measurable(self, samples: Samples) -> tuple[str, ...]:
        return ("spearman",) if len({as_number(pair.label) for pair in _scored_pairs(samples)}) > 1 else ()

    def scores(self, model: PreTrainedModel, samples: Samples, codec: EmbeddingCodec | None = None) -> dict[str, Score]:
        return self.scores_of(partial(self.embed, model), samples, codec)

    def scores_of(
        self, embed: Callable[[list[Sample]], Tensor], samples: Samples, codec: EmbeddingCodec | None = None
    ) -> dict[str, Score]:
        """`scores`, for any runtime. `embed` gives the vectors of some samples, whose texts include any prompt."""
        pairs = _scored_pairs(samples)
        left, right = (
            embed([Sample(text) for text in side]) for side in zip(*((p.value, p.second) for p in pairs), strict=True)
        )
        gold = torch.tensor([as_number(pair.label) for pair in pairs])
        return {"spearman": rank_correlation(torch.cosine_similarity(left, right), gold)}

    def examples(self, model: PreTrainedModel, samples: Samples) -> list[tuple[str, str]]:
        """The nearest neighbour of a few samples among the rest."""
        items = [] if is_ready(samples) else self.inputs.arrange(samples.at_most(64))
        items = [Sample(s.value) for s in items if self.inputs.modality != "text" or len(s.value) < 120]
        if len(items) < 4:
            return []
        vectors = torch.nn.functional.normalize(self.embed(model, items))
        best, which = (vectors @ vectors.T).fill_diagonal_(-1).max(1)
        describe, chosen = self.inputs.describe, map(items.index, spread(items))
        return [(f"Nearest to: {describe(items[i])}", f"{describe(items[which[i]])} ({best[i]:.3f})") for i in chosen]

    def usage(self) -> tuple[list[str], list[str]]:
        if self.sentence_folder is None:
            return super().usage()
        return ["import torch", "from sentence_transformers import SentenceTransformer"], [
            CHOOSE_DEVICE,
            "model = SentenceTransformer(model_id, device=device)",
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
    return [s for s in samples.at_most(2 * EVALUATED["text"]).items if s.second and as_number(s.label) is not None]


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
