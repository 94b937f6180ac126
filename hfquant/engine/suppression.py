"""Bans tokens cheaply in `generate`.

Whisper bans about ninety tokens at every step. transformers compares each with the whole vocabulary, which takes longer
than the engine takes for the step itself. The processors stay as transformers builds them: only their list is replaced.
"""

import math
from typing import Any

from torch import Tensor
from transformers import LogitsProcessorList, SuppressTokensAtBeginLogitsProcessor, SuppressTokensLogitsProcessor

from hfquant.engine.forward import StandIn
from hfquant.engine.understanding import is_library_code


class LeanProcessors(LogitsProcessorList):
    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        for processor in self:
            banned = _banned_by(processor, input_ids)
            if banned is None:
                scores = LogitsProcessorList([processor])(input_ids, scores, **kwargs)
            elif len(banned):
                known = banned[(banned >= 0) & (banned < scores.shape[-1])]
                scores = scores.index_fill(-1, known.to(scores.device).long(), -math.inf)
        return scores


def _banned_by(processor: Any, input_ids: Tensor) -> Tensor | None:
    """Returns the ids that a suppressing processor bans at this step, or None for any other kind of processor."""
    if type(processor) is SuppressTokensLogitsProcessor:
        return processor.suppress_tokens
    if type(processor) is SuppressTokensAtBeginLogitsProcessor:
        return processor.begin_suppress_tokens[: None if input_ids.shape[-1] == processor.begin_index else 0]
    return None


class EngineProcessors(StandIn):
    method = "_get_logits_processor"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        processors = self.__wrapped__(*args, **kwargs)
        replaced = LogitsProcessorList, SuppressTokensLogitsProcessor, SuppressTokensAtBeginLogitsProcessor
        is_stock = type(processors) is LogitsProcessorList and all(is_library_code(cls.__call__) for cls in replaced)
        return LeanProcessors(processors) if is_stock else processors
