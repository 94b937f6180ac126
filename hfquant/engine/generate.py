"""A lean loop for greedy and sampled `generate`.

A small model decodes a token in a few milliseconds, and streams its weights through the caches as it does, so the
Python between two steps runs cold and can add a third to them. transformers still prepares the call, builds its logits
processors and stopping criteria, and runs the prefill. Only its loop is replaced, through its `custom_generate`
argument. For any other kind of decoding, or anything unusual, its own loop runs, and still calls the engine.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    MaxLengthCriteria,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    StoppingCriteriaList,
)
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode

from hfquant.engine.errors import UnsupportedError
from hfquant.engine.families import runner_class_for
from hfquant.engine.families.decoder import Decoder
from hfquant.engine.families.vision_language import VisionLanguage
from hfquant.engine.forward import EngineForward, StandIn, require_plain_inference
from hfquant.engine.understanding import is_library_code

# What the loop stands in for, or calls. A model or a user that changes one of these gets transformers' loop.
REPLACED = ("_sample", "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
LOOP_ARGUMENTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", "cache"}
PROMPT_EMBEDDINGS = {"inputs_embeds", "per_layer_inputs"}
OTHER_LOOPS = ("custom_generate", "assistant_model", "synced_gpus", "tokenizer")  # `tokenizer` would not be passed on


class _DeclinedError(Exception):
    """The lean loop cannot serve this call. It is raised before any token has been generated or streamed."""


class EngineGenerate(StandIn):
    """Stands in for a decoder's `generate`, and runs the lean loop when the call allows it."""

    method = "generate"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) <= 1 and all(kwargs.get(name) is None for name in OTHER_LOOPS) and self._is_stock():
            streamer = kwargs.get("streamer")

            def loop(
                model: Any,
                input_ids: Tensor,
                logits_processor: LogitsProcessorList,
                stopping_criteria: StoppingCriteriaList,
                generation_config: GenerationConfig,
                **model_kwargs: Any,
            ) -> Any:
                _require_plain_sampling(model, generation_config, model_kwargs)
                sampler = Sampler(generation_config, logits_processor, stopping_criteria, streamer)
                return _generate(model, input_ids, sampler, model_kwargs)

            try:
                return self.__wrapped__(*args, **kwargs | {"custom_generate": loop, "streamer": None})
            except _DeclinedError:
                pass
        return self.__wrapped__(*args, **kwargs)

    def _is_stock(self) -> bool:
        model = self.model
        if torch.compiler.is_compiling() or model._forward_hooks or model._forward_pre_hooks or model.training:
            return False
        if model.device.type != "cpu":
            return False
        for name in ("generate", *REPLACED):
            method = getattr(type(model), name, None)
            if method is None or not is_library_code(method):
                return False
            # Gemma's vision-language models have their own, which only keeps token types to the prefill.
            if method is not getattr(GenerationMixin, name) and not (
                name == "prepare_inputs_for_generation" and runner_class_for(model) is VisionLanguage
            ):
                return False
        return isinstance(vars(model).get("forward"), EngineForward) and not vars(model).keys() & REPLACED


def _require_plain_sampling(model: Any, config: GenerationConfig, model_kwargs: dict[str, Any]) -> None:
    try:
        require_plain_inference()
    except UnsupportedError:
        raise _DeclinedError from None
    is_sampling = config.get_generation_mode() in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
    given = {name for name, value in model_kwargs.items() if value is not None}
    if runner_class_for(model) is VisionLanguage:  # its further arguments describe the prompt's images
        given -= inspect.signature(model.forward).parameters.keys() - LOOP_ARGUMENTS - PROMPT_EMBEDDINGS
    is_usual = given <= LOOP_ARGUMENTS and "cache" in given and config.use_cache and not config.token_healing
    if not (is_sampling and is_usual) or config.output_attentions or config.output_hidden_states:
        raise _DeclinedError
    if getattr(config, "is_assistant", False):
        raise _DeclinedError
    if not isinstance(model.forward.current_verdict().runner, Decoder | VisionLanguage):
        raise _DeclinedError


