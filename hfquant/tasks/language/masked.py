"""Masked language models, which are used both to fill blanks and as encoders."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from hfquant.data.samples import Sample, Samples
from hfquant.tasks.base import Batch, class_name, is_ready
from hfquant.tasks.outputs import Outputs
from hfquant.tasks.retrieval.embedding import CHOOSE_DEVICE, Embedding

MASK_EVERY = 7
BLANKS = ("The capital of France is {}.", "She poured the {} into a cup.", "Water freezes when it gets very {}.")


class MaskedLanguage(Embedding):
    name = "masked language modelling"
    pipeline_tag = "fill-mask"
    figures = (*Embedding.figures, "kl", "agreement")

    @classmethod
    def fits(cls, model: PreTrainedModel, modules: list[str]) -> bool:
        return class_name(model).endswith("ForMaskedLM") and not Embedding.fits(model, modules)

    def encode(self, samples: Samples) -> Iterator[Batch]:
        """Masks every seventh ordinary token, starting at a different position in each row."""
        tokenizer = self.inputs.processor
        for batch in super().encode(samples):
            ids = batch.arguments["input_ids"]
            if not is_ready(samples) and tokenizer.mask_token_id is not None:
                position = torch.arange(ids.shape[1]) + torch.arange(len(ids))[:, None]
                blanks = (position % MASK_EVERY == 1) & ~torch.isin(ids, torch.tensor(tokenizer.all_special_ids))
                if blanks.any():
                    batch.arguments["input_ids"] = ids.masked_fill(blanks, tokenizer.mask_token_id)
                    batch.extras["blanks"] = blanks
            yield batch

    def run(self, model: PreTrainedModel, batch: Batch) -> Any:
        return batch.run(model)

    def outputs(self, model: PreTrainedModel, batch: Batch) -> Outputs:
        result = batch.run(model, output_hidden_states=True)
        pooled = self.pooled(result.hidden_states[-1:], batch)
        logits = result.logits[batch.extras["blanks"]] if batch.extras else result.logits[:, 0]
        return Outputs(vectors=pooled.vectors, states=pooled.states, logits=logits.float())

    def examples(self, model: PreTrainedModel, samples: Samples) -> list[tuple[str, str]]:
        tokenizer, found = self.inputs.processor, []
        for blank in BLANKS if tokenizer and tokenizer.mask_token else ():
            text = blank.format(tokenizer.mask_token)
            batch = self.batch([Sample(text)])
            for logits in batch.run(model).logits[batch.arguments["input_ids"] == tokenizer.mask_token_id]:
                chance, token = logits.softmax(-1).max(-1)
                found.append((text, f"{tokenizer.decode(token).strip()} ({chance:.1%})"))
        return found

    def usage(self) -> tuple[list[str], list[str]]:
        if self.inputs.processor is None:
            return super().usage()
        return ["import torch", "from transformers import pipeline"], [
            CHOOSE_DEVICE,
            'fill = pipeline("fill-mask", model=model, tokenizer=model_id, device=device)',
            'print(fill(f"The capital of France is {fill.tokenizer.mask_token}.")[0]["sequence"])',
        ]
