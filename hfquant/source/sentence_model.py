"""A sentence-transformers repo, loaded by that library itself, with everything but the transformer's weights.

The library decides how a text is prompted, tokenized, truncated and pooled, from half a dozen files whose meaning has
changed over the years. hfquant reads none of those settings. It asks the loaded object, and runs any transformer, float
or quantized, in that object's place for one.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hfquant.source.texts import UNSET_LENGTH, overlong_text

CLIENTS = {"SentenceTransformer": SentenceTransformer, "CrossEncoder": CrossEncoder}
HUB_ARGUMENTS = ("subfolder", "token", "cache_dir", "revision", "local_files_only", "trust_remote_code")
VECTORS = "sentence_embedding"  # the feature that `encode` returns

Text = str | tuple[str, str]


class _Weightless(nn.Module):
    """Holds the transformer's place, so that reading a repo neither downloads nor loads its weights."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.config = config

    def forward(self, **features: Any) -> None:
        raise NotImplementedError


def _without_weights(client: type) -> type:
    """The client's class, changed to give its Transformer module a `_Weightless`. The library has no public way."""

    def load_model(module: Any, name: str, task: str, config: PreTrainedConfig, *_: Any, **__: Any) -> nn.Module:
        return _Weightless(config)

    def load_config(module: Any, name: str, backend: str, options: dict[str, Any]) -> Any:
        module.config_changes = {key: value for key, value in options.items() if key not in HUB_ARGUMENTS}
        return Transformer._load_config(module, name, backend, options)

    def module_class(model: Any, *arguments: Any, **options: Any) -> type:
        found = client._load_module_class_from_ref(model, *arguments, **options)  # type: ignore[attr-defined]
        hooks = {"_load_model": load_model, "_load_config": load_config}
        return type(found.__name__, (found,), hooks) if issubclass(found, Transformer) else found

    return type(client.__name__, (client,), {"_load_module_class_from_ref": module_class})


