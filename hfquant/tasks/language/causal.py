"""Causal (decoder-only) language models."""

import random
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from hfquant.common.progress import log
from hfquant.data import built_in_text
from hfquant.data.samples import Sample, Samples, counted, plain_text
from hfquant.errors import InputError
from hfquant.tasks.base import Batch, Task, Workload, is_ready
from hfquant.tasks.inputs.modalities import Inputs, Text
from hfquant.tasks.language.probe import probe_note, probe_tokens
from hfquant.tasks.metrics.basic import perplexity
from hfquant.tasks.metrics.scores import Score
from hfquant.tasks.outputs import Outputs, token_losses

EVALUATED_WINDOWS = 8
DECODED_TOKENS = 32
CHARACTERS_PER_TOKEN = 12  # a generous estimate, used to avoid tokenizing the whole of a long file
LONGEST_CHAT = 2_000_000  # characters that are tokenized of one conversation: its beginning and its end
PROMPTS = ("The capital of France is", "To make a cup of tea, first", "def fibonacci(n):")
QUESTIONS = ("What is the capital of France?", "How do I make a cup of tea?", "What is 15% of 80?")
COMPLETED_TOKENS, ANSWERED_TOKENS = 16, 24  # the lengths of a card's example outputs


def generates(model: PreTrainedModel) -> bool:
    return hasattr(model, "can_generate") and model.can_generate()


def generate(model: PreTrainedModel, batch: Batch, tokens: int, exactly: bool = True, **options: Any) -> Any:
    """Decodes greedily, whatever the generation config says. With `exactly`, EOS does not stop it before `tokens`."""
    options |= {
        "max_new_tokens": tokens,
        "min_new_tokens": tokens if exactly else 0,
        "max_length": None,
        "min_length": None,
    }
    return batch.run(model, generate=True, do_sample=False, num_beams=1, **options)


