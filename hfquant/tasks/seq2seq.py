"""Encoder-decoder models, which generate text from their input: translations, summaries, transcripts, captions."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from hfquant.codec import EmbeddingCodec
from hfquant.data.samples import Samples
from hfquant.tasks.base import EVALUATED, Batch, Task, Workload, is_ready, spread
from hfquant.tasks.causal import DECODED_TOKENS, generate
from hfquant.tasks.metrics import word_errors
from hfquant.tasks.outputs import Outputs
from hfquant.tasks.scores import Score

EVALUATED_TEXTS = 64
TRANSCRIPT_TOKENS = 160


class SequenceToSequence(Task):
    name = "sequence to sequence"
    figures = ("kl", "agreement", "prefill_speedup", "decode_speedup")
    metrics, labels_needed = ("wer",), "files with their transcripts"

    @classmethod
    def fits(cls, model: PreTrainedModel, location: str | Path | None) -> bool:
        return (
            hasattr(model, "can_generate")
            and model.can_generate()
            and getattr(model.config, "is_encoder_decoder", False)
        )

    def decode_limit(self, tokens: int) -> int:
        """`tokens`, or fewer if the decoder has too few positions. Eight are left for its forced start tokens."""
        decoder = self.config.get_text_config(decoder=True)
        limits = (getattr(decoder, name, None) for name in ("max_target_positions", "max_position_embeddings"))
        return min([tokens, *(limit - 8 for limit in limits if limit and limit > 8)])

    def teacher_forced(self, batch: Batch, model: PreTrainedModel) -> Batch:
        """Adds the float model's greedy output as the decoder's input, so that both models score the same tokens."""
        if "decoder_input_ids" in batch.arguments:
            return batch
        answer = generate(model, batch, self.decode_limit(DECODED_TOKENS), exactly=False, return_dict_in_generate=True)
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

    def generate_text(self, model: PreTrainedModel, batch: Batch, tokens: int) -> list[str]:
        ids = generate(model, batch, self.decode_limit(tokens), exactly=False)
        return self.inputs.tokenizer.batch_decode(ids, skip_special_tokens=True)

    def measurable(self, samples: Samples) -> tuple[str, ...]:
        return self.metrics if self.inputs.modality != "text" and samples.has_text_labels else ()

    def scores(self, model: PreTrainedModel, samples: Samples, codec: EmbeddingCodec | None = None) -> dict[str, Score]:
        batches = list(self.encode(samples.labelled().at_most(EVALUATED["audio"])))
        transcripts = [text for batch in batches for text in self.generate_text(model, batch, TRANSCRIPT_TOKENS)]
        return {"wer": word_errors([sample.label for batch in batches for sample in batch.samples], transcripts)}

    def examples(self, model: PreTrainedModel, samples: Samples) -> list[tuple[str, str]]:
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
        imports, statements = super().usage()
        if imports and self.inputs.modality != "text":
            imports[-1] += ", AutoTokenizer"
            statements.insert(0, "tokenizer = AutoTokenizer.from_pretrained(model_id)")
        return imports, statements

    def usage_result(self, call: str) -> list[str]:
        return ["print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0], skip_special_tokens=True))"]
