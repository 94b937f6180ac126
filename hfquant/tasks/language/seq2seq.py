"""Encoder-decoder models, which generate text from their input: translations, summaries, transcripts, captions."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import torch
from transformers import PreTrainedModel

from hfquant.common.progress import log, track
from hfquant.data import Reader
from hfquant.data.answers.parallel import ParallelSchema, Target, pairs_as_targets
from hfquant.data.samples import Sample, Samples, counted
from hfquant.tasks.base import Batch, Task, Workload, is_ready, spread
from hfquant.tasks.inputs.modalities import CLIPPED_PER_TOKEN, Inputs, Text
from hfquant.tasks.language.causal import DECODED_TOKENS, generate, generates
from hfquant.tasks.language.prompting import Prompt, Prompting
from hfquant.tasks.metrics.chrf import chrf
from hfquant.tasks.metrics.scores import Score
from hfquant.tasks.outputs import Outputs
from hfquant.tasks.transcripts import word_error_rate

EVALUATED_TEXTS = 64
TRANSCRIPT_TOKENS = 160
EXAMPLE_TOKENS = 64
SCORED_TEXTS, SCORED_TOKENS = 256, 8192  # chrF is on as many texts as have about this many tokens in their targets
LONGEST_OUTPUT = 1024  # tokens
LABELS_NEEDED = {
    "text": "sources with their targets, in columns `source` and `target` or named with --column and --label-column",
    "image": "images with their texts",
}


class SequenceToSequence(Task):
    name = "sequence to sequence"
    figures = ("kl", "agreement", "prefill_speedup", "decode_speedup")

    def __init__(self, model: PreTrainedModel, inputs: Inputs) -> None:
        super().__init__(model, inputs)
        self.metrics = ("chrf",) if inputs.modality == "text" else ("wer",)
        self.labels_needed = LABELS_NEEDED.get(inputs.modality, "files with their transcripts")
        self._data_prompt: Prompt | None = None  # what the latest data with targets asks of the model

    @classmethod
    def fits(cls, model: PreTrainedModel, modules: list[str]) -> bool:
        return generates(model) and getattr(model.config, "is_encoder_decoder", False)

    @cached_property
    def prompting(self) -> Prompting:
        tokenizer, settings = self.inputs.processor if self.inputs.reads_text else None, self.config
        if hasattr(tokenizer, "src_lang"):
            with suppress(OSError):  # older repos keep these settings in config.json
                settings = self.inputs.pretrained("GenerationConfig")
        first = [getattr(settings, name, None) for name in ("forced_bos_token_id", "decoder_start_token_id")]
        return Prompting(self.config, tokenizer, first)

    @property
    def prompt(self) -> Prompt:
        return self._data_prompt or self.prompting.defaults()[0]

    def read(self, reader: Reader, data: object, splits: tuple[str, ...] = ("train",)) -> Samples:
        """Reads the data, and gives sources that have targets the task prefix or languages that the model needs."""
        if not self.inputs.reads_text:
            return super().read(reader, data, splits)
        samples = pairs_as_targets(replace(reader, schema=ParallelSchema(self.prompting.directions)).read(data, splits))
        if not _with_targets(samples):
            return samples
        self._data_prompt = prompt = self.prompting.for_data(samples)
        if not prompt.remark:
            return samples
        (log.info if prompt.prefix or prompt.tokens else log.warning)("In %s, %s", samples.name, prompt.remark)
        items = [replace(sample, value=prompt.prefix + sample.value) for sample in samples.items]
        return replace(samples, items=items).noting(prompt.remark)

    def batch(self, samples: Sequence[Sample], prompt: Prompt | None = None) -> Batch:
        if language := (prompt or self.prompt).source_language:
            self.inputs.processor.src_lang = language
        return super().batch(samples)

    def decode_limit(self, tokens: int) -> int:
        """Caps `tokens` at the decoder's positions, less eight that are left for its forced start tokens."""
        decoder = self.config.get_text_config(decoder=True)
        limits = (getattr(decoder, name, None) for name in ("max_target_positions", "max_position_embeddings"))
        return min([tokens, *(limit - 8 for limit in limits if limit and limit > 8)])

    def teacher_forced(self, batch: Batch, model: PreTrainedModel) -> Batch:
        """Adds the float model's greedy output as the decoder's input, so that both models score the same tokens."""
        if "decoder_input_ids" in batch.arguments:
            return batch
        options = {"return_dict_in_generate": True, **self.prompting.generation_options(self.prompt)}
        answer = generate(model, batch, self.decode_limit(DECODED_TOKENS), False, **options)
        ids = answer.sequences.cpu()
        ends = torch.isin(ids, torch.tensor(model.generation_config.eos_token_id or -1))
        ends[:, 0] = False  # BART's decoder starts with the EOS token
        answer = {"decoder_input_ids": ids[:, :-1], "decoder_attention_mask": (ends.cumsum(1) == 0).long()[:, :-1]}
        return replace(batch, arguments=batch.arguments | answer)

    def batches(self, samples: Samples, model: PreTrainedModel) -> list[Batch]:
        some = replace(samples.at_most(EVALUATED_TEXTS), built_in=False)
        return [self.teacher_forced(batch, model) for batch in super().batches(some, model)]

    def calibration_batches(self, samples: Samples, model: PreTrainedModel, tokens: int) -> list[Batch]:
        batches = super().calibration_batches(samples, model, tokens)
        start = model.generation_config.decoder_start_token_id
        if self.inputs.modality != "text" or is_ready(samples) or start is None:
            return [self.teacher_forced(batch, model) for batch in batches]
        # The decoder is fed the input text itself. That is faster than generating, and gives it more tokens.
        for batch in batches:
            ids, mask = batch.arguments["input_ids"], batch.arguments["attention_mask"]
            shifted = torch.cat([torch.full_like(ids[:, :1], start), ids[:, :-1]], 1)
            batch.arguments.update(decoder_input_ids=shifted, decoder_attention_mask=mask)
        return batches

    def outputs(self, model: PreTrainedModel, batch: Batch) -> Outputs:
        logits, mask = batch.run(model, use_cache=False).logits, batch.arguments.get("decoder_attention_mask")
        return Outputs(logits=(logits.flatten(0, 1) if mask is None else logits[mask.bool()]).float())

    def generate_text(
        self, model: PreTrainedModel, batch: Batch, tokens: int, prompt: Prompt | None = None
    ) -> list[str]:
        options = self.prompting.generation_options(prompt or self.prompt)
        ids = generate(model, batch, self.decode_limit(tokens), False, **options)
        return self.inputs.tokenizer.batch_decode(ids, skip_special_tokens=True)

    @property
    def _lacks_languages(self) -> bool:
        return self.prompting.needs_languages and not self.prompt.tokens

    def why_unmeasurable(self, samples: Samples) -> str:
        if not (_with_targets(samples) if self.inputs.modality == "text" else samples.has_text_labels):
            return super().why_unmeasurable(samples)
        if not self._lacks_languages:
            return ""
        codes = " and ".join(token.strip("_") for token in self.prompting.language_tokens[:2])
        return f"This model translates many languages. Name the two columns by its codes for them, such as {codes}."

    def scores(self, model: PreTrainedModel, samples: Samples) -> dict[str, Score]:
        if isinstance(self.inputs, Text):
            return {"chrf": self._chrf(model, _with_targets(samples), self.inputs.limit)}
        return {"wer": word_error_rate(self, samples, partial(self.generate_text, model, tokens=TRANSCRIPT_TOKENS))}

    def _length(self, text: str) -> int:
        """Counts a text's tokens. A text far longer than `LONGEST_OUTPUT` is clipped first, to save time."""
        return len(self.inputs.processor(text[: LONGEST_OUTPUT * CLIPPED_PER_TOKEN], verbose=False).input_ids)

    def _target_length(self, sample: Sample) -> int:
        """Counts the tokens of a sample's longest target, in the target vocabulary if the model has its own."""
        tokenizer, texts = self.inputs.processor, [t[: LONGEST_OUTPUT * CLIPPED_PER_TOKEN] for t in sample.label.texts]
        if not getattr(tokenizer, "spm_target", None):
            return max(map(self._length, texts))
        return max(map(len, tokenizer(text_target=texts, verbose=False).input_ids))

    def _chrf(self, model: PreTrainedModel, samples: Samples, longest_source: int) -> Score:
        """Scores greedy outputs of up to twice their target's length, and notes what the figure leaves out."""
        most, total = self.decode_limit(LONGEST_OUTPUT), len(samples)
        samples = samples.at_most(SCORED_TEXTS)
        tokens = sum(min(most, self._target_length(sample)) for sample in samples.items)
        samples = samples.at_most(max(1, len(samples) * SCORED_TOKENS // max(1, tokens)))
        items, outputs = sorted(samples.items, key=self._target_length), []
        for some in track(self.inputs.batched(items), "Measuring chrF"):
            room = min(most, 2 * self._target_length(some[-1]) + 16)
            outputs += self.generate_text(model, self.batch(some), room)

        shares = [min(1, most / max(1, self._target_length(sample))) for sample in items]
        references = [
            [text[: round(share * len(text))] for text in sample.label.texts]
            for sample, share in zip(items, shares, strict=True)
        ]
        clauses = [f"chrF is of greedy decoding, on {len(items):,} of the {counted(total, 'target')}"]
        if long := sum(self._length(sample.value) > longest_source for sample in items):
            clauses.append(f"the model reads only the first {longest_source} tokens of {counted(long, 'source')}")
        if long := sum(share < 1 for share in shares):
            clauses.append(f"only about the first {most} tokens of {counted(long, 'target')} are compared")
        self.notes = (f"{'; '.join(clauses)}.",)
        return chrf(references, outputs)

    def _shown(self) -> list[tuple[Prompt, str]]:
        """Returns the card's example sources: for the task in the user's data, or else for each of the model's own."""
        prompt = self._data_prompt
        is_told = prompt and (prompt.prefix or prompt.languages) and not self._lacks_languages
        prompts = [prompt] if prompt and is_told else self.prompting.defaults()
        return [pair for each in prompts for pair in self.prompting.shown(each)[: 2 if len(prompts) == 1 else 1]]

    def examples(self, model: PreTrainedModel, samples: Samples) -> list[tuple[str, str]]:
        if self.inputs.reads_text:
            return [
                (text, self.generate_text(model, self.batch([Sample(text)], prompt), EXAMPLE_TOKENS, prompt)[0])
                for prompt, text in self._shown()
            ]
        chosen = [] if is_ready(samples) else spread(self.inputs.arrange(samples.at_most(64)))
        texts = [self.generate_text(model, self.batch([sample]), DECODED_TOKENS)[0] for sample in chosen]
        return list(zip(map(self.inputs.describe, chosen), texts, strict=True))

    def workloads(self, samples: Samples | None) -> list[Workload]:
        unit, steps = self.inputs.unit, self.decode_limit(DECODED_TOKENS)
        count = min(8, self.inputs.batch_size)
        samples = None if samples is None or is_ready(samples) else samples
        many, one = self.timed_batch(samples, count), self.timed_batch(samples, 1)
        if many is None or one is None:
            return []
        prefill, decode = partial(generate, batch=many, tokens=1), partial(generate, batch=one, tokens=steps)
        return [
            Workload("prefill", f"prefill of {count} {unit if count > 1 else unit[:-1]}", count, unit, prefill),
            Workload("decode", f"prefill of 1 {unit[:-1]} and decode of {steps} tokens", steps, "tokens", decode),
        ]

    def usage(self) -> tuple[list[str], list[str]]:
        if self.inputs.reads_text:
            return ["from transformers import AutoTokenizer"], self._text_statements(*self._shown()[0])
        imports, statements = super().usage()
        if imports and self.inputs.modality != "text":
            imports[-1] += ", AutoTokenizer"
            statements.insert(0, "tokenizer = AutoTokenizer.from_pretrained(model_id)")
        return imports, statements

    def _text_statements(self, prompt: Prompt, text: str) -> list[str]:
        language = f', src_lang="{prompt.source_language}"' if prompt.tokens else ""
        forced = [
            f'{name}=tokenizer.convert_tokens_to_ids("{self.inputs.processor.convert_ids_to_tokens(token)}")'
            for name, token in self.prompting.generation_options(prompt).items()
        ]
        options = ", ".join([*forced, f"max_new_tokens={self.decode_limit(EXAMPLE_TOKENS)}"])
        return [
            f"tokenizer = AutoTokenizer.from_pretrained(model_id{language})",
            f"text = {json.dumps(text, ensure_ascii=False)}",
            'inputs = tokenizer(text, truncation=True, return_tensors="pt")',
            f"tokens = model.generate(**inputs, {options})",
            "print(tokenizer.decode(tokens[0], skip_special_tokens=True))",
        ]

    def usage_result(self, call: str) -> list[str]:
        return ["print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0], skip_special_tokens=True))"]


def _with_targets(samples: Samples) -> Samples:
    return samples.where(lambda sample: isinstance(sample.label, Target))
