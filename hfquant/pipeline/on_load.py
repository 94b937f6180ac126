"""Quantizes a float model as it loads: `from_pretrained(name, quantization_config=HfquantConfig(...))`."""

from typing import Any

from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer

from hfquant.loader import internals
from hfquant.pipeline.in_memory import quantize_in_place
from hfquant.targets.recipes import load_recipe


class OnLoadQuantizer(HfQuantizer):
    """Lets the float model load, then quantizes it, which replaces this object with a CheckpointQuantizer."""

    is_trainable = True

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        load_recipe(self.quantization_config.recipe)  # a bad recipe is refused before the weights are read

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        self.remove_quantization_config(model)
        config = self.quantization_config
        # Calibration loads the tokenizer, which must come from the same revision, with the same token.
        quantize_in_place(model, config.recipe, config.calibration, internals.hub_arguments_of_current_load())
        return model
