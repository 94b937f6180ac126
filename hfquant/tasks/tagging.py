"""Token classifiers, which tag entities or parts of speech."""

from pathlib import Path

from transformers import PreTrainedModel

from hfquant.tasks.base import class_name
from hfquant.tasks.classification import Classification


class Tagging(Classification):
    name = "token classification"

    @classmethod
    def fits(cls, model: PreTrainedModel, location: str | Path | None) -> bool:
        return class_name(model).endswith("ForTokenClassification")