class Sampler:
    """Chooses each step's tokens from its logits, and decides when to stop, exactly as transformers' loop does."""

    def __init__(
        self, config: GenerationConfig, processors: LogitsProcessorList, criteria: StoppingCriteriaList, streamer: Any
    ) -> None:
        if any(len(inspect.signature(processor.__call__).parameters) > 2 for processor in processors):
            raise _DeclinedError
        self.config, self.streamer = config, streamer
        self.processors = list(map(_in_place, processors))
        self.criteria = list(criteria)
        has_eos = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self.pad = int(config._pad_token_tensor) if has_eos else None
        self.eos_ids = {id(c): set(c.eos_token_id.flatten().tolist()) for c in criteria if type(c) is EosTokenCriteria}
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        callbacks = (*processors, *criteria, *([] if streamer is None else [streamer]))
        self.runs_users_code = not all(map(_is_self_contained, callbacks))

    def choose(self, input_ids: Tensor, scores: Tensor, finished: list[bool]) -> list[int]:
        """Returns each sequence's next token. `scores` is [batch, vocabulary], and may be changed in place."""
        if self.logits is not None:
            self.logits += (scores,)
        if self.logits is not None and self.processors:
            scores = scores.clone()
        for processor in self.processors:
            scores = processor(input_ids, scores)
        if self.scores is not None:
            self.scores += (scores,)
        if self.config.do_sample:
            tokens = torch.multinomial(scores.softmax(-1), 1).view(-1).tolist()
        else:  # NumPy's argmax is vectorised, and breaks ties as torch's does
            tokens = scores.float().numpy().argmax(-1).tolist()
        return [self.pad if done and self.pad is not None else t for t, done in zip(tokens, finished, strict=True)]

    def update(self, input_ids: Tensor, tokens: list[int], finished: list[bool]) -> list[bool]:
        """Streams the new tokens, and returns whether each sequence is now finished."""
        length = input_ids.shape[1]
        for criterion in self.criteria:
            if id(criterion) in self.eos_ids:
                stops = [token in self.eos_ids[id(criterion)] for token in tokens]
            elif type(criterion) is MaxLengthCriteria and length <= (criterion.max_position_embeddings or length):
                stops = [length >= criterion.max_length] * len(tokens)
            else:
                stops = torch.as_tensor(criterion(input_ids, self.scores)).expand(len(tokens)).tolist()
            finished = [bool(done or stop) for done, stop in zip(finished, stops, strict=True)]
        if self.streamer is not None:
            self.streamer.put(torch.tensor(tokens))
        return finished


def _is_self_contained(callback: Any) -> bool:
    """Whether a callback is transformers' own, and holds no function or model that could change the running model."""
    return type(callback).__module__.startswith("transformers.") and not any(
        callable(value) and name != "tokenizer" for name, value in vars(callback).items()
    )


def _in_place(processor: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns the processor, or for a minimum length an in-place one: transformers' makes four passes to ban EOS."""
    if type(processor) is MinLengthLogitsProcessor:
        min_length = processor.min_length
    elif type(processor) is MinNewTokensLengthLogitsProcessor:
        min_length = processor.prompt_length_to_skip + processor.min_new_tokens
    else:
        return processor
    eos_ids = processor.eos_token_id.flatten().tolist()

    def ban_eos(input_ids: Tensor, scores: Tensor) -> Tensor:
        values = scores.numpy()
        for end in eos_ids if input_ids.shape[1] < min_length else ():
            if 0 <= end < values.shape[1]:
                values[:, end] = -np.inf
        return scores

    return ban_eos


def _generate(model: Any, input_ids: Tensor, sampler: Sampler, model_kwargs: dict[str, Any]) -> Any:
    if sampler.streamer is not None:
        sampler.streamer.put(input_ids)
    logits = model._prefill(input_ids, sampler.config, model_kwargs).logits
    verdict = model.forward.verdict  # a vision-language model's own code runs a prompt with images, and no later step
    if verdict is not None and model.forward.last_refusal and not isinstance(verdict.runner, VisionLanguage):
        verdict = None
    cache, mask, positions = map(model_kwargs.get, ("cache", "attention_mask", "position_ids"))
    sequences, finished = input_ids.long().numpy(), [False] * len(input_ids)
    while True:
        tokens = sampler.choose(input_ids, logits[:, -1].float(), finished)
        column = np.array(tokens, np.int64)[:, None]
        input_ids = torch.from_numpy(sequences := np.concatenate([sequences, column], 1))
        if all(finished := sampler.update(input_ids, tokens, finished)):
            break
        mask = None if mask is None else torch.nn.functional.pad(mask, (0, 1), value=1)
        positions = None if positions is None else torch.from_numpy(positions.numpy()[..., -1:] + 1)
        # Only a user's own callback can change the model between two steps. Then each step is an ordinary call.
        trusted = None if verdict is None or sampler.runs_users_code else verdict.runner
        logits = _step(model, trusted, torch.from_numpy(column), mask, positions, cache)
    if sampler.streamer is not None:
        sampler.streamer.end()
    if not sampler.config.return_dict_in_generate:
        return input_ids.clone()
    extras = {"scores": sampler.scores, "logits": sampler.logits, "cache": cache}
    return GenerateDecoderOnlyOutput(sequences=input_ids.clone(), **extras)


def _step(model: Any, runner: Any, ids: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Any) -> Tensor:
    if runner is not None:
        try:
            return runner.step(ids, mask, positions, cache, 1)["logits"]
        except UnsupportedError:
            pass
    arguments = {"attention_mask": mask, "position_ids": positions, "cache": cache}
    return model(input_ids=ids, **arguments, use_cache=True, return_dict=True).logits
