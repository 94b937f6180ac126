"""Gives a GGUF file what the source's client adds to its weights: special tokens, templates, sampling and pooling.

The same goes for a layout that hfquant describes and for one from `--gguf-base`, whose converter read the repo's files
in its own way.
"""

from dataclasses import replace

from gguf import Keys
from transformers import PreTrainedModel

from hfquant.source.client import Client
from hfquant.targets.gguf.file.contents import Contents, setting
from hfquant.targets.gguf.file.embedder import add_pooling, within_length
from hfquant.targets.gguf.file.header import Header, NotInLlamaCppError
from hfquant.targets.gguf.file.sampling import add_sampling
from hfquant.targets.gguf.file.special_tokens import add_special_tokens

SAMPLING_KEYS = "general.sampling."


def is_reranker(model: PreTrainedModel, client: Client) -> bool:
    if client.sentence:
        return client.sentence.is_reranker
    return type(model).__name__.endswith("ForSequenceClassification") and model.config.num_labels == 1


def generates(model: PreTrainedModel, client: Client) -> bool:
    """Whether the file is a language model's, and neither an embedder's nor a reranker's."""
    return model.base_model is not model and client.modules_folder is None and not is_reranker(model, client)


def with_client_settings(layout: Contents, model: PreTrainedModel, client: Client) -> Contents:
    if client.unread_step:
        raise NotInLlamaCppError(f"hfquant cannot reproduce its {client.unread_step} in llama.cpp")
    header, tensors, has_head = Header(layout.architecture), layout.tensors, generates(model, client)
    context_length = setting(layout.metadata, Keys.LLM.CONTEXT_LENGTH)
    if client.sentence:
        if not client.sentence.is_reranker:
            add_pooling(header, client.sentence, tensors)
        if lengths := [length for length in (client.sentence.max_length, context_length) if length]:
            tensors = within_length(header, tensors, min(lengths))
    add_special_tokens(header, client, layout.metadata, generates=has_head)
    if has_head:
        add_sampling(header, client.generation, context_length)

    if isinstance(template := client.chat_template, dict):
        header.add_chat_template([{"name": key, "template": text} for key, text in template.items()])
    elif template:
        header.add_chat_template(template)
    replaced = (SAMPLING_KEYS, *([Keys.Tokenizer.CHAT_TEMPLATE] if template else []))
    kept = {key: value for key, value in layout.metadata.items() if not key.startswith(replaced)}
    return replace(layout, metadata=kept | header.metadata, tensors=tensors, caveats=[*layout.caveats, *header.caveats])
