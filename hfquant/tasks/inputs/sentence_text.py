"""Text inputs of a sentence-transformers repo, which that library prompts, tokenizes and truncates itself."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from hfquant.data.samples import Sample
from hfquant.source.client import Client
from hfquant.tasks.inputs.modalities import Processor, Text


class SentenceText(Text):
    client: Client

    def __init__(self, model: nn.Module, client: Client) -> None:
        assert client.sentence is not None
        self.sentence = client.sentence
        super().__init__(model, client)

    def load(self) -> Processor:
        tokenizer = self.client.tokenizer
        tokenizer.pad_token = self._pad_token(tokenizer)
        self.max_tokens = min(self.max_tokens, self.sentence.max_length or self.max_tokens)
        return tokenizer

    def _encode(self, samples: Sequence[Sample]) -> Mapping[str, Tensor]:
        """Tokenizes through sentence-transformers, with the prompt passed apart: a template gives it its own turn."""
        if not all(isinstance(sample.value, str) for sample in samples):
            return super()._encode(samples)
        prompt = shared_prompt(samples)
        texts: list[Any] = [self._clipped(sample.value.removeprefix(prompt)) for sample in samples]
        if any(sample.second for sample in samples):
            texts = [(text, self._clipped(sample.second)) for text, sample in zip(texts, samples, strict=True)]
        prompt = self.sentence.default_prompt if self.sentence.is_reranker else prompt
        features = self.sentence.features(texts, prompt, self.limit)
        return {name: value for name, value in features.items() if isinstance(value, Tensor)}


def shared_prompt(samples: Sequence[Sample]) -> str:
    """Returns the prompt that all the samples begin with, or "" if their prompts differ."""
    prompts = {sample.prompt or "" for sample in samples}
    return prompts.pop() if len(prompts) == 1 else ""
