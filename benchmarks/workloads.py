"""The calls that are timed, as a user would write them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from runtimes import LlamaCpp
from torch import Tensor
from transformers import DynamicCache
from turns import Call

from hfquant.data.samples import Sample
from hfquant.workbench.source_model import SourceModel

SHORT_TEXT = "The ferry leaves at noon today."  # 9 tokens for BERT
PROMPT, DECODED = 512, 32  # tokens


class Workload(NamedTuple):
    prepare: Callable[[Any], Call]  # from a model to the call to time; what it does first is not timed
    description: str
    tokens: int | None = None  # that one call processes, for a language model


def workloads_of(source: SourceModel, depth: int) -> dict[str, Workload]:
    """Returns the model's workloads by name. `depth` is the number of cached tokens in "long decode"."""
    if source.config.model_type == "whisper":
        if not (clips := clips_of(source)):
            raise SystemExit("Whisper needs --eval-data, a folder of English speech.")
        return {"one clip": Workload(lambda model: Call(partial(transcribe, model, clips[0])), "a whole transcript")}
    return _generation(source, depth) if source.task.name == "text generation" else _forward_passes(source)


def _forward_passes(source: SourceModel) -> dict[str, Workload]:
    task, samples = source.task, source.evaluation_samples
    many = task.timed_batch(samples, task.inputs.batch_size)
    one = task.batch([Sample(SHORT_TEXT)]) if task.inputs.reads_text else task.timed_batch(samples, 1)

    def workload(arguments: dict[str, Tensor]) -> Workload:
        shape = " × ".join(map(str, next(iter(arguments.values())).shape))
        return Workload(lambda model: Call(partial(model, **arguments)), shape)

    return {"batch": workload(many.arguments), "single": workload(one.arguments)}


def _generation(source: SourceModel, depth: int) -> dict[str, Workload]:
    """The tokens are random, so a model needs no tokenizer, and a mixture spreads them over its experts."""
    shape, seeded = (8, max(PROMPT, depth + 1)), torch.Generator().manual_seed(0)
    ids = torch.randint(3, source.config.get_text_config().vocab_size, shape, generator=seeded)

    def workload(prompt: int, steps: int, cached: int = 0, sequences: int = 1) -> Workload:
        prepare = partial(_prepare_generation, ids=ids[:sequences, :prompt], steps=steps, cached=cached)
        description = f"{sequences} × {steps} tokens after {prompt}"
        return Workload(prepare, description, sequences * (prompt if steps == 1 else steps))

    found = {"prefill": workload(PROMPT, 1), "decode": workload(4, DECODED), "eight": workload(4, DECODED, sequences=8)}
    if source.config.get_text_config().max_position_embeddings > depth + DECODED:
        found["long decode"] = workload(depth + 1, DECODED, cached=depth)
    return found


def _prepare_generation(model: Any, ids: Tensor, steps: int, cached: int) -> Call:
    """The first `cached` tokens are run once, here, and each call goes on from them."""
    if isinstance(model, LlamaCpp):
        context = model.context(len(ids), ids.shape[1] + steps)
        if cached:
            context.continue_greedily(ids[:, :cached].numpy(), 1)
        return Call(partial(context.continue_greedily, ids.numpy(), steps, cached))

    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "max_new_tokens": steps}
    generate = partial(model.generate, ids, **options, min_new_tokens=steps)
    if not cached:
        return Call(generate)
    cache = DynamicCache(config=model.config)
    model(ids[:, :cached], cache=cache, use_cache=True, logits_to_keep=1)
    return Call(partial(generate, cache=cache), lambda: cache.crop(cached - cache.get_seq_length()))


def clips_of(source: SourceModel) -> list[Tensor]:
    items = source.evaluation_samples.items if source.evaluation_samples else []
    return [source.task.batch([sample]).arguments["input_features"] for sample in items]


def transcribe(model: Any, features: Tensor) -> Any:
    return model.generate(features, language="en", task="transcribe", num_beams=1, do_sample=False)[0]