class CausalLanguage(Task):
    name = "text generation"
    pipeline_tag = "text-generation"
    figures = ("kl", "agreement", "perplexity_ratio", "prefill_speedup", "decode_speedup")
    metrics, labels_needed = ("perplexity",), "some text of your own"
    reads_chats = True
    inputs: Text

    def __init__(self, model: PreTrainedModel, inputs: Inputs) -> None:
        super().__init__(model, inputs)
        self.inputs.truncates = False
        self._logged: set[str] = set()

    @classmethod
    def fits(cls, model: PreTrainedModel, modules: list[str]) -> bool:
        is_decoder = generates(model) and not getattr(model.config, "is_encoder_decoder", False)
        return is_decoder and model.main_input_name == "input_ids"

    @cached_property
    def parts(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(probe_tokens(self.inputs))

    def windows(self, samples: Samples, count: int, purpose: str = "") -> list[Batch]:
        """Joins the samples into one text, and cuts up to `count` context-length windows, spread evenly if it is long.

        Each window begins with the BOS token if the tokenizer adds one. Given a `purpose`, such as "to measure on", the
        log says how much of the user's data the windows leave out.
        """
        if is_ready(samples):
            batches = [batch for sample in samples.items for batch in self._given_windows(sample, count)]
            given = _token_count(sample.value for sample in samples.items if isinstance(sample.value, dict))
            if given > _token_count(batch.arguments for batch in batches) + 1:
                self._log_share(samples, purpose, batches, f"windows of its {given:,} tokens")
            return batches
        self.inputs.encode(samples.items[:1])  # raises if there is no tokenizer
        start = self.inputs.start_ids
        are_chats = self.inputs.template and any(sample.turns for sample in samples.items)
        cut = self._chat_rows if are_chats else self._text_rows
        rows, share = cut(samples, count, self.inputs.limit - len(start))
        if not (rows := [row for row in rows if len(row) > 1]):
            raise InputError(f"{samples.name} is too short: a language model needs at least two tokens.")
        batches = [Batch({"input_ids": torch.tensor([row if row[:1] == start else start + row])}) for row in rows]
        self._log_share(samples, purpose, batches, share)
        return batches

    def _log_share(self, samples: Samples, purpose: str, batches: list[Batch], share: str) -> None:
        if purpose and share and not samples.built_in:
            line = f"Taking {CausalLanguage.describe(self, samples, batches)} {purpose}: {share}. The rest is not used"
            if line not in self._logged:
                log.info("%s", line)
            self._logged.add(line)

    def _ids(self, text: str) -> list[int]:
        return self.inputs.processor(text, add_special_tokens=False, verbose=False).input_ids

    def _text_rows(self, samples: Samples, count: int, room: int) -> tuple[list[list[int]], str]:
        """Returns each window's ids, at most `room`, and a phrase on which part of the text they are ("" for all)."""
        texts = [_plain_text(sample) for sample in samples.items]
        starts = [0, *accumulate(len(text) + 1 for text in texts)]  # in the joined text, which may be too big to build
        length, span = starts[-1] - 1, self.inputs.limit * CHARACTERS_PER_TOKEN
        if length <= count * span:
            rows = _cut(ids := self._ids("\n".join(texts)), room)
            return rows[:count], f"the first of its {len(ids):,} tokens" if rows[count:] else ""

        def excerpt(start: int) -> str:
            within = range(bisect_right(starts, start) - 1, min(len(texts), bisect_right(starts, start + span)))
            return "\n".join(texts[i][max(0, start - starts[i]) : start + span - starts[i]] for i in within)[:span]

        rows = [self._ids(excerpt(i * (length // count)))[:room] for i in range(count)]
        return rows, f"windows spread over its {length:,} characters"

    def _chat_rows(self, samples: Samples, count: int, room: int) -> tuple[list[list[int]], str]:
        """Returns what `_text_rows` does, for whole conversations laid end to end in a seeded random order.

        If the last one is too long, its windows are spread over it. Its beginning may be nothing but a list of tools.
        """
        ids: list[int] = []
        half = max(LONGEST_CHAT // 2, count * room * CHARACTERS_PER_TOKEN)
        for taken, i in enumerate(random.Random(0).sample(range(len(samples)), len(samples)), 1):  # noqa: B007
            text = self.inputs.chat_text(samples.items[i]) or _plain_text(samples.items[i]) + "\n"
            text = text[:half] + text[-half:] if len(text) > 2 * half else text
            filled = -(-len(ids) // room)  # the windows that hold earlier conversations
            ids += self._ids(text)
            if len(ids) >= count * room:
                break
        rows, left = _cut(ids, room), count - filled
        if len(rows) <= count:
            return rows, f"{counted(taken, 'conversation')} of {len(samples):,}" if taken < len(samples) else ""
        starts = np.linspace(filled * room, len(ids) - room, left).astype(int)
        share = f"{counted(taken, 'conversation')} of {len(samples):,}, the last only in part"
        return rows[:filled] + [ids[start : start + room] for start in starts], share

    def _given_windows(self, sample: Sample, count: int) -> Iterator[Batch]:
        """Yields the user's own batch, or up to `count` windows of one that is too long for the model."""
        ids = sample.value.get("input_ids") if isinstance(sample.value, dict) else None
        if ids is None or self.inputs.fits(ids.shape[-1]):
            yield self.ready_batch(sample)
            return
        starts = range(0, ids.shape[-1] - 1, self.inputs.limit)
        for start in starts[:: max(1, len(starts) // count)][:count]:
            along = {name: t for name, t in sample.value.items() if t.shape == ids.shape and name != "position_ids"}
            yield self.ready_batch(
                Sample({name: t[..., start : start + self.inputs.limit] for name, t in along.items()})
            )

    def batches(self, samples: Samples, model: PreTrainedModel) -> list[Batch]:
        return self._passages() if samples.built_in else self.windows(samples, EVALUATED_WINDOWS, "to measure on")

    def probe_batches(self, samples: Samples) -> list[Batch]:
        """Returns the built-in passages to measure beside the user's data, and notes that for the card."""
        batches = [] if samples.built_in else self._passages()
        if batches and probe_note(samples) not in self.notes:
            self.notes = (*self.notes, probe_note(samples))
        return batches

    def _passages(self) -> list[Batch]:
        """Returns a batch for each passage of the built-in probe, cut to the model's context."""
        if not (kinds := probe_tokens(self.inputs)):
            return []
        start, limit = self.inputs.start_ids, self.inputs.limit
        return [
            Batch({"input_ids": torch.tensor([(start + row)[:limit]])}, part=kind)
            for kind, rows in kinds.items()
            for row in rows
        ]

    def built_in_calibration(self) -> Samples:
        """Returns the built-in paragraphs only, since a window of unrelated short texts is unlike real input."""
        return built_in_text("calibration")

    def calibration_batches(self, samples: Samples, model: PreTrainedModel, tokens: int) -> list[Batch]:
        return self.windows(samples, max(1, tokens // self.inputs.limit), "to calibrate on")

    def outputs(self, model: PreTrainedModel, batch: Batch) -> Outputs:
        logits, targets = batch.run(model, use_cache=False).logits[:, :-1], batch.arguments["input_ids"][:, 1:]
        if not batch.masks:
            return Outputs(logits=logits.flatten(0, 1).float(), targets=targets.flatten())
        real = batch.masks[0][:, 1:] & batch.masks[0][:, :-1]
        return Outputs(logits=logits[real].float(), targets=targets[real])

    def describe(self, samples: Samples, batches: list[Batch]) -> str:
        return f"{_token_count(batch.arguments for batch in batches):,} tokens of {samples.name}"

    def why_unmeasurable(self, samples: Samples) -> str:
        return ""

    def scores(self, model: PreTrainedModel, samples: Samples) -> dict[str, Score]:
        outputs = (self.outputs(model, batch) for batch in self.batches(samples, model))
        losses = [token_losses(output.logits, output.targets) for output in outputs]  # type: ignore[arg-type]
        return {"perplexity": perplexity(torch.cat(losses))}

    def examples(self, model: PreTrainedModel, samples: Samples) -> list[tuple[str, str]]:
        """Returns a chat model's answers to a few questions, or a base model's completions."""
        if self._chat_prompts:
            return [(asked, self._written(model, ids, ANSWERED_TOKENS)) for asked, ids in self._chat_prompts.items()]
        prompts = {text: self.inputs.encode([Sample(text)])["input_ids"] for text in PROMPTS if self.inputs.processor}
        return [(text, self._written(model, ids, COMPLETED_TOKENS)) for text, ids in prompts.items()]

    @cached_property
    def _chat_prompts(self) -> dict[str, Tensor]:
        """Each example question's ids [1, tokens], up to the answer. It is empty if no chat template takes them."""
        if not getattr(self.inputs.processor, "chat_template", None):
            return {}
        # A reasoning model would spend a short example on its thoughts. Other templates ignore `enable_thinking`.
        options = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": False}
        render = partial(self.inputs.processor.apply_chat_template, **options)
        try:
            texts = {question: render([{"role": "user", "content": question}]) for question in QUESTIONS}
        except Exception:  # a template is the model's own code, and may raise anything
            return {}
        prompts = {question: torch.tensor([self._ids(text)]) for question, text in texts.items()}
        return prompts if all(ids.numel() for ids in prompts.values()) else {}

    def _written(self, model: PreTrainedModel, ids: Tensor, tokens: int) -> str:
        """Returns the model's continuation of a prompt, whose start is dropped if the context is too short."""
        tokens = min(tokens, self.inputs.limit // 2)
        ids = ids[:, tokens - self.inputs.limit :]
        written = generate(model, _prompt(ids), tokens, exactly=False)[0, ids.shape[1] :]
        return self.inputs.processor.decode(written, skip_special_tokens=True)

    def workloads(self, samples: Samples | None) -> list[Workload]:
        """Times prefill, as the first token after a long prompt, and decoding, after a prompt of four tokens."""
        steps = min(DECODED_TOKENS, self.inputs.limit - 4)
        if samples is None:
            ids = self.inputs.stand_in(1, self.inputs.limit)["input_ids"]
        else:
            ids = self.windows(samples, 1)[0].arguments["input_ids"][:1]
        ids = ids[:, : self.inputs.limit - 1] if self.inputs.limit < 512 else ids
        prefill = partial(generate, batch=_prompt(ids), tokens=1)
        decode = partial(generate, batch=_prompt(ids[:, :4]), tokens=steps)
        return [
            Workload("prefill", f"prefill of {ids.shape[1]} tokens", ids.shape[1], "tokens", prefill),
            Workload("decode", f"decode of {steps} tokens", steps, "tokens", decode),
        ]

    def usage(self) -> tuple[list[str], list[str]]:
        if not self._chat_prompts:
            return super().usage()
        return ["from transformers import AutoTokenizer"], [
            "tokenizer = AutoTokenizer.from_pretrained(model_id)",
            f'messages = [{{"role": "user", "content": "{QUESTIONS[0]}"}}]',
            'inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")',
            "tokens = model.generate(**inputs, max_new_tokens=40)",
            'print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
        ]

    def usage_result(self, call: str) -> list[str]:
        return ["print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))"]


def _token_count(batches: Iterable[dict[str, Any]]) -> int:
    return sum(arguments["input_ids"].numel() for arguments in batches if "input_ids" in arguments)


def _prompt(ids: Tensor) -> Batch:
    return Batch({"input_ids": ids, "attention_mask": torch.ones_like(ids)})


def _plain_text(sample: Sample) -> str:
    if sample.turns and sample.second:
        return plain_text(sample.turns, sample.template_arguments)
    return " ".join(filter(None, [sample.value, sample.second]))


def _cut(ids: list[int], length: int) -> list[list[int]]:
    return [ids[start : start + length] for start in range(0, len(ids), length)]