class SentenceModel:
    """A `SentenceTransformer` or a `CrossEncoder`: its Transformer module, and the `head` of modules after that."""

    def __init__(self, kind: str, location: str, **options: Any) -> None:
        with torch.random.fork_rng(devices=[]):  # a Dense module draws its weights before it loads them
            self.client = _without_weights(CLIENTS[kind])(location, device="cpu", **options)
        self.client.eval().requires_grad_(False)
        self.transformer, *self.head = self.client
        self.is_reranker = isinstance(self.client, CrossEncoder)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return self.transformer.tokenizer

    @property
    def config_changes(self) -> dict[str, Any]:
        """What the repo overrides in config.json when the library loads it. A key that the config lacks is ignored."""
        given, config = self.transformer.config_changes, self.transformer.config
        return {key: value for key, value in given.items() if hasattr(config, key)}

    @property
    def runs_trunk(self) -> bool:
        """Whether the library loads the transformer without any head that its config names."""
        return self.transformer.transformer_task == "feature-extraction"

    @property
    def pooling(self) -> Pooling | None:
        return next((module for module in self.head if isinstance(module, Pooling)), None)

    @property
    def prompts(self) -> dict[str, str]:
        """The prompts that are not empty, by name."""
        return {name: text for name, text in self.client.prompts.items() if text}

    @property
    def default_prompt(self) -> str:
        return self.prompts.get(self.client.default_prompt_name, "")

    @property
    def truncate_dim(self) -> int | None:
        return getattr(self.client, "truncate_dim", None)

    @cached_property
    def max_length(self) -> int | None:
        """The tokens that are kept of a long text, or None if nothing limits them."""
        settings = self.transformer.processing_kwargs
        given = (settings.get("text", {}) | settings.get("common", {})).get("max_length")
        length = given or self.client.max_seq_length
        return length if length and length < UNSET_LENGTH else None

    def features(self, texts: Sequence[Text], prompt: str = "", max_length: int | None = None) -> dict[str, Any]:
        """The library's own batch: the model's arguments, which are tensors, and what its head needs to know."""
        shorter = {"text": {"max_length": max_length}} if max_length else None
        return dict(self.client.preprocess(list(texts), prompt=prompt or None, processing_kwargs=shorter))

    def around(self, transformer: nn.Module, modality: str = "text", prompt: str = "") -> nn.Module:
        """The whole client as a module, with `transformer` in its own one's place.

        It takes the tensors of `features`, made with `prompt`, and returns all the features after the last module.
        """
        notes: dict[str, Any] = {"modality": "message" if "message" in self.transformer.modality_config else modality}
        if prompt and (length := self.features([""], prompt).get("prompt_length")):
            notes["prompt_length"] = length
        return _Running(self, transformer, notes)

    def run_head(self, features: dict[str, Any]) -> dict[str, Any]:
        """Runs the modules after the transformer, in float32, on the device of its output."""
        device = features[self.transformer.module_output_name].device
        for module in self.head:
            is_placed = all(weight.device == device for weight in module.parameters())
            features = (module if is_placed else module.to(device))(features)
        if self.truncate_dim and VECTORS in features:
            features[VECTORS] = features[VECTORS][:, : self.truncate_dim]
        return features

    def beyond_other_runtimes(self) -> str | None:
        """What the library does before pooling that a runtime with only the tokenizer and the last states would not."""
        if self.default_prompt:
            return (
                "it sets default_prompt_name, and no other runtime adds a prompt. Remove that setting from "
                "config_sentence_transformers.json, and put the prompt before each text yourself"
            )
        if self.pooling and not self.pooling.include_prompt:
            return "its pooling sets include_prompt to false, and other runtimes pool every token"
        if "message" in (known := self.transformer.modality_config):
            return "its modality_config puts each text in a chat template, which other runtimes would leave out"
        output = known.get("text", {}).get("method_output_name", "last_hidden_state")
        if self.runs_trunk and output != "last_hidden_state":
            return f"its modality_config takes the output {output}, and other runtimes take the last hidden state"
        for name in ("query_length", "document_length"):
            if getattr(self.transformer, name) not in (None, self.max_length):
                return f"it sets {name}, and other runtimes cut every text at one length"
        if self.tokenizer is not None and not all(map(self._is_plainly_tokenized, self._trial_texts())):
            return "its processing_kwargs change how a text is tokenized, which its tokenizer's files cannot say"
        return None

    def client_duties(self) -> list[str]:
        """Sentences for a card, on what the library does for its users and another runtime leaves to them."""
        duties = [
            f'The source has a prompt for "{name}". Put "{text}" before such a text.'
            for name, text in self.prompts.items()
        ]
        if self.tokenizer is not None and self.tokenizer.truncation_side == "left":
            duties.append("The source keeps the end of a text that is too long, and most other clients its start.")
        return duties

    def _trial_texts(self) -> list[str]:
        assert self.tokenizer is not None
        return ["The ferry leaves.", *([overlong_text(self.tokenizer, self.max_length)] if self.max_length else [])]

    def _is_plainly_tokenized(self, text: str) -> bool:
        assert self.tokenizer is not None
        [ids] = self.client.preprocess([text], processing_kwargs={"text": {"padding": False}})["input_ids"].tolist()
        return ids == self.tokenizer(text, truncation=True, max_length=self.max_length).input_ids


class _Running(nn.Module):
    def __init__(self, sentence: SentenceModel, model: nn.Module, notes: dict[str, Any]) -> None:
        super().__init__()
        self.sentence, self.model, self.notes = sentence, model, notes

    def forward(self, **tensors: Tensor) -> dict[str, Any]:
        module = self.sentence.transformer
        placeholder, module.model = module.model, self.model
        try:
            features = module(tensors | self.notes)
        finally:
            module.model = placeholder
        features[module.module_output_name] = features[module.module_output_name].float()
        return self.sentence.run_head(features)
