"""Cross-encoders, which score how well a passage answers a query."""

from pathlib import Path

from transformers import PreTrainedModel

from hfquant.tasks.base import class_name
from hfquant.tasks.classification import Classification


class Reranking(Classification):
    name = "reranking"

    @classmethod
    def fits(cls, model: PreTrainedModel, location: str | Path | None) -> bool:
        return class_name(model).endswith("ForSequenceClassification") and model.config.num_labels == 1
