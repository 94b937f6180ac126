"""Runs the calls of a vision-language model that bring only text, as every decode step does, head and all.

A call with an image goes to the model's own code. That runs the tower, merges its features into the embeddings, and
calls the language model, which has an engine of its own.
"""

import inspect
from copy import copy
from typing import Any, cast, get_args

from torch import Tensor
from transformers import DynamicCache
from transformers.utils import ModelOutput

from hfquant.architectures import language_model_of
from hfquant.engine.errors import UnsupportedError
from hfquant.engine.families import runner_class_for
from hfquant.engine.families.decoder import Decoder
from hfquant.engine.runner import Runner


class VisionLanguage(Runner):
    def __init__(self, model: Any) -> None:
        self.outer_config, self.trunk, self.language_model = model.config, model.model, language_model_of(model)
        super().__init__(self.language_model)
        if model.config.get_text_config() is not self.config:
            raise UnsupportedError("its language model has a config of its own")
        if model.config.model_type == "gemma3" and self.config.final_logit_softcapping:
            raise UnsupportedError("its config has a soft cap for the logits, which this class does not apply")
        self.decoder = cast(Decoder, runner_class_for(self.language_model)(self.language_model))
        returned = inspect.signature(type(model).forward).return_annotation
        self.decoder.lm_head, self.decoder.language_output = model.lm_head, (returned, *get_args(returned))[-1]
        towers = (module for module in self.trunk.children() if module is not self.language_model)
        self.delegated = [*towers, *self.decoder.delegated]
        names = ("image", "video", "audio") if model.config.model_type == "gemma4" else ()
        self.placeholders = {getattr(model.config, f"{name}_token_id") for name in names}  # it embeds them as padding

    def __call__(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: DynamicCache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        output_hidden_states: Any = None,
        token_type_ids: Tensor | None = None,
        mm_token_type_ids: Tensor | None = None,
    ) -> ModelOutput:
        for types in (token_type_ids, mm_token_type_ids):
            if types is not None and not (isinstance(types, Tensor) and types.is_cpu and not types.any()):
                raise UnsupportedError("some of its tokens are an image's")
        if (
            use_cache is None
            and getattr(self.outer_config, "use_cache", self.config.use_cache) != self.config.use_cache
        ):
            raise UnsupportedError("its two configs differ in use_cache")
        self._require_text(input_ids, position_ids, cache)
        arguments = input_ids, attention_mask, position_ids, cache, use_cache, logits_to_keep
        return self.decoder(*arguments, output_hidden_states=output_hidden_states)

    def step(self, input_ids: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Any, kept: int) -> Any:
        self._require_text(input_ids, positions, cache)
        return self.decoder.step(input_ids, mask, positions, cache, kept)

    def twin(self) -> "VisionLanguage":
        twin = copy(self)
        twin.decoder = self.decoder.twin()
        return twin

    def _require_text(self, input_ids: Any, position_ids: Tensor | None, cache: Any) -> None:
        if not isinstance(input_ids, Tensor) or not input_ids.is_cpu:
            raise UnsupportedError("input_ids is not a tensor on the CPU")
        if self.placeholders and not self.placeholders.isdisjoint(input_ids.flatten().tolist()):
            raise UnsupportedError("some of its tokens stand for an image or a sound")
        if position_ids is None and cache is not None and getattr(self.trunk, "rope_deltas", None) is not None:
            raise UnsupportedError("its positions go on from those of an earlier prompt")
